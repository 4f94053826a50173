"""Parquet and JSON Lines against Hugging Face's datasets, what a column and a row group cost, and a join.

text     Rows a second of a shuffled 84 + 42 mix of two sources, with no workers, from a disk and from the slow bucket.
         The peer is `interleave_datasets` over streaming datasets, with a shuffle buffer of 1,000.
parquet  The bytes fetched for a column that is a tenth of its files, the memory for a row group of 1 GB, and the
         requests before the first batch of 10,000 files.
join     Images from the slow bucket with and without captions from sidecar files, and the sidecars' bytes in a pass.

The bucket adds 40 ms to a request and caps a connection at 50 MB/s. It needs: pip install datasets
"""

import json
import os
import random
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from tests.support.bucket import Bucket

from .corpus import BATCH, COUNTS, SAMPLES_PER_SHARD, SHARDS, linked, made_once, texts
from .harness import SLOW_BUCKET, alternate, isolated, options, peak_memory, report, reset_peak_memory
from .loaders import SHUFFLE_BUFFER

RATE = "samples/s"
SUFFIXES = {"Parquet": ".parquet", "JSON Lines": ".jsonl", "JSON Lines, gzip": ".jsonl.gz"}
ROWS_PER_FILE, ROW_GROUP = 40_000, 1000  # about 50 MB; the row groups of FineWeb and of datasets' push_to_hub
JOINED_SHARDS = 200


def write(path: Path, rows: list[dict], row_group: int = ROW_GROUP) -> None:
    import pyarrow.parquet
    from xopen import xopen

    if path.suffix == ".parquet":
        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=row_group)
    with xopen(path, "wt", threads=0) as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def copies(folder: Path, count: int, suffix: str, rows: list[dict], row_group: int = ROW_GROUP) -> None:
    """Hard links make them free on disk and in the page cache."""
    folder.mkdir(exist_ok=True)
    write(first := folder / f"00000{suffix}", rows, row_group)
    for number in range(1, count):
        os.link(first, folder / f"{number:05}{suffix}")


def documents(count: int) -> list[dict]:
    rng = random.Random(0)
    return [
        {"id": f"doc-{number}", "text": rng.randbytes(8).hex() + text.decode(), "score": rng.random()}
        for number, text in enumerate(islice(texts(), count))
    ]


def text_corpus(data: Path, suffix: str) -> Path:
    def make(folder: Path) -> None:
        for name, count in SHARDS.items():
            copies(folder / name, 4 * count, suffix, documents(ROWS_PER_FILE))

    return made_once(data / f"rows{suffix}", make)


def files_in(folder: str | Path, source: str, base: str | None) -> list[str]:
    return [f"{base or folder}/{source}/{path.name}" for path in sorted(Path(folder, source).glob("[0-9]*"))]


def streammix(urls: dict[str, list[str]]) -> Iterable[list]:
    from streammix import Loader, Mix, Shards

    sources = {name: Shards(files) for name, files in urls.items()}
    return Loader(Mix(sources, COUNTS, steps_per_epoch=10**9, collate_fn=list))


def huggingface(urls: dict[str, list[str]]) -> Iterable[list]:
    from datasets import interleave_datasets, load_dataset

    kind = "parquet" if urls["a"][0].endswith(".parquet") else "json"
    sources = [load_dataset(kind, data_files=files, split="train", streaming=True) for files in urls.values()]
    mix = interleave_datasets(sources, [count / BATCH for count in COUNTS.values()], seed=0)
    # Batches of columns, which it gives faster than rows.
    return (batch["text"] for batch in mix.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER).iter(BATCH))


def steady_rate(batches: Iterator[list], warm_up: int, least: int, seconds: float) -> dict:
    """What is prefetched when the clock starts must be the steady amount, and small beside what is then timed."""
    for _ in range(warm_up):
        next(batches)
    taken, start, cpu = 0, time.perf_counter(), time.process_time()
    while taken < least or time.perf_counter() - start < seconds:
        taken += len(next(batches)) == BATCH
    return {
        RATE: taken * BATCH / (time.perf_counter() - start),
        "CPU µs/sample": 1e6 * (time.process_time() - cpu) / (taken * BATCH),
    }


def text_rate(loader: str, folder: str, base: str | None, seconds: float) -> dict:
    batches = iter(globals()[loader]({name: files_in(folder, name, base) for name in COUNTS}))
    per_buffer = 1100  # batches
    return steady_rate(batches, *((per_buffer, 4 * per_buffer) if loader == "streammix" else (10, 40)), seconds)


def text(args) -> dict:
    table = []
    for label, suffix in SUFFIXES.items():
        with Bucket(folder := text_corpus(args.data, suffix), **SLOW_BUCKET) as bucket:
            for place, base in ("local", None), ("bucket", bucket.url):
                job = partial(isolated, text_rate, warm=folder, folder=folder, base=base, seconds=args.seconds)
                runs = {(label, place, loader): partial(job, loader=loader) for loader in ("streammix", "huggingface")}
                ours, theirs = alternate(["format", "place", "loader"], runs, args.repeats)
                table += [ours | {"ratio": ours[RATE] / theirs[RATE]}, theirs]
    return {"A shuffled mix of two text sources": table}


def one_pass(source, **mix_options) -> int:
    from streammix import Mix

    return sum(map(len, Mix([source], [BATCH], until="once", pad=False, collate_fn=list, **mix_options)))


