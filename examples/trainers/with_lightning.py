"""Lightning on 2 processes. Run it again to resume.

python examples/trainers/with_lightning.py build/lightning
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from streammix import Loader, Mix, Shards

COUNTS = {"handwritten": 8, "printed": 4}  # in each rank's batch


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    def train_dataloader(self) -> Loader:
        sources = {
            "handwritten": Shards("shards/handwritten").decode("torchl"),
            "printed": Shards("shards/printed", index=False).decode("torchl"),  # uncounted, like a large source
        }
        # Lightning saves and restores the loader by itself.
        return Loader(Mix(sources, COUNTS, steps_per_epoch=20), num_workers=2)

    def training_step(self, batch: dict) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch["png"]), batch["cls"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(folder: str) -> None:
    lightning.seed_everything(0)
    checkpoints = ModelCheckpoint(folder, every_n_train_steps=15, save_last=True)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[checkpoints], logger=False
    )
    trainer.fit(Classifier(), ckpt_path="last")


if __name__ == "__main__":
    main(sys.argv[1])
