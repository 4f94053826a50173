"""Tune a chat model on two tasks, with whole chats packed into rows and a loss on the answers alone.

    pip install . transformers
    python examples/finetune.py build/finetune

It uses SmolLM2's tokenizer and chat template. The model is a tiny new one, unless --pretrained asks for SmolLM2 itself.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from streammix import Loader, Mix, Shards

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTS = {"sums": 1, "sorting": 1}  # rows in a batch
LENGTH, IGNORED = 256, -100


def write_chats(task: str, path: Path) -> None:
    draw = random.Random(task)
    with path.open("w") as file:
        for _ in range(1000):
            messages = [{"role": "system", "content": "Be brief."}]
            for _ in range(draw.randint(1, 3)):
                numbers = draw.sample(range(10), draw.randint(2, 5))
                turn = (f"Add {numbers}.", sum(numbers)) if task == "sums" else (f"Sort {numbers}.", sorted(numbers))
                messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": str(turn[1])}]
            print(json.dumps({"messages": messages}), file=file)


def tokenized(messages: list[dict], tokenizer) -> dict:
    """The labels are the assistant's tokens, those that end its turn included."""

    def tokens(count: int, prompt: bool = False) -> list[int]:
        return tokenizer.apply_chat_template(messages[:count], add_generation_prompt=prompt)["input_ids"]

    ids = tokens(len(messages))
    labels = [IGNORED] * len(ids)
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            answer = slice(len(tokens(place, prompt=True)), len(tokens(place + 1)))
            labels[answer] = ids[answer]
    return {"ids": ids, "labels": labels}


def main(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    for task in COUNTS:
        write_chats(task, args.folder / f"{task}.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sources = {
        task: Shards(args.folder / f"{task}.jsonl")
        .map(lambda row: tokenized(row["messages"], tokenizer))
        .pack_tokens(LENGTH, field="ids", also={"labels": IGNORED}, whole=True, pad_token=tokenizer.pad_token_id)
        for task in COUNTS
    }
    mix = Mix(sources, COUNTS, steps_per_epoch=args.steps)

    torch.manual_seed(0)
    if args.pretrained:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if args.pretrained else 0.02)

    filled = 0
    with Loader(mix, num_workers=args.workers) as loader:
        for step, batch in enumerate(loader, 1):
            # Given no mask and no cache, transformers keeps attention within each chat, by the position_ids.
            loss = model(batch["ids"], position_ids=batch["position_ids"], labels=batch["labels"], use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            filled += (batch["document_ids"] >= 0).float().mean().item() / args.steps
            if step == 1 or step % 10 == 0:
                print(f"step {step}: loss {loss.item():.2f}")

    first_chat = batch["document_ids"][0] == 0
    labels = batch["labels"][0, first_chat]
    print(f"A chat: {tokenizer.decode(batch['ids'][0, first_chat])!r}")
    print(f"Its labels: {tokenizer.decode(labels[labels != IGNORED])!r}")
    print(f"The rows were {filled:.1%} full.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the chats")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--pretrained", action="store_true", help="tune SmolLM2's own weights")
    main(parser.parse_args())