def column_bytes(folder: str, index: bool) -> dict:
    import pyarrow.parquet

    from streammix import Shards

    footers = [pyarrow.parquet.read_metadata(path) for path in files_in(folder, "a", None)]
    own = sum(one.row_group(at).column(1).total_compressed_size for one in footers for at in range(one.num_row_groups))
    with Bucket(folder) as bucket:
        rows = one_pass(Shards(files_in(folder, "a", bucket.url), columns=["text"], index=index))
        assert rows == sum(one.num_rows for one in footers)
        share = own / sum(map(os.path.getsize, files_in(folder, "a", None)))
        return {"the column's share": share, "fetched / its bytes": bucket.bytes_sent / own}


def group_memory(folder: str, index: bool, buffer: int) -> dict:
    import pyarrow.parquet

    from streammix import Shards

    source = Shards(folder, index=index)
    next(iter(Shards(Path(folder, "small"))))  # so that the libraries are loaded
    before = reset_peak_memory()
    assert one_pass(source, buffer=f"{buffer}MB") == pyarrow.parquet.read_metadata(f"{folder}/00000.parquet").num_rows
    return {"peak MB": peak_memory() - before}


def start(folder: str) -> dict:
    from streammix import Loader, Mix, Shards

    with Bucket(folder) as bucket:
        source = Shards(files_in(folder, "a", bucket.url))
        with Loader(Mix([source], [BATCH], steps_per_epoch=10**9, collate_fn=list)) as loader:
            next(iter(loader))
            return {"files read from": len({request.path for request in bucket.log if request.bytes_sent > 1})}


def parquet(args) -> dict:
    def wide(folder: Path) -> None:
        rng = random.Random(0)
        copies(folder / "a", 8, ".parquet", [row | {"blob": rng.randbytes(9000)} for row in documents(8000)])

    def tall(folder: Path) -> None:
        copies(folder / "small", 1, ".parquet", documents(10))
        copies(folder, 1, ".parquet", documents(100_000) * 10, 10**6)

    def many(folder: Path) -> None:
        copies(folder / "a", 10_000, ".parquet", documents(5000))

    wide, tall, many = (made_once(args.data / f"rows-{make.__name__}", make) for make in (wide, tall, many))
    columns = {(index,): partial(isolated, column_bytes, folder=wide, index=index) for index in (True, False)}
    memory = {
        (index, buffer): partial(isolated, group_memory, folder=tall, index=index, buffer=buffer)
        for index, buffer in ((True, 256), (False, 256), (False, 64))
    }
    return {
        "A pass over one column": alternate(["counted"], columns, 1),
        "A pass over one row group of 1 GB": alternate(["counted", "buffer, MB"], memory, 1),
        "The first batch": alternate(["files"], {(10_000,): partial(isolated, start, folder=many)}, 1),
    }


def joined_corpus(data: Path) -> Path:
    """Each image has a caption in Parquet, in another order."""
    folder = linked(data, "images", "joined", {"a": JOINED_SHARDS})

    def make(sidecars: Path) -> None:
        import tarfile

        rng, captions = random.Random(0), texts()
        for shard in sorted(folder.glob("a/*.tar")):
            with tarfile.open(shard) as tar:
                keys = sorted({name.partition(".")[0] for name in tar.getnames()}, key=lambda _: rng.random())
            write(
                sidecars / f"{shard.stem}.parquet", [{"key": key, "caption": next(captions).decode()} for key in keys]
            )

    made_once(folder / "sidecars", make)
    return folder


def joined_source(folder: str, base: str | None, sidecars_base: str | None):
    from streammix import Shards

    source = Shards(files_in(folder, "a", base))
    return source.join(Shards(files_in(folder, "sidecars", sidecars_base)), on="key") if sidecars_base else source


def join_rate(folder: str, joined: bool, seconds: float) -> dict:
    from streammix import Loader, Mix

    with Bucket(folder, **SLOW_BUCKET) as bucket:
        source = joined_source(folder, bucket.url, bucket.url if joined else None)
        with Loader(Mix([source], [BATCH], steps_per_epoch=10**9, collate_fn=list)) as loader:
            bucket.reset()
            result = steady_rate(iter(loader), 22, 200, seconds)
            return result | {"samples/request": loader.stats()["0/samples"] / bucket.requests}


def sidecar_bytes(folder: str, buffer: int) -> dict:
    size = sum(map(os.path.getsize, files_in(folder, "sidecars", None)))
    with Bucket(folder) as bucket:
        served = one_pass(joined_source(folder, None, bucket.url), buffer=f"{buffer}MB")
        assert served == JOINED_SHARDS * SAMPLES_PER_SHARD["images"]
        return {"the sidecars' MB": size / 1e6, "fetched / their bytes": bucket.bytes_sent / size}


def join(args) -> dict:
    job = partial(isolated, warm=(folder := joined_corpus(args.data)), folder=folder)
    runs = {(joined,): partial(job, join_rate, joined=joined, seconds=args.seconds) for joined in (False, True)}
    plain, joined = alternate(["joined"], runs, args.repeats)
    return {
        "Images from the slow bucket": [plain, joined | {"ratio": joined[RATE] / plain[RATE]}],
        "A pass over 200 joined shards": alternate(["buffer, MB"], {(32,): partial(job, sidecar_bytes, buffer=32)}, 1),
    }


def main() -> None:
    cases = {"text": text, "parquet": parquet, "join": join}
    parser = options(__doc__, list(cases))
    parser.add_argument("--seconds", type=float, default=2, help="the least time for which a rate is measured")
    args = parser.parse_args()
    report(args, "rows", {title: rows for case in args.cases for title, rows in cases[case](args).items()})


if __name__ == "__main__":
    main()
