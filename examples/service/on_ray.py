"""Start replicas of the service as Ray actors, and train from them.

python examples/service/on_ray.py
"""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import ray
import torch
from torch import nn

from streammix import Loader, RemoteMix

MIX = f"{Path(__file__).resolve().with_name('digits.py')}:mix"  # every node must have it
REPLICAS = 2
CPUS = 1  # of each replica


@ray.remote(num_cpus=CPUS, scheduling_strategy="SPREAD")
class Replica:
    def __init__(self, token: str) -> None:
        options = ["--host", ray.util.get_node_ip_address(), "--port", "0", "--workers", str(CPUS)]
        command = [sys.executable, "-m", "streammix", "serve", MIX, *options]
        environment = os.environ | {"STREAMMIX_TOKEN": token}
        self.server = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    def url(self) -> str:
        url = self.server.stdout.readline().strip()
        if not url:
            raise RuntimeError("The server did not start. The actor's log tells why.")
        return url

    def stop(self) -> None:
        self.server.terminate()
        self.server.wait()


def train(mix: RemoteMix) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with Loader(mix, num_workers=REPLICAS) as loader:  # a lane for each replica
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"] / 255), batch["cls"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"loss {loss.item()} after {len(loader)} steps")


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    token = secrets.token_hex(32)
    replicas = [Replica.remote(token) for _ in range(REPLICAS)]
    urls = ray.get([replica.url.remote() for replica in replicas])
    print("replicas", *urls)
    train(RemoteMix(urls, token=token))
    ray.get([replica.stop.remote() for replica in replicas])
