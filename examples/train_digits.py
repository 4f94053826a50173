"""Train a small network on batches of exactly 84 handwritten and 42 printed digits.

Run it from anywhere: python examples/train_digits.py
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from rich.progress import track
from torch import nn

from streammix import Loader, Mix, Shards

SHARDS = Path(__file__).resolve().parent.parent / "shards"
COUNTS = {"handwritten": 84, "printed": 42}


def digits(folder: str) -> Shards:
    return Shards(SHARDS / folder).decode("torchl")


def make_model() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


@torch.no_grad()
def held_out_hits(model: nn.Module) -> torch.Tensor:
    """Whether the model gets each held-out digit right."""
    hits = []
    for batch in Loader(Mix([digits("held-out")], [128], until="once")):
        hits.append(model(batch["png"]).argmax(1) == batch["cls"])
    return torch.cat(hits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the network is tiny, so leave the cores to the workers
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    mix = Mix({name: digits(name) for name in COUNTS}, COUNTS, steps_per_epoch=args.steps)
    loader = Loader(mix, num_workers=args.workers)
    compositions = Counter()
    for batch in track(loader, description="Training"):
        loss = nn.functional.cross_entropy(model(batch["png"]), batch["cls"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        compositions[" + ".join(f"{count} {name}" for name, count in Counter(batch["__source__"]).items())] += 1
    loader.close()

    for composition, batches in compositions.items():
        print(f"{batches} batches of {composition}")
    hits = held_out_hits(model)
    print(f"Held-out accuracy: {hits.float().mean():.1%} on {len(hits)} handwritten digits")


if __name__ == "__main__":
    main()
