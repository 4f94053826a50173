"""Rows of 2,048 tokens from flat token files, in batches of 16.

"local" is by CPU time, in one process in which the loaders take turns. "bucket" is by the clock, from a server that
adds 40 ms to a request and caps a connection at 50 MB/s. "scale" starts one lane of 8,192 on a trillion tokens.

LitData and megatron-core are optional. LitData reads its own converted copy, and is installed without torchvision:

    pip install megatron-core boto3 lightning-utilities obstore requests tifffile
    pip install --no-deps litdata
"""

import mmap
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from importlib.metadata import distributions
from itertools import chain, cycle, islice, repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.support.bucket import Bucket

from .corpus import made_once
from .harness import SLOW_BUCKET, alternate, isolated, options, peak_memory, report, reset_peak_memory

LENGTH, ROWS, SEPARATOR = 2048, 16, 0
FILES, TOKENS_IN_A_FILE, MEAN_DOCUMENT = 8, 25_000_000, 700
BATCHES_IN_A_WINDOW = 1838  # of the default buffer
RATE = "rows a CPU second"


def corpus(data: Path) -> Path:
    """400 MB of bare uint16, which is more than the default buffer holds."""

    def make(folder: Path) -> None:
        rng = np.random.default_rng(0)
        for number in range(FILES):
            tokens = rng.integers(1, 50_257, TOKENS_IN_A_FILE, dtype=np.uint16)
            tokens[rng.integers(0, len(tokens), len(tokens) // MEAN_DOCUMENT)] = SEPARATOR
            tokens.tofile(folder / f"{number}.bin")

    return made_once(data / "tokens", make)


def documents_in(path: Path | str) -> list[np.ndarray]:
    tokens = np.fromfile(path, np.uint16)
    return np.split(tokens, np.flatnonzero(tokens[:-1] == SEPARATOR) + 1)


def streammix(urls: object, weights: list[int] | None = None, rows: int = ROWS, **fields) -> Iterator:
    from streammix import Loader, Mix, Tokens

    source = Tokens(urls, LENGTH, dtype="uint16", **fields)
    if weights:
        parts = [source.split(0, 0.7), source.split(0.7, 1)]
        return iter(Loader(Mix(parts, weights=weights, batch_size=rows, steps_per_epoch=10**9)))
    return iter(Loader(Mix([source], [rows], steps_per_epoch=10**9)))


def nanogpt(data: Path) -> Iterator:
    """As nanoGPT's `get_batch` works: map the file anew, and slice inputs and targets at random places."""
    import torch

    while True:
        tokens = np.memmap(corpus(data) / "0.bin", np.uint16, "r")
        starts = torch.randint(len(tokens) - LENGTH, (ROWS,))
        yield [
            torch.stack([torch.from_numpy(tokens[at + shift : at + shift + LENGTH].astype(np.int64)) for at in starts])
            for shift in (0, 1)
        ]


def _in_pieces(path: str) -> Iterator[np.ndarray]:
    yield from np.array_split(np.fromfile(path, np.uint16), 25)


def litdata(data: Path) -> Iterator:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader, optimize

    def make(folder: Path) -> None:
        paths = sorted(map(str, corpus(data).iterdir()))
        settings = {"chunk_size": LENGTH * 8192, "item_loader": TokensLoader(), "num_workers": 1, "verbose": False}
        optimize(_in_pieces, paths, str(folder), **settings)

    folder = made_once(data / "tokens-litdata", make)
    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(LENGTH), shuffle=True, drop_last=True)
    return chain.from_iterable(repeat(StreamingDataLoader(dataset, batch_size=ROWS, drop_last=True)))


def megatron(data: Path) -> Iterator:
    """Tokens, labels and positions, with no attention mask."""
    import torch
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
    from megatron.core.datasets.utils import Split

    def make(folder: Path) -> None:
        builder = IndexedDatasetBuilder(str(folder / "0.bin"), np.uint16)
        for document in documents_in(corpus(data) / "0.bin"):
            builder.add_document(document, [len(document)])
        builder.finalize(str(folder / "0.idx"))

    prefix = str(made_once(data / "tokens-megatron", make) / "0")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([prefix], None),
        split="1,0,0",
        tokenizer=SimpleNamespace(eod=SEPARATOR, eos=SEPARATOR, vocab_size=50_257, unique_identifiers="made up"),
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=True,
        create_attention_mask=False,
    )
    stored = IndexedDataset(prefix)
    dataset = GPTDataset(stored, prefix, np.arange(len(stored), dtype=np.int32), None, Split.train, config)
    return chain.from_iterable(repeat(torch.utils.data.DataLoader(dataset, batch_size=ROWS, drop_last=True)))


