"""Train on a manifest whose rows point to image files: each row has one to three pictures of a digit, and its label.

python examples/sample_data.py manifest
python examples/rows_with_files.py
"""

import argparse

import torch
from torch import nn

from streammix import Collate, Loader, Mix, Shards


def logits_of(model: nn.Module, batch: dict) -> torch.Tensor:
    """A row's pictures vote. `batch["images"]` has a list of pictures for each row."""
    pictures = torch.stack([picture for row in batch["images"] for picture in row]) / 255
    votes = model(pictures).split([len(row) for row in batch["images"]])
    return torch.stack([row.mean(0) for row in votes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", default="data/manifest.jsonl")
    parser.add_argument("--root", default="data/files", help="the folder of the images, or its URL")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the network is tiny, so leave the cores to the workers
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    rows = Shards(args.manifest).select(lambda row: row["images"])
    source = rows.fetch("images", root=args.root, on_error="skip").decode_image("images", 8, to="images")
    mix = Mix({"digits": source}, [32], steps_per_epoch=args.steps, collate_fn=Collate(lists=["images"]))
    hits = []
    with Loader(mix, num_workers=args.workers) as loader:
        for batch in loader:
            logits = logits_of(model, batch)
            loss = nn.functional.cross_entropy(logits, batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            hits.append(logits.argmax(1) == batch["label"])
        stats = loader.stats()

    print(f"Read {stats['digits/bytes']:,} bytes, and skipped {stats['digits/skipped']} rows with a missing file")
    print(f"Accuracy on the last 10 batches: {torch.cat(hits[-10:]).float().mean():.1%}")


if __name__ == "__main__":
    main()
