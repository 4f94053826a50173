"""Ray Train on 2 workers. Run it again to resume.

python examples/trainers/with_ray.py build/ray
"""

import sys
import tempfile
from pathlib import Path

import ray.train.torch
import torch
from ray.train import Checkpoint, RunConfig, ScalingConfig
from torch import nn

from streammix import Loader, Mix, Shards

SHARDS = Path("shards").resolve()  # Ray's workers have another working folder; on a cluster, use a bucket's URL
COUNTS = {"handwritten": 8, "printed": 4}  # in each rank's batch
EPOCHS, SAVE_EVERY = 3, 15


def train() -> None:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model, device = ray.train.torch.prepare_model(network), ray.train.torch.get_device()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    sources = {
        "handwritten": Shards(SHARDS / "handwritten").decode("torchl"),
        "printed": Shards(SHARDS / "printed", index=False).decode("torchl"),  # uncounted, like a large source
    }
    # No prepare_data_loader: the mix already splits itself, and the wrapper would hide state_dict.
    loader = Loader(Mix(sources, COUNTS, steps_per_epoch=20), num_workers=2)

    parts, step = {"model": network, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location="cpu", weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for _ in range(step // len(loader), EPOCHS):
        for batch in loader:  # after a resume, the rest of the epoch
            loss = nn.functional.cross_entropy(model(batch["png"].to(device)), batch["cls"].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                report({"loss": loss.item(), **loader.stats()}, parts, step)
    loader.close()


def report(metrics: dict, parts: dict, step: int) -> None:
    """Every rank reports, and rank 0 adds the checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(saved | {"step": step}, Path(folder, "state.pt"))
            checkpoint = Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def main(folder: Path) -> None:
    ray.init(include_dashboard=False)
    trainer = ray.train.torch.TorchTrainer(
        train,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(name="digits", storage_path=str(folder.resolve())),  # the same name resumes
    )
    print(trainer.fit().metrics)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
