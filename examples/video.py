"""Learn which way a digit moves, from random clips of longer videos and from still pictures.

    pip install ".[video]"
    python examples/video.py build/video

In each video, a digit of shards/ slides across the screen. A still picture becomes a clip in which nothing moves, which
is the fifth class. Every batch has 12 clips and 4 stills.
"""

import argparse
import io
import random
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
import webdataset
from torch import nn

from streammix import Loader, Mix, Shards

SHARDS = Path(__file__).resolve().parent.parent / "shards"
COUNTS = {"films": 12, "stills": 4}
MOVES = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]  # of each class, in pixels a frame, down and to the right
FRAMES, SIDE = 4, 16


def film(picture: np.ndarray, move: tuple[int, int]) -> bytes:
    """3 s of H.264, with a keyframe every second."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 16, {"g": "16"}, width=32, height=32)
        for _ in range(48):
            picture = np.roll(picture, move, (0, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode(None))
    return file.getvalue()


def write_films(path: Path) -> None:
    draw = random.Random(0)
    with webdataset.TarWriter(str(path)) as shard:
        for digit in islice(Shards(SHARDS / "handwritten").decode("pil"), 100):
            label = draw.randint(1, 4)
            picture = np.asarray(digit["png"].resize((32, 32)))
            shard.write({"__key__": digit["__key__"], "mp4": film(picture, MOVES[label]), "cls": label})


def clips(source: Shards) -> Shards:
    return source.decode_video("mp4;png", SIDE, frames=FRAMES, fps=8, start="random")


def main(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    write_films(args.folder / "films.tar")
    sources = {
        "films": clips(Shards(args.folder / "films.tar", lazy="mp4").decode(only="cls")),
        "stills": clips(Shards(SHARDS / "handwritten").map(lambda digit: digit | {"cls": 0})),
    }
    mix = Mix(sources, COUNTS, steps_per_epoch=args.steps)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the network is tiny, so leave the cores to the workers
    features = nn.Conv3d(3, 16, 3, bias=False), nn.BatchNorm3d(16), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()
    model = nn.Sequential(*features, nn.BatchNorm1d(16), nn.Linear(16, len(MOVES)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    hits = []
    with Loader(mix, num_workers=args.workers) as loader:
        for batch in loader:
            scores = model(batch["video"].transpose(1, 2) / 255)  # Conv3d wants the colours before the frames
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, batch["cls"]).backward()
            optimizer.step()
            hits += (scores.argmax(1) == batch["cls"]).tolist()

    print(", ".join(f"{name}: {loader.stats()[f'{name}/samples']} clips" for name in COUNTS))
    print(f"Right on {sum(hits[-200:])} of the last {len(hits[-200:])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the videos")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--workers", type=int, default=2)
    main(parser.parse_args())
