"""Write flat token files in each writer's layout."""

import struct
from functools import partial

import numpy as np

SEPARATOR = 0


def some_tokens(count, seed=0, vocabulary=50_000):
    """Documents of about 7 tokens."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random(count) < 1 / 7, SEPARATOR, rng.integers(1, vocabulary, count))


def bare(path, tokens, dtype="uint16"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.asarray(tokens).astype(dtype).tofile(path)
    return path


def megatron(stem, tokens, dtype="uint16"):
    """Two sequences, each of which is a document."""
    code = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}[dtype]
    cut = len(tokens) // 3
    path = bare(stem.with_suffix(".bin"), tokens, dtype)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, 2, 3)
    tables = struct.pack("<2i2q3q", cut, len(tokens) - cut, 0, cut * np.dtype(dtype).itemsize, 0, 1, 2)
    stem.with_suffix(".idx").write_bytes(header + tables)
    return path


def llmc(stem, tokens, dtype="uint16"):
    header = np.zeros(256, "<i4")
    header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(tokens)
    path = bare(stem.with_suffix(".bin"), tokens, dtype)
    path.write_bytes(header.tobytes() + path.read_bytes())
    return path


def datatrove(stem, tokens, dtype="uint16"):
    path = bare(stem.with_suffix(".ds"), tokens, dtype)
    stem.with_suffix(".ds.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{len(tokens)}\n1.0 kT")
    bare(stem.with_suffix(".ds.index"), [len(tokens)], "uint64")
    bare(stem.with_suffix(".ds.loss"), np.ones(len(tokens)), "uint8")
    return path


def numpy_save(stem, tokens, dtype="uint16"):
    stem.parent.mkdir(parents=True, exist_ok=True)
    np.save(stem, np.asarray(tokens).astype(dtype))
    return stem.with_suffix(".npy")


def nanogpt(stem, tokens):
    path = bare(stem.with_suffix(".bin"), tokens)
    stem.with_name("meta.pkl").write_bytes(b"not tokens")
    return path


def olmo(stem, tokens, dtype="uint32"):
    path = bare(stem.with_suffix(".npy"), tokens, dtype)
    stem.with_suffix(".csv.gz").write_bytes(b"not tokens")
    return path


# Each writer, with the dtype that a reader must be given.
WRITERS = {
    "megatron": (megatron, None),
    "megatron int32": (partial(megatron, dtype="int32"), None),
    "llm.c": (llmc, None),
    "llm.c uint32": (partial(llmc, dtype="uint32"), None),
    "datatrove": (datatrove, None),
    "datatrove uint32": (partial(datatrove, dtype="uint32"), None),
    "numpy": (numpy_save, None),
    "numpy big-endian": (partial(numpy_save, dtype=">i8"), None),
    "nanogpt": (nanogpt, "uint16"),
    "olmo": (olmo, "uint32"),
}


def write_tokens(folder, sizes, writer=megatron, seed=0):
    """Returns each file's tokens, by its name."""
    files = {}
    for number, size in enumerate(sizes):
        tokens = some_tokens(size, seed + number)
        files[writer(folder / f"{number:03}", tokens).name] = tokens.tolist()
    return files


def expected_row(files, key, length):
    """What `separator=SEPARATOR, targets="targets"` gives, worked out token by token."""
    name, number = key.split(":")
    start = int(number) * length
    tokens = files[name][start : start + length]
    following = [*files[name][start + 1 : start + length + 1], -100]
    row = {"input_ids": tokens, "document_ids": [], "position_ids": [], "targets": []}
    document = position = 0
    for token, next_token in zip(tokens, following, strict=False):
        row["document_ids"].append(document)
        row["position_ids"].append(position)
        row["targets"].append(-100 if token == SEPARATOR else next_token)
        position += 1
        if token == SEPARATOR:
            document, position = document + 1, 0
    return row
