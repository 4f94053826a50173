"""Accelerate with checkpoints. Run it again to resume.

torchrun --standalone --nproc-per-node 2 examples/trainers/with_accelerate.py build/accelerate
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device, set_seed
from torch import nn

from streammix import Loader, Mix, Shards

COUNTS = {"handwritten": 8, "printed": 4}  # in each rank's batch
EPOCHS, SAVE_EVERY = 3, 15


def main(folder: Path) -> None:
    accelerator = Accelerator(cpu=True)
    set_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))

    sources = {
        "handwritten": Shards("shards/handwritten").decode("torchl"),
        "printed": Shards("shards/printed", index=False).decode("torchl"),  # uncounted, like a large source
    }
    loader = Loader(Mix(sources, COUNTS, steps_per_epoch=20), num_workers=2)
    accelerator.register_for_checkpointing(loader)

    step = max((int(path.name.removeprefix("step-")) for path in folder.glob("step-*")), default=0)
    if step:
        accelerator.load_state(folder / f"step-{step}")

    for epoch in range(step // len(loader), EPOCHS):
        for batch in loader:  # after a resume, the rest of the epoch
            images, labels = send_to_device((batch["png"], batch["cls"]), accelerator.device)
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                accelerator.save_state(folder / "next")
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    (folder / "next").rename(folder / f"step-{step}")  # a kill never leaves half a checkpoint
                    print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")

    loader.close()
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
