"""DistributedDataParallel with checkpoints. Run it again to resume, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/trainers/with_torchrun.py build/torchrun
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from streammix import Loader, Mix, Shards

COUNTS = {"handwritten": 8, "printed": 4}  # in each rank's batch
EPOCHS, SAVE_EVERY = 3, 15


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    sources = {name: Shards(f"shards/{name}").decode("torchl") for name in COUNTS}
    loader = Loader(Mix(sources, COUNTS, steps_per_epoch=20), num_workers=2)

    parts = {"model": model.module, "optimizer": optimizer, "loader": loader}
    latest, step = folder / "latest.pt", 0
    if latest.exists():
        saved = torch.load(latest, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(step // len(loader), EPOCHS):
        for batch in loader:  # after a resume, the rest of the epoch
            loss = nn.functional.cross_entropy(model(batch["png"]), batch["cls"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
                saved = {name: part.state_dict() for name, part in parts.items()}
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(saved | {"step": step}, folder / "next.pt")
                (folder / "next.pt").replace(latest)  # a kill never leaves half a checkpoint
                print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")

    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
