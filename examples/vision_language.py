"""Train a tiny vision-language model on packed image chats, mixed with text.

    torchrun --standalone --nproc-per-node 2 examples/vision_language.py build/vision_language --steps 60
    torchrun --standalone --nproc-per-node 3 examples/vision_language.py build/vision_language --steps 120

The second command resumes. A chat asks for the colours of up to three images, each of its own shape. An image takes one
token for each patch, so the model can answer only if every image stays beside its tokens.
"""

import argparse
import json
import random
from pathlib import Path

import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

from streammix import Collate, Loader, Mix, Shards, image_shape

COLOURS = ["red", "green", "blue", "yellow"]
WORDS = ["<pad>", "<end>", "<image>", "what", "colour", "is", *COLOURS, *map(str, range(10))]
TOKENS = {word: number for number, word in enumerate(WORDS)}
LENGTH, WIDTH, PATCH, IGNORED = 128, 32, 8, -100
SHAPE = {"max_pixels": 12 * PATCH * PATCH, "multiple": PATCH}  # for image_shape and decode_image alike


def write_data(folder: Path) -> None:
    draw = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    colours = {f"{number}.png": draw.choice(COLOURS) for number in range(200)}
    for name, colour in colours.items():
        Image.new("RGB", (draw.randint(8, 64), draw.randint(8, 64)), colour).save(folder / "images" / name)
    with (folder / "chats.jsonl").open("w") as chats, (folder / "text.jsonl").open("w") as text:
        for _ in range(5000):
            images = draw.sample(list(colours), draw.randint(1, 3))
            print(json.dumps({"images": images, "answers": [colours[name] for name in images]}), file=chats)
            numbers = range(draw.randint(0, 5), 10)
            print(json.dumps({"text": " ".join(map(str, numbers))}), file=text)


def tokenize_chat(chat: dict) -> dict:
    ids, labels = [], []
    for image, answer in zip(chat["images"], chat["answers"], strict=True):
        height, width = image_shape(image, **SHAPE)
        question = ["what", "colour", "is"] + ["<image>"] * (height * width // PATCH**2)
        ids += [TOKENS[word] for word in [*question, answer]]
        labels += [IGNORED] * len(question) + [TOKENS[answer]]
    return {"ids": ids, "targets": labels, "images": chat["images"]}


def tokenize_text(row: dict) -> dict:
    return {"ids": [TOKENS[word] for word in row["text"].split()]}


def make_mix(folder: Path) -> Mix:
    chats = (
        Shards(folder / "chats.jsonl")
        .fetch("images", root=folder / "images", threads=1)
        .map(tokenize_chat)
        .pack_tokens(LENGTH, field="ids", also={"targets": IGNORED}, targets="targets", whole=True, keep=["images"])
        .decode_image("images", to="images", **SHAPE)
    )
    text = (
        Shards(folder / "text.jsonl")
        .map(tokenize_text)
        .pack_tokens(LENGTH, field="ids", separator=TOKENS["<end>"], targets="targets")
    )
    collate = Collate(cu_seqlens=True, lists=["images"])
    return Mix({"chats": chats, "text": text}, {"chats": 3, "text": 1}, steps_per_epoch=1000, collate_fn=collate)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.patches = nn.Conv2d(3, WIDTH, PATCH, stride=PATCH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(WORDS)))

    def forward(self, batch: dict) -> torch.Tensor:
        """The logits of the flattened batch."""
        ids = batch["ids"].flatten()
        states = self.words(ids)
        patches = [self.patches(image / 255).flatten(1).T for row in batch["images"] for image in row]
        states[ids == TOKENS["<image>"]] = torch.cat(patches)
        states = states + self.positions(batch["position_ids"].flatten())

        # On a GPU, a kernel such as flash_attn_varlen_func takes cu_seqlens and max_seqlen in place of this mask.
        places = torch.arange(len(ids))
        documents = torch.bucketize(places, batch["cu_seqlens"], right=True)
        is_hidden = (documents[:, None] != documents) | (places[:, None] < places)
        return self.head(self.layer(states, is_hidden))


def main(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    is_first_rank = dist.get_rank() == 0
    latest = args.folder / "latest.pt"
    if is_first_rank and not latest.exists():
        write_data(args.folder)
    dist.barrier()

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = Loader(make_mix(args.folder), num_workers=args.workers)
    parts = {"model": model.module, "optimizer": optimizer, "loader": loader}
    step = 0
    if latest.exists():
        saved = torch.load(latest, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    filled, right, chats = [], [], []
    while step < args.steps:
        for batch in loader:
            targets = batch["targets"].flatten()
            logits = model(batch)
            loss = nn.functional.cross_entropy(logits, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1

            is_answer = (batch["ids"].flatten() == TOKENS["<image>"]) & (targets != IGNORED)
            right += (logits.argmax(1) == targets)[is_answer].tolist()
            for origins, document_ids in zip(loader.origins(documents=True), batch["document_ids"], strict=True):
                if origins[0].source == "chats":
                    filled.append((document_ids >= 0).float().mean().item())
                    chats += [origin.key for origin in origins]
            if is_first_rank and step % 10 == 0:
                print(f"step {step}: loss {loss.item():.2f}")
            if step == args.steps:
                break

    with (args.folder / f"chats-seen-{dist.get_rank()}.txt").open("a") as file:
        file.writelines(f"{key}\n" for key in chats)
    if is_first_rank and chats:
        torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, latest)
        print(f"The rows of chats were {sum(filled) / len(filled):.1%} full.")
        print(f"It named the colour of {sum(right):,} of {len(right):,} images.")
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the data and the checkpoint")
    parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
    parser.add_argument("--workers", type=int, default=1)
    main(parser.parse_args())
