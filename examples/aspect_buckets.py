"""Train on pictures of many shapes, in batches that each have one aspect ratio, so that little is cropped away.

    python examples/aspect_buckets.py build/aspect

The pictures are the digits of shards/, stretched at random. Each has its size in a `json` field, as img2dataset writes
it. So they are grouped while they are still JPEG files, and decoded only on their way into a batch.
"""

import argparse
import math
import random
from collections import Counter
from pathlib import Path

import torch
import webdataset
from torch import nn

from streammix import Collate, Loader, Mix, Shards

SHARDS = Path(__file__).resolve().parent.parent / "shards"
WEIGHTS = {"handwritten": 3, "printed": 1}
BUCKETS = [(16, 36), (20, 28), (24, 24), (28, 20), (36, 16)]  # height and width, of about one area


def write_stretched(name: str, path: Path) -> None:
    draw = random.Random(name)
    with webdataset.TarWriter(str(path)) as shard:
        for digit in Shards(SHARDS / name).decode("pil"):
            size = {"width": draw.randint(40, 100), "height": draw.randint(40, 100)}
            picture = digit["png"].resize((size["width"], size["height"]))
            shard.write({"__key__": digit["__key__"], "jpg": picture, "cls": digit["cls"], "json": size})


def nearest_bucket(sample: dict) -> tuple[int, int]:
    ratio = sample["json"]["height"] / sample["json"]["width"]
    return min(BUCKETS, key=lambda bucket: abs(math.log(bucket[0] / bucket[1] / ratio)))


def pictures(path: Path) -> Shards:
    grouped = Shards(path).decode(only=["json", "cls"]).group_by(nearest_bucket)
    return grouped.decode_image("jpg", size=lambda sample: sample["__group__"])


def main(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in WEIGHTS:
        write_stretched(name, args.folder / f"{name}.tar")
    sources = {name: pictures(args.folder / f"{name}.tar") for name in WEIGHTS}
    mix = Mix(sources, weights=WEIGHTS, batch_size=32, steps_per_epoch=args.steps, collate_fn=Collate())

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the network is tiny, so leave the cores to the workers
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(6), nn.Flatten(), nn.Linear(288, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    shapes, hits = Counter(), []
    with Loader(mix, num_workers=args.workers) as loader:
        for batch in loader:
            scores = model(batch["image"] / 255)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, batch["cls"]).backward()
            optimizer.step()
            shapes[batch["image"].shape[2:]] += 1
            hits += (scores.argmax(1) == batch["cls"]).tolist()

    for (height, width), batches in sorted(shapes.items()):
        print(f"{batches} batches of {height} x {width}")
    print(", ".join(f"{name}: {loader.stats()[f'{name}/samples']} pictures" for name in WEIGHTS))
    print(f"Right on {sum(hits[-500:])} of the last {len(hits[-500:])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the pictures")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--workers", type=int, default=2)
    main(parser.parse_args())
