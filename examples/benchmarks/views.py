"""Images a second, by CPU time in one process, when each gives several random crops.

"dino" is 2 crops of 224 x 224 and 8 of 96 x 96. "eight" is 8 crops of 224 x 224. The peer is webdataset with Pillow,
which decodes each image once. The photos are those of decoded.py.
"""

import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from .corpus import corpus
from .decoders import cropped
from .harness import alternate, isolated, options, report
from .loaders import webdataset_source

BATCH = 32
# Each group of views: how many, their side, and their share of the area.
VIEWS = {"dino": [(2, 224, (0.4, 1.0)), (8, 96, (0.05, 0.4))], "eight": [(8, 224, (0.08, 1.0))]}


def streammix(shards: list[str], groups: list[tuple]) -> Iterator[list]:
    from streammix import Loader, Mix, Shards

    source = Shards(shards)
    for number, (views, side, scale) in enumerate(groups, 1):
        crop = {"crop": "random", "scale": scale, "flip": True}
        source = source.decode_image("jpg", side, to=str(side), views=views, keep=number < len(groups), **crop)
    for batch in Loader(Mix([source], [BATCH], steps_per_epoch=10**9)):
        yield [batch[str(side)] for _, side, _ in groups]


def pillow(shards: list[str], groups: list[tuple]) -> Iterator[list]:
    import numpy as np

    def crops(image) -> list:
        return [[cropped(image, side, scale) for _ in range(views)] for views, side, scale in groups]

    bytes(31 << 20)  # as in decoders.py
    samples = (crops(image) for (image,) in webdataset_source(shards).decode("pil").to_tuple("jpg"))
    while True:
        yield [np.array(group) for group in zip(*islice(samples, BATCH), strict=True)]


def rate(loader: str, folder: str, views: str, seconds: float) -> dict:
    sys.modules["turbojpeg"] = None  # as in a default install
    import torch

    torch.set_num_threads(1)
    batches = globals()[loader](sorted(map(str, Path(folder).glob("*/*.tar"))), VIEWS[views])
    for group, (count, _, _) in zip(next(batches), VIEWS[views], strict=True):
        assert group.shape[:2] == (BATCH, count)
    next(batches)
    taken = 0
    start = time.process_time()
    while time.process_time() - start < seconds:
        next(batches)
        taken += BATCH
    return {"images/s": taken / (time.process_time() - start)}


def main() -> None:
    parser = options(__doc__, list(VIEWS))
    parser.add_argument("--seconds", type=float, default=2, help="the least time that a run is measured for")
    args = parser.parse_args()
    runs = {}
    for views in args.cases:
        for photos in ("small", "large"):
            folder = corpus(args.data, photos)
            for loader in ("streammix", "pillow"):
                arguments = {"loader": loader, "folder": folder, "views": views, "seconds": args.seconds}
                runs[views, photos, loader] = partial(isolated, rate, warm=folder, **arguments)
    rows = alternate(["views", "photos", "loader"], runs, args.repeats)
    for ours, peer in zip(rows[::2], rows[1::2], strict=True):
        ours["over Pillow"] = ours["images/s"] / peer["images/s"]
    report(args, "views", {"Several views": rows})


if __name__ == "__main__":
    main()
