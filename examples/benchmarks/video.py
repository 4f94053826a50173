"""Random clips from tars of H.264 videos: 16 frames, 8 a second, at 224 x 224. CPU time and bytes for each clip.

    python -m examples.benchmarks.video

All loaders take the same clips, on one thread, and the peers read their tars with webdataset. Energon and decord2
squeeze the whole frame, where the others crop its middle. They are left out unless they are installed:

    pip install megatron-energon decord2

The corpus is encoded once, into the folder `--data`.
"""

import io
import os
import random
import re
import time
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tests.support.bucket import Bucket

from .corpus import made_once
from .harness import SLOW_BUCKET, alternate, isolated, options, report

FRAMES, FPS, SIDE = 16, 8, 224
RATE, GOP, ENCODED_GOPS = 30, 60, 3
# Height, width, seconds, bits a second, and the number of videos that are timed.
CORPORA = {"360p": (360, 640, 20, 1_000_000, 12), "720p": (720, 1280, 60, 4_000_000, 6)}
BASELINE = "webdataset, PyAV and Pillow"


def pictures(height: int, width: int) -> Iterator:
    """A pan over a textured scene, with patches that move on their own."""
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    scene = np.zeros((2 * height, 2 * width, 3), np.uint8)
    for grain in (128, 32, 8, 3):
        noise = rng.integers(0, 64, (2 * height // grain, 2 * width // grain, 3), np.uint8)
        scene += np.asarray(Image.fromarray(noise).resize((2 * width, 2 * height), Image.BILINEAR))
    side = height // 5
    patches = rng.integers(0, height - side, (8, 2)), rng.integers(-5, 6, (8, 2))
    for number in range(ENCODED_GOPS * GOP):
        picture = scene[number : number + height, 3 * number : 3 * number + width].copy()
        for top, left in (patches[0] + number * patches[1]) % (height - side, width - side):
            picture[top : top + side, left : left + side] = scene[:side, :side]
        yield picture


def film(height: int, width: int, seconds: int, bit_rate: int) -> bytes:
    """An mp4 with a keyframe every 2 s. A few seconds are encoded, and their packets are repeated."""
    import av

    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        settings = {"preset": "faster", "x264-params": f"keyint={GOP}:scenecut=0"}
        stream = container.add_stream("libx264", RATE, settings, height=height, width=width, bit_rate=bit_rate)
        packets = [
            one for pixels in pictures(height, width) for one in stream.encode(av.VideoFrame.from_ndarray(pixels))
        ]
        packets += stream.encode(None)
        for number in range(seconds * RATE):
            lap, place = divmod(number, len(packets))
            packet = av.Packet(bytes(packets[place]))
            packet.pts = packets[place].pts + lap * len(packets)
            packet.dts = packets[place].dts + lap * len(packets)
            packet.time_base, packet.duration = Fraction(1, RATE), 1
            packet.is_keyframe, packet.stream = packets[place].is_keyframe, stream
            container.mux(packet)
    return file.getvalue()


def write_corpus(name: str, folder: Path) -> None:
    """Each video has its clip's start in `txt`. The starts cover the video evenly."""
    from webdataset import TarWriter

    height, width, seconds, bit_rate, timed = CORPORA[name]
    video = film(height, width, seconds, bit_rate)
    draw = random.Random(0)
    for shard, count in (("timed.tar", timed), ("dozen.tar", 12)):
        with TarWriter(str(folder / shard)) as writer:
            for number in range(count):
                start = (number + draw.random()) / count * (seconds - FRAMES / FPS)
                writer.write({"__key__": f"{number:04d}", "mp4": video, "txt": str(start)})


def times_from(start: float) -> list[float]:
    return [start + number / FPS for number in range(FRAMES)]


def with_pillow(video: bytes, start: float):
    import av
    import numpy as np
    from PIL import Image

    times, frames = times_from(start), []
    with av.open(io.BytesIO(video)) as container:
        container.streams.video[0].thread_count = 1
        for frame in container.decode(video=0):
            if frame.time + 1 / RATE > times[len(frames)]:
                margin = (frame.width - frame.height) // 2
                middle = margin, 0, margin + frame.height, frame.height
                frames.append(np.asarray(frame.to_image().resize((SIDE, SIDE), Image.BILINEAR, middle)))
            if len(frames) == FRAMES:
                return np.stack(frames)


def with_energon(video: bytes, start: float):
    import torch
    from megatron.energon.av import AVDecoder

    numbers = [int(second * RATE) for second in times_from(start)]
    clips, _ = AVDecoder(io.BytesIO(video)).get_video_clips([(one, one) for one in numbers], "frames", (SIDE, SIDE))
    return torch.cat(clips)


def with_decord(video: bytes, start: float):
    from decord import VideoReader

    reader = VideoReader(io.BytesIO(video), width=SIDE, height=SIDE, num_threads=1)
    return reader.get_batch([int(second * RATE) for second in times_from(start)]).asnumpy()


# By name, the module that it needs and its decoder.
PEERS = {
    BASELINE: ("av", with_pillow),
    "Energon's decoder": ("megatron", with_energon),
    "decord2": ("decord", with_decord),
}


def clips(loader: str, url: str) -> Iterator:
    if loader in PEERS:
        from webdataset import WebDataset

        _, decode = PEERS[loader]
        return (decode(sample["mp4"], float(sample["txt"])) for sample in WebDataset(url, shardshuffle=False))

    from streammix import Shards

    shards = Shards(url, lazy="mp4" if "lazy" in loader else None, shuffle=False)
    source = shards.decode_video("mp4", SIDE, frames=FRAMES, fps=FPS, start=lambda sample: float(sample["txt"]))
    return (sample["video"] for sample in source)


def bytes_read() -> int:
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def measure(loader: str, url: str) -> dict:
    """One pass, after a clip that has done the imports."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # so that no library starts threads of its own accord
    warming = clips(loader, url)
    next(warming)
    warming.close()
    began, read_before = time.process_time(), bytes_read()
    lengths = [len(clip) for clip in clips(loader, url)]
    assert set(lengths) == {FRAMES}
    seconds, read = time.process_time() - began, bytes_read() - read_before
    return {"CPU ms": 1e3 * seconds / len(lengths), "MB read": read / 1e6 / len(lengths)}


def count_clips(url: str) -> int:
    return sum(1 for _ in clips("streammix, lazy", url))


def from_the_bucket(name: str, folder: Path) -> dict:
    """The start-up is included."""
    with Bucket(folder, **SLOW_BUCKET) as bucket:
        count = isolated(count_clips, url=f"{bucket.url}/dozen.tar")
        share = bucket.bytes_sent / (folder / "dozen.tar").stat().st_size
        return {"videos": name, "requests": bucket.requests / count, "% of the video": 100 * share}


if __name__ == "__main__":
    args = options(__doc__, list(CORPORA), repeats=1).parse_args()
    folders = {name: made_once(args.data / f"video-{name}", partial(write_corpus, name)) for name in args.cases}
    loaders = ["streammix, lazy", "streammix", *(name for name, (module, _) in PEERS.items() if find_spec(module))]
    runs = {
        (name, loader): partial(isolated, measure, warm=folder, loader=loader, url=folder / "timed.tar")
        for name, folder in folders.items()
        for loader in loaders
    }
    rows = alternate(["videos", "loader"], runs, args.repeats)
    ours = {row["videos"]: row["CPU ms"] for row in rows if row["loader"] == loaders[0]}
    for row in rows:
        row["times our CPU"] = row["CPU ms"] / ours[row["videos"]]
    remote = [from_the_bucket(name, folder) for name, folder in folders.items()]
    report(args, "video", {"For each clip": rows, "For each lazy clip from the slow bucket": remote})
