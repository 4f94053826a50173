"""Data by tensor parallelism on a mesh of 2 x 2, with torch.distributed.checkpoint.

torchrun --standalone --nproc-per-node 4 examples/trainers/with_dcp.py build/dcp

Run it again to resume, on any even number of processes. With --async-save, training goes on while it saves.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from streammix import Loader, Mix, Shards

COUNTS = {"handwritten": 8, "printed": 4}  # in each replica's batch
TENSOR_PARALLEL = 2
EPOCHS, SAVE_EVERY = 3, 15


def make_model(mesh: DeviceMesh) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10), nn.LogSoftmax(1))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def make_loader(mesh: DeviceMesh) -> Loader:
    sources = {name: Shards(f"shards/{name}").decode("torchl") for name in COUNTS}
    # The processes that hold one replica have one data-parallel rank, so they get the same batches.
    mix = Mix(sources, COUNTS, steps_per_epoch=20, rank=mesh["dp"].get_local_rank(), world_size=mesh["dp"].size())
    return Loader(mix, num_workers=2)


def checkpoint_of(model: nn.Module, optimizer: torch.optim.Optimizer, loader: Loader) -> dict:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "loader": loader}


def last_saved_step(folder: Path) -> int:
    """DCP writes .metadata last, so a save that was cut short has none."""
    steps = [int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata")]
    return max(steps, default=0)


def main(folder: Path, async_save: bool) -> None:
    dist.init_process_group("gloo")
    replicas = dist.get_world_size() // TENSOR_PARALLEL
    mesh = init_device_mesh("cpu", (replicas, TENSOR_PARALLEL), mesh_dim_names=("dp", "tp"))
    saving_group = dist.new_group(backend="gloo")  # a save in the background must not share a group with training

    model = make_model(mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = make_loader(mesh)

    step = last_saved_step(folder)
    if step:
        checkpoint = checkpoint_of(model, optimizer, loader)
        dcp.load(checkpoint, checkpoint_id=folder / f"step-{step}")  # it calls loader.load_state_dict
        set_state_dict(model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])

    saving = None
    for epoch in range(step // len(loader), EPOCHS):
        for batch in loader:  # after a resume, the rest of the epoch
            loss = nn.functional.nll_loss(model(batch["png"].flatten(1)), batch["cls"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                if saving is not None:
                    saving.result()  # one at a time
                checkpoint = checkpoint_of(model, optimizer, loader)
                path = folder / f"step-{step}"
                if async_save:
                    saving = dcp.async_save(checkpoint, checkpoint_id=path, process_group=saving_group)
                else:
                    dcp.save(checkpoint, checkpoint_id=path)
                if dist.get_rank() == 0:
                    print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")

    if saving is not None:
        saving.result()
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--async-save", action="store_true")
    main(**vars(parser.parse_args()))