def local(data: str, peers: list[str], repeats: int) -> list[dict]:
    folder = Path(data)
    ours = partial(streammix, corpus(folder))
    full = {"separator": SEPARATOR, "targets": "targets"}
    # Each of our turns covers whole windows, so that it pays for reading them.
    loaders = {
        ("plain", "streammix"): (ours(), 2 * BATCHES_IN_A_WINDOW),
        ("plain", "streammix, two sources"): (ours([7, 3]), 2 * BATCHES_IN_A_WINDOW),
        ("positions and targets", "streammix"): (ours(**full), 2 * BATCHES_IN_A_WINDOW),
        ("positions and targets", "streammix, two sources"): (ours([7, 3], **full), 2 * BATCHES_IN_A_WINDOW),
        ("positions and targets", "nanoGPT, without positions"): (nanogpt(folder), 600),
    }
    if "litdata" in peers:
        loaders["plain", "LitData"] = litdata(folder), 2000
    if "megatron-core" in peers:
        loaders["positions and targets", "megatron-core"] = megatron(folder), 200

    def turn(batches: Iterator, count: int) -> float:
        began = time.process_time()
        for _ in islice(batches, count):
            pass
        time.sleep(0.1)  # what it still reads ahead is its own cost
        return count * ROWS / (time.process_time() - began)

    for batches, count in loaders.values():
        turn(batches, count // 10)
    turns = [{key: turn(*loader) for key, loader in loaders.items()} for _ in range(repeats)]
    return [
        {
            "rows": rows,
            "loader": name,
            RATE: statistics.median(rates[rows, name] for rates in turns),
            "streammix / loader": statistics.median(rates[rows, "streammix"] / rates[rows, name] for rates in turns),
        }
        for rows, name in sorted(loaders, key=lambda key: key[0])
    ]


def from_bucket(base: str, rows: int) -> dict:
    batches = streammix([f"{base}/{number}.bin" for number in range(FILES)], rows=rows)
    window = BATCHES_IN_A_WINDOW * ROWS // rows
    for _ in islice(batches, window):
        pass
    count = 8 * window
    began = time.perf_counter()
    for _ in islice(batches, count):
        pass
    return {"MB/s": count * rows * LENGTH * 2 / 1e6 / (time.perf_counter() - began)}


def bare_reads(base: str, seconds: float = 2, threads: int = 32, size: int = 1 << 22) -> dict:
    """The limit: the files' bytes read in 4 MB pieces into reused memory, and never looked at."""
    pieces = [(number, start) for number in range(FILES) for start in range(0, 2 * TOKENS_IN_A_FILE, size)]

    def read(thread: int) -> int:
        total, piece = 0, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        connection = HTTPConnection(base.removeprefix("http://"))
        for number, start in cycle(pieces[thread::threads]):
            if time.perf_counter() - began > seconds:
                break
            connection.request("GET", f"/{number}.bin", headers={"Range": f"bytes={start}-{start + size - 1}"})
            total += connection.getresponse().readinto(piece)
        return total

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(read, range(threads)))
    return {"MB/s": total / 1e6 / (time.perf_counter() - began)}


def trillion(data: Path) -> Path:
    """10,000 links to one file of 100 million tokens."""

    def make(folder: Path) -> None:
        first = folder / "00000.bin"
        first.write_bytes(b"".join(path.read_bytes() for path in sorted(corpus(data).iterdir())[:4]))
        for number in range(1, 10_000):
            os.link(first, folder / f"{number:05}.bin")

    return made_once(data / "tokens-trillion", make)


def first_batch(folder: str, step: int) -> dict:
    from streammix import Loader, Mix, Tokens

    before = reset_peak_memory()
    began = time.perf_counter()
    source = Tokens(folder, LENGTH, dtype="uint16", separator=SEPARATOR, targets="targets")
    loader = Loader(Mix([source], [ROWS], rank=5000, world_size=8192, steps_per_epoch=10**9))
    loader.seek(step)
    batches = iter(loader)
    next(batches)
    seconds = time.perf_counter() - began
    for _ in islice(batches, 2 * BATCHES_IN_A_WINDOW):
        pass
    return {"first batch, s": seconds, "peak MB, of a buffer of 256": peak_memory() - before}


def main() -> None:
    args = options(__doc__, ["local", "bucket", "scale"]).parse_args()
    folder = corpus(args.data)
    tables = {}
    if "local" in args.cases:
        versions = {found.name.lower().replace("_", "-"): found.version for found in distributions()}
        peers = [peer for peer in ("litdata", "megatron-core") if peer in versions]
        tables["From a disk"] = isolated(local, warm=folder, data=args.data, peers=peers, repeats=args.repeats)
        tables["Peers"] = [{"peer": peer, "version": versions[peer]} for peer in peers]
    if "bucket" in args.cases:
        with Bucket(folder, **SLOW_BUCKET) as bucket:
            measure = partial(isolated, warm=folder, base=bucket.url)
            runs = {(f"streammix, batches of {rows}",): partial(measure, from_bucket, rows=rows) for rows in (ROWS, 64)}
            runs["bare reads",] = partial(measure, bare_reads)
            rows = alternate(["loader"], runs, args.repeats)
        tables["From the slow bucket"] = [row | {"of bare reads": row["MB/s"] / rows[-1]["MB/s"]} for row in rows]
    if "scale" in args.cases:
        linked = trillion(args.data)
        runs = {(step,): partial(isolated, first_batch, warm=linked, folder=linked, step=step) for step in (0, 100_000)}
        tables["A trillion tokens in 10,000 files"] = alternate(["step"], runs, 1)
    report(args, "tokens", tables)


if __name__ == "__main__":
    main()
