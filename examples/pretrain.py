"""Pre-train a small GPT-2 on a token file of prose, and on code that is tokenised as it comes.

    pip install . transformers
    torchrun --standalone --nproc-per-node 2 examples/pretrain.py build/pretrain --steps 10
    torchrun --standalone --nproc-per-node 4 examples/pretrain.py build/pretrain --steps 30    # goes on from step 10
    torchrun --standalone --nproc-per-node 1 examples/pretrain.py build/pretrain --steps 40

Each optimizer step has the same 8 rows on 1, 2 or 4 ranks, so the losses are those of an unbroken run. The corpus is
made from Python's own reference and library.
"""

import argparse
import gzip
import json
import sysconfig
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice, repeat
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from streammix import Loader, Mix, Schedule, Shards, Tokens

LENGTH = 32
WEIGHTS = Schedule({0: {"prose": 3, "code": 1}, 5: {"prose": 1, "code": 1}, 20: {"code": 1}})  # by optimizer step

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
END = tokenizer.eos_token_id


def tokenize(text: str) -> list[int]:
    return tokenizer(text, verbose=False)["input_ids"]


def write_corpus(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    prose = [token for topic in topics.values() for token in [*tokenize(topic[:2000]), END]]
    np.array(prose, "uint16").tofile(folder / "prose.bin")
    with gzip.open(folder / "code.jsonl.gz", "wt") as file:
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            print(json.dumps({"text": path.read_text(errors="replace")[:1000]}), file=file)


def make_loader(folder: Path, workers: int) -> Loader:
    prose = Tokens(folder / "prose.bin", LENGTH, dtype="uint16", separator=END, targets="targets")
    documents = Shards(folder / "code.jsonl.gz").map(lambda row: {"input_ids": tokenize(row["text"])})
    code = documents.pack_tokens(LENGTH, field="input_ids", separator=END, targets="targets")
    mix = Mix(
        {"prose": prose, "code": code},
        weights=WEIGHTS,
        batch_size=2,
        global_batch_size=8,
        lanes=4,  # the most ranks x workers that the run will have
        steps_per_epoch=1000,
    )
    return Loader(mix, num_workers=workers)


def backward(model: DistributedDataParallel, batches: list[dict]) -> float:
    """Accumulate the gradient of the mean loss over all ranks' targets. Returns that loss."""
    targets = sum((batch["targets"] != -100).sum() for batch in batches)
    dist.all_reduce(targets)
    total = torch.zeros(())
    for batch in batches:
        with nullcontext() if batch is batches[-1] else model.no_sync():
            # Given no mask and no cache, transformers keeps attention within each document, by the position_ids.
            logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
            summed = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum"
            )
            loss = summed / targets
            (loss * dist.get_world_size()).backward()  # DDP takes the ranks' mean
        total += loss.detach()
    dist.all_reduce(total)
    return total.item()


def checkpoint_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer, loader: Loader) -> dict:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "loader": loader}


def last_saved_step(folder: Path) -> int:
    """DCP writes .metadata last, so a save that was cut short has none."""
    steps = [int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata")]
    return max(steps, default=0)


def train(folder: Path, steps: int, workers: int = 0) -> Iterator[tuple[int, float]]:
    """Yields each step with its loss, from the last checkpoint on, and then saves one."""
    first_step = last_saved_step(folder)
    if first_step >= steps:
        return
    if dist.get_rank() == 0 and not first_step:
        write_corpus(folder)
    dist.barrier()

    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}  # it would draw otherwise on other ranks
    config = GPT2Config(n_positions=LENGTH, n_embd=16, n_layer=2, n_head=2, **no_dropout)
    model = DistributedDataParallel(GPT2LMHeadModel(config))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    with make_loader(folder, workers) as loader:
        if first_step:
            saved = checkpoint_of(model, optimizer, loader)
            dcp.load(saved, checkpoint_id=folder / f"step-{first_step}")  # it calls loader.load_state_dict
            set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

        batches = chain.from_iterable(repeat(loader))
        for step in range(first_step, steps):
            optimizer.zero_grad()
            loss = backward(model, list(islice(batches, loader.accumulation_steps)))
            optimizer.step()
            yield step, loss
        dcp.save(checkpoint_of(model, optimizer, loader), checkpoint_id=folder / f"step-{steps}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the corpus and the checkpoints")
    parser.add_argument("--steps", type=int, default=40, help="the optimizer step to stop at")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    for step, loss in train(**vars(arguments)):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}")
    dist.destroy_process_group()
