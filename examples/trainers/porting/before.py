"""Training on two ranks, with checkpoints. The two scripts of this folder differ only in their data.

torchrun --standalone --nproc-per-node 2 examples/trainers/porting/SCRIPT.py build/SCRIPT.pt
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import webdataset as wds
from torch import nn

EPOCHS, STEPS_PER_EPOCH, SAVE_EVERY = 3, 20, 15


def augment(sample):
    image, label = sample
    return image + 0.05 * torch.randn_like(image), label


def digits(urls):
    dataset = wds.WebDataset(urls, resampled=True, shardshuffle=False, nodesplitter=wds.split_by_node).shuffle(1000)
    return dataset.decode("torchl").to_tuple("png", "cls").map(augment)


def main(checkpoint: Path) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    dataset = digits("shards/handwritten/{0000..0003}.tar").batched(12)
    loader = wds.WebLoader(dataset, batch_size=None, num_workers=2).with_epoch(STEPS_PER_EPOCH)

    parts, step = {"model": model.module, "optimizer": optimizer}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(step // STEPS_PER_EPOCH, EPOCHS):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), torch.as_tensor(labels))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
                saved = {name: part.state_dict() for name, part in parts.items()}
                checkpoint.parent.mkdir(parents=True, exist_ok=True)
                torch.save(saved | {"step": step}, checkpoint.with_suffix(".next"))
                checkpoint.with_suffix(".next").replace(checkpoint)
                print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
