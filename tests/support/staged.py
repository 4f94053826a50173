"""The data of the stored mix files that have stages."""

import io
import json
import random
import shutil
import wave
from pathlib import Path

import torch

from tests.support.pictures import picture
from tests.support.shards import tar_bytes, write_rows


def _sound(frames):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, frames, "NONE", ""))
        sound.writeframes(bytes(2 * frames))
    return file.getvalue()


def _saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


def write_staged(folder):
    """Returns the paths of the two files, which it copies beside their data."""
    rng, folder = random.Random(0), Path(folder)
    fields = {
        "speech": lambda n: {"wav": _sound(rng.randint(10, 900)), "json": json.dumps({"words": 1 + n % 5}).encode()},
        "photos": lambda n: {"png": picture(size=(20, 20)), "json": json.dumps({"bucket": [8, 4 + n % 2]}).encode()},
        "latents": lambda n: {"pth": _saved(torch.full([2], n))},
    }
    for name, make in fields.items():
        (folder / name).mkdir(parents=True)
        members = [(f"{n}.{field}", data) for n in range(40) for field, data in make(n).items()]
        (folder / name / "0.tar").write_bytes(tar_bytes(members))
    documents = [[n + 10] * rng.randint(2, 14) for n in range(90)]
    write_rows(folder / "chat", [[{"ids": ids, "labels": ids, "more": 0} for ids in documents]], ".jsonl")
    write_rows(folder / "captions", [[{"key": n, "caption": f"of {n}"} for n in range(30)]], ".parquet")
    stored = Path(__file__).parents[1] / "stored"
    return [Path(shutil.copy(stored / f"mix-format-1-{kind}.toml", folder)) for kind in ("stages", "lengths")]
