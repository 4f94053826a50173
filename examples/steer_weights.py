"""Give more of each batch to the source whose loss is higher. Kill it and run it again, and it ends as it would have.

torchrun --standalone --nproc-per-node 2 examples/steer_weights.py build/steer.pt
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from streammix import Loader, Mix, Shards

SHARDS = Path(__file__).resolve().parent.parent / "shards"
NAMES = ["handwritten", "printed"]
STEPS, SAVE_EVERY = 60, 15


def main(checkpoint: Path) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    sources = {name: Shards(SHARDS / name).decode("torchl") for name in NAMES}
    mix = Mix(sources, weights=[1, 1], batch_size=32, steps_per_epoch=STEPS)
    loader = Loader(mix, num_workers=2)

    # Each source's recent sum of losses and number of samples. The weights follow from it, so it is saved too.
    parts, step, recent = {"model": model.module, "optimizer": optimizer, "loader": loader}, 0, torch.ones(2, 2)
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        step, recent = saved["step"], saved["recent"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for batch in loader if step < STEPS else ():
        losses = nn.functional.cross_entropy(model(batch["png"]), batch["cls"], reduction="none")
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        step += 1

        masks = torch.tensor([[source == name for source in batch["__source__"]] for name in NAMES]).float()
        latest = torch.stack([masks @ losses.detach(), masks.sum(1)])
        dist.all_reduce(latest)  # every rank must set the same weights
        recent = 0.8 * recent + latest
        weights = (recent[0] / recent[1]).square()
        loader.set_weights(dict(zip(NAMES, weights.tolist(), strict=True)))

        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            saved = {name: part.state_dict() for name, part in parts.items()}
            checkpoint.parent.mkdir(parents=True, exist_ok=True)
            torch.save(saved | {"step": step, "recent": recent}, checkpoint.with_suffix(".next"))
            checkpoint.with_suffix(".next").replace(checkpoint)  # a kill never leaves half a checkpoint
            for name, count, loss in zip(NAMES, latest[1], recent[0] / recent[1], strict=True):
                print(f"step {step}: {count:.0f} {name}, loss {loss:.2f}")

    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
