"""How fast `pack_tokens` makes batches of 16 x 2,048 from stored tokens, by CPU time in one process.

    python -m examples.benchmarks.packing
    python -m examples.benchmarks.packing --against ../earlier-checkout

With --against, that checkout's streammix runs in turn with this one, and must give the same rows. Both go on from
a state that it saved, since a new run's order may differ between releases.
"""

import io
import json
import sys
import tarfile
import time
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from examples.benchmarks.harness import alternate, isolated, options, report

ROWS, LENGTH, SEPARATOR = 16, 2048, 0
SHARDS, DOCUMENTS = 4, 4000  # in each shard
WARM_UP, BATCHES = 5, 200
CASES = {
    "npy": ("tar", False),
    "npy-whole": ("tar", True),
    "parquet": ("parquet", False),
    "jsonl": ("jsonl", False),
}


def documents(shard: int) -> list[np.ndarray]:
    """Their lengths are like those of web pages: a median of 330 tokens, and a mean of 540."""
    rng = np.random.default_rng(shard)
    sizes = rng.lognormal(5.8, 1, DOCUMENTS).astype(int) + 1
    return [rng.integers(1, 50_000, size, np.uint16) for size in sizes]


def write_tar(path: Path, tokens: list[np.ndarray]) -> None:
    with tarfile.open(path, "w") as tar:
        for number, ids in enumerate(tokens):
            np.save(file := io.BytesIO(), ids)
            member = tarfile.TarInfo(f"{path.stem}-{number:05}.npy")
            member.size = file.tell()
            file.seek(0)
            tar.addfile(member, file)


def write_parquet(path: Path, tokens: list[np.ndarray]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table({"npy": pa.array(tokens, pa.list_(pa.int32()))}), path, row_group_size=1000)


def write_jsonl(path: Path, tokens: list[np.ndarray]) -> None:
    path.write_text("".join(json.dumps({"npy": ids.tolist()}) + "\n" for ids in tokens))


def corpus(data: Path, format: str) -> Path:
    folder = data / f"documents-{format}"
    folder.mkdir(parents=True, exist_ok=True)
    write = {"tar": write_tar, "parquet": write_parquet, "jsonl": write_jsonl}[format]
    for shard in range(SHARDS):
        path = folder / f"{shard}.{format}"
        if not path.exists():
            partial_file = path.with_suffix(".partial")
            write(partial_file, documents(shard))
            partial_file.rename(path)
    return folder


def measure(checkout: str, folder: str, format: str, whole: bool, state: str) -> dict:
    sys.path.insert(0, checkout)
    from streammix import Loader, Mix, Shards

    source = Shards(folder, index=True)
    if format == "tar":
        source = source.decode()
    rows = source.pack_tokens(LENGTH, field="npy", separator=SEPARATOR, whole=whole)
    checksum = 0
    with Loader(Mix([rows], [ROWS], steps_per_epoch=10**6, buffer="32MB")) as loader:
        if not Path(state).exists():
            Path(state).write_text(json.dumps(loader.state_dict()))
        loader.load_state_dict(json.loads(Path(state).read_text()))
        batches = iter(loader)
        for batch in islice(batches, WARM_UP):
            checksum = zlib.crc32(batch["npy"].numpy(), checksum)
        began = time.process_time()
        for batch in islice(batches, BATCHES):  # noqa: B007 (the last one is checked)
            pass
        seconds = time.process_time() - began
    for field in ("npy", "document_ids", "position_ids"):
        checksum = zlib.crc32(batch[field].numpy(), checksum)
    return {"rows/s": ROWS * BATCHES / seconds, "checksum": checksum}


if __name__ == "__main__":
    parser = options(__doc__, list(CASES), repeats=2)
    parser.add_argument("--against", type=Path, help="another checkout of streammix")
    args = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[2]}
    if args.against:
        checkouts = {"other": args.against.resolve()} | checkouts

    runs = {}
    for case in args.cases:
        format, whole = CASES[case]
        folder = corpus(args.data, format)
        state = args.data / f"packing-{case}-state.json"
        state.unlink(missing_ok=True)
        for name, checkout in checkouts.items():
            settings = {"checkout": checkout, "folder": folder, "format": format, "whole": whole, "state": state}
            runs[case, name] = partial(isolated, measure, warm=folder, **settings)
    rows = alternate(["case", "checkout"], runs, args.repeats)

    if args.against:
        for other, this in zip(rows[::2], rows[1::2], strict=True):
            if this.pop("checksum") != other.pop("checksum"):
                raise SystemExit(f"The two checkouts gave different rows for {this['case']}.")
            this["times as fast"] = this["rows/s"] / other["rows/s"]
    report(args, "packing", {"pack_tokens on stored tokens": rows})
