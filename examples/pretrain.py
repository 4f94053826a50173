"""Pre-train a small GPT-2 on Parquet and JSON Lines, with 75% prose and 25% code by tokens.

    pip install ".[parquet]" transformers
    torchrun --standalone --nproc-per-node 2 examples/pretrain.py build/pretrain --steps 40
    torchrun --standalone --nproc-per-node 3 examples/pretrain.py build/pretrain --steps 80    # goes on from step 40

The files are read where they lie, and tokenised on the fly. --prose and --code take any with a `text` column, such as
hf://datasets/OWNER/NAME/data. By default they are made from Python's own reference and library.
"""

import argparse
import gzip
import json
import sysconfig
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow.parquet
import torch
import torch.distributed as dist
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from streammix import Loader, Mix, Shards

LENGTH = 64
COUNTS = {"prose": 3, "code": 1}  # rows in each rank's batch. All rows are full, so these are the shares of tokens.


def write_corpus(folder: Path) -> None:
    parts = [text for topic in topics.values() for text in topic.split("\n\n\n")]
    pyarrow.parquet.write_table(pyarrow.table({"text": parts}), folder / "prose.parquet", row_group_size=16)
    with gzip.open(folder / "code.jsonl.gz", "wt") as file:
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py")):
            print(json.dumps({"name": path.name, "text": path.read_text(errors="replace")}), file=file)


def main(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    first, checkpoint = dist.get_rank() == 0, args.folder / "latest.pt"
    if first and not checkpoint.exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        write_corpus(args.folder)
    dist.barrier()

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    urls = {"prose": args.prose or args.folder / "prose.parquet", "code": args.code or args.folder / "code.jsonl.gz"}
    sources = {
        name: Shards(url, columns=["text"])
        .map(lambda row: {"ids": tokenizer(row["text"], verbose=False)["input_ids"]})
        .pack_tokens(LENGTH, field="ids", separator=tokenizer.eos_token_id)
        for name, url in urls.items()
    }
    mix = Mix(sources, COUNTS, steps_per_epoch=1000)
    loader = Loader(mix, num_workers=args.workers)

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_positions=LENGTH, n_embd=32, n_layer=2, n_head=2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    parallel, tokens = torch.nn.parallel.DistributedDataParallel(model), Counter()

    while step < args.steps:
        for batch in loader:
            ids, positions = batch["ids"], batch["position_ids"]
            labels = ids.masked_fill(positions == 0, -100)  # no document's end predicts the next one's beginning
            # Given no mask and no cache, transformers keeps attention within each document, by the position_ids.
            loss = parallel(ids, position_ids=positions, labels=labels, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            for name, _, _ in loader.origins():
                tokens[name] += LENGTH
            if first and step % 5 == 0:
                print(f"step {step}: loss {loss.item():.2f}")
            if step == args.steps:
                break

    if first:
        saved = {name: part.state_dict() for name, part in parts.items()}
        torch.save(saved | {"step": step}, checkpoint)
        print(f"Each of {dist.get_world_size()} rank(s) trained on these tokens: {dict(tokens)}")
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the corpus and the checkpoint")
    parser.add_argument("--steps", type=int, default=40, help="the step to stop at")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--prose")
    parser.add_argument("--code")
    main(parser.parse_args())
