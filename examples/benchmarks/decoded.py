"""Images a second from JPEG shards to batches of random 224 x 224 crops, against the peers in decoders.py.

One process is timed by its CPU time, with all its threads, and 2 workers by the clock. "small" is 500 x 375 pixels and
about 96 kB, "large" 1024 x 768 and about 233 kB. The PSNR is to Pillow's antialiased bilinear resize of the same box.
Where the optional wheel turbojpeg is installed, streammix runs with it and without.
`python -m examples.benchmarks.chart` draws the result.
"""

import io
import statistics
import sys
import time
from functools import partial
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path

from . import decoders
from .corpus import BATCH, corpus, photographs
from .harness import alternate, isolated, options, report
from .loaders import Job

RATE, TURBO = "samples/s", "streammix with turbojpeg"
CASES = {f"{kind}-{workers}": (kind, workers) for workers in (0, 2) for kind in ("small", "large")}
# Each peer's label, and the distribution that provides it.
PEERS = {
    "webdataset": ("webdataset", "webdataset"),
    "dali": ("DALI", "nvidia-dali-cuda120"),
    "mlx": ("mlx-data", "mlx-data"),
}
# The mode of each kind of file, and how it is saved.
FILES = {
    "JPEG": ("RGB", {"format": "JPEG", "quality": 92}),
    "progressive JPEG": ("RGB", {"format": "JPEG", "quality": 92, "progressive": True}),
    "grey JPEG": ("L", {"format": "JPEG", "quality": 92}),
    "CMYK JPEG": ("CMYK", {"format": "JPEG", "quality": 92}),
    "turned JPEG": ("RGB", {"format": "JPEG", "quality": 92}),
    "PNG with alpha": ("RGBA", {"format": "PNG", "compress_level": 1}),
    "PNG with a palette": ("P", {"format": "PNG", "compress_level": 1}),
    "WebP": ("RGB", {"format": "WEBP", "method": 0}),
}


def rate(loader: str, data: str, kind: str, workers: int, seconds: float, turbo: bool = False) -> dict:
    if not turbo:
        sys.modules["turbojpeg"] = None  # as if it were not installed
    if loader in ("streammix", "webdataset"):
        import torch

        torch.set_num_threads(1)  # or its idle threads would spin, and count
    clock, lanes = time.perf_counter if workers else time.process_time, max(1, workers)
    batches = getattr(decoders, loader)(Job(Path(data), kind, workers))
    for _ in range(2 * lanes):  # the queues stay empty, since batches are taken as fast as they come
        next(batches)
    taken, start = 0, clock()
    while clock() - start < seconds or taken % lanes:
        images, labels = next(batches)
        if sorted(images.shape) != [3, BATCH, decoders.SIDE, decoders.SIDE] or len(labels) != BATCH:
            raise AssertionError(f"{loader} gave a batch of {images.shape}")
        taken += 1
    return {RATE: taken * BATCH / (clock() - start)}


def likeness(crops: int) -> list[dict]:
    import numpy as np
    from PIL import Image, ImageOps

    from streammix import Mix, Stream

    def saved(picture: Image.Image, name: str) -> dict:
        mode, how = FILES[name]
        exif = Image.Exif()
        exif[0x0112] = 6 if name.startswith("turned") else 1
        picture.convert(mode).save(file := io.BytesIO(), exif=exif, **how)
        return {"file": file.getvalue(), "kept": file.getvalue()}

    def psnr(sample: dict) -> float:
        _, _, top, left, height, width, flipped = sample["box"].tolist()
        whole = ImageOps.exif_transpose(Image.open(io.BytesIO(sample["kept"]))).convert("RGB")
        part = whole.crop((left, top, left + width, top + height)).resize((decoders.SIDE,) * 2, Image.BILINEAR)
        error = np.asarray(part, float)[:, :: -1 if flipped else 1] - sample["image"].permute(1, 2, 0).numpy()
        return 10 * np.log10(255**2 / max(np.mean(error**2), 255**2 / 1e6))  # an exact match counts as 60 dB

    rows = {name: {"file": name} for name in FILES}
    for kind in ("small", "large"):
        pictures = list(islice(photographs(kind), 10))
        for name, row in rows.items():
            files = [saved(picture, name) for picture in pictures] * (crops // 10)
            source = Stream(files, split=True).decode_image("file", decoders.SIDE, crop="random", flip=True, box="box")
            values = list(map(psnr, next(iter(Mix([source], [crops], steps_per_epoch=1, collate_fn=list)))))
            row |= {f"{kind}, mean dB": statistics.mean(values), f"{kind}, worst": min(values)}
    return list(rows.values())


def main() -> None:
    parser = options(__doc__, [*CASES, "psnr"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seconds", type=float, default=2, help="the least time that a run is measured for")
    args = parser.parse_args()
    versions = {found.name.lower().replace("_", "-"): found.version for found in distributions()}
    peers = [peer for peer in args.peers if PEERS[peer][1] in versions]
    if missing := [PEERS[peer][0] for peer in args.peers if peer not in peers]:
        print(f"Not installed, so left out: {', '.join(missing)}.")

    runs = {}
    for name in filter(CASES.__contains__, args.cases):
        kind, workers = CASES[name]
        job = {"data": args.data, "kind": kind, "workers": workers, "seconds": args.seconds}
        measure = partial(isolated, rate, warm=corpus(args.data, kind), **job)
        if "turbojpeg" in versions:
            runs[name, TURBO] = partial(measure, loader="streammix", turbo=True)
        runs[name, "streammix"] = partial(measure, loader="streammix")
        runs |= {(name, PEERS[peer][0]): partial(measure, loader=peer) for peer in peers}
    rows = alternate(["case", "loader"], runs, args.repeats)
    for ours in [row for row in rows if row["loader"] in ("streammix", TURBO)]:
        for row in rows:
            row |= {f"{ours['loader']} / loader": ours[RATE] / row[RATE]} if row["case"] == ours["case"] else {}
    tables = {
        "Throughput": rows,
        "PSNR": isolated(likeness, crops=100) if "psnr" in args.cases else [],
        "Versions": [{"peer": PEERS[peer][0], "version": versions[PEERS[peer][1]]} for peer in peers],
    }
    report(args, "decoded", {title: table for title, table in tables.items() if table})


if __name__ == "__main__":
    main()
