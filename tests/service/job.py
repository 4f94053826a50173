"""One rank of a job that trains twice, on the service and on a local mix: job.py FOLDER URL..."""

import hashlib
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from streammix import Loader, Mix, RemoteMix, Shards
from tests.support.waiting import wait_until

SHARDS = Path(__file__).parents[2] / "shards"
PAUSES, STEPS = (5, 45), 90


def jitter(sample):
    """With so much filler, a socket holds only a few batches."""
    return sample["image"] / 255 + random.random() / 10, sample["cls"], bytes(150_000)


sources = {
    name: Shards(SHARDS / name, index=index).decode(only="cls").decode_image("png", 8, crop="random").map(jitter)
    for name, index in (("handwritten", False), ("printed", True))
}
mix = Mix(sources, [8, 4], steps_per_epoch=STEPS)


def train(batches, pause):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with Loader(batches, num_workers=2) as loader:
        for step, (images, labels, _) in enumerate(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            if step in PAUSES:
                pause(step)
    return hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in model.parameters())).hexdigest()


def main(folder, urls):
    def pause(step):
        (folder / f"at-{step}").touch()
        wait_until((folder / f"go-{step}").exists)

    dist.init_process_group("gloo")
    (folder / f"weights-{dist.get_rank()}").write_text(f"{train(RemoteMix(urls), pause)} {train(mix, int)}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
