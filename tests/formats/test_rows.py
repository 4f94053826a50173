"""What holds for Parquet and JSON Lines alike."""

import io
import json
import random
from collections import Counter
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streammix import IndexedShards, Limits, Loader, Mix, Shards
from streammix.catalog.shardset import ShardSet
from streammix.errors import ConfigError, SampleError, ShardError, StateError
from streammix.formats.protocol import Block, Parsed, ReadContext
from streammix.storage.store import Access, Store
from tests.support.bucket import Bucket
from tests.support.runs import assert_fair_at_every_step, assert_resumes_at_every_step, keys_of, run_ranks, take
from tests.support.shards import write_rows, write_source

each_suffix = pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".json.gz"])
both_formats = pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
counted_or_not = pytest.mark.parametrize("index", [True, False])


def files_of(sizes, longest=300):
    rng, numbers = random.Random(0), iter(range(sum(sizes)))

    def row(n):
        return {"n": n, "text": rng.randbytes(rng.randint(0, longest)).hex() + "é\n\u2028", "meta": {"a": [str(n)]}}

    return [[row(next(numbers)) for _ in range(size)] for size in sizes]


def write(folder, files, suffix, group=16):
    return write_rows(folder, files, suffix, **{"row_group_size": group} if suffix == ".parquet" else {})


def bare(rows):
    return [{name: value for name, value in row.items() if not name.startswith("__")} for row in rows]


def mix(source, count=8, **options):
    return Mix([source], [count], **{"steps_per_epoch": 1000, "collate_fn": list, "buffer": "200kB"} | options)


@each_suffix
@counted_or_not
def test_a_pass_gives_every_row_once_in_stored_order_or_shuffled(tmp_path, suffix, index):
    write(tmp_path, files := files_of([150, 0, 1, 60]), suffix)
    rows = [row for file in files for row in file]
    source = partial(Shards, tmp_path, index=index, on_error="raise" if suffix == ".parquet" else "skip")
    stored = list(source(shuffle=False))
    assert bare(stored) == rows
    second = 1 if suffix == ".parquet" else len(json.dumps(rows[0], ensure_ascii=False).encode()) + 1
    assert (stored[1]["__key__"], stored[1]["__url__"]) == (f"000{suffix}:{second}", f"{tmp_path}/000{suffix}")
    shuffled = [row for rank in range(3) for row in source(rank=rank, world_size=3)]
    assert shuffled != stored == sorted(shuffled, key=lambda row: row["n"])


@both_formats
@settings(max_examples=30)
@given(st.integers(1, 40), st.lists(st.floats(0, 1), max_size=8), st.sampled_from([0, 300, 5000]), st.booleans())
def test_rows_equal_the_libraries_own_wherever_the_borders_fall(tmp_path_factory, suffix, group, cuts, slack, at_lines):
    [path] = write(tmp_path_factory.mktemp("borders"), files_of([40]), suffix, group)
    data = path.read_bytes()
    wanted = (
        pyarrow.parquet.read_table(path).to_pylist() if suffix == ".parquet" else [*map(json.loads, io.BytesIO(data))]
    )
    borders = [int(cut * len(data)) for cut in cuts]
    if at_lines:
        borders = [min(len(data), max(0, data.find(b"\n", at) + at % 3)) for at in borders]
    shards = ShardSet(path, Access())
    blocks = [Block(shards.files[0], *edges) for edges in pairwise(sorted({0, *borders, len(data)}))]
    with Store(shards.access) as store:
        parts = [
            part for block in shards.format.read_blocks(ReadContext(store, 100, slack=slack), blocks) for part in block
        ]
        founds = [found for part in parts for found in ([part] if isinstance(part, Parsed) else part)]
    assert bare(row for found in founds for row in found.samples()) == wanted


@each_suffix
@counted_or_not
def test_one_file_with_one_row_group_feeds_many_lanes(tmp_path, suffix, index):
    write(tmp_path, files_of([192]), suffix, group=1000)
    keys = [row["__key__"] for row in Shards(tmp_path)]
    batches, _ = run_ranks(partial(mix, Shards(tmp_path, index=index), 4), 8, 6)
    if index:
        assert_fair_at_every_step(batches, "0", keys, 8)
    assert len(set(keys_of(batches[:24]))) == 96
    assert len(set(keys_of(batches))) > 160


@each_suffix
@counted_or_not
def test_a_resume_at_any_step_gives_the_same_batches(tmp_path, suffix, index):
    write(tmp_path, files_of([40, 25]), suffix)
    source = Shards(tmp_path, index=index)
    assert_resumes_at_every_step(lambda: Loader(mix(source, 19, buffer="40kB")), 4)


@both_formats
@counted_or_not
def test_a_faulty_bucket_and_workers_give_the_batches_of_a_disk(tmp_path, suffix, index):
    write(tmp_path, files_of([90, 60]), suffix)
    with Loader(mix(Shards(tmp_path, index=index), lanes=2)) as loader:
        wanted = keys_of(take(loader, 20))
    with Bucket(tmp_path, fail_share=0.05, faults=[503, "cut"]) as bucket:
        source = Shards(f"{bucket.url}/00{{0,1}}{suffix}", index=index)
        with Loader(mix(source, lanes=2), num_workers=2) as loader:
            assert keys_of(take(loader, 20)) == wanted


@both_formats
def test_only_the_asked_columns_arrive_and_lists_of_numbers_as_arrays(tmp_path, suffix):
    rows = [{"ids": [1, 2, 2**40], "scores": [0.5, 1.25], "holes": [1, None], "words": ["a"], "other": 0}]
    write(tmp_path, [rows], suffix)
    [row] = bare(Shards(tmp_path, columns=["scores", "ids", "holes", "words"]))
    assert list(row) == ["scores", "ids", "holes", "words"]
    assert (row["ids"].dtype, row["ids"].tolist()) == (np.int64, rows[0]["ids"])
    assert (row["scores"].dtype, row["scores"].tolist()) == (np.float64, rows[0]["scores"])
    assert (row["holes"], row["words"]) == ([1, None], ["a"])


@both_formats
@counted_or_not
def test_a_stage_that_changes_a_row_in_place_does_not_reach_the_next_pass(tmp_path, suffix, index):
    write(tmp_path, [[{"ids": [1], "words": ["a"]}] * 4], suffix)

    def change(row):
        row["ids"] += 1
        row["words"].append("b")
        return row

    rows = [row for batch in take(mix(Shards(tmp_path, index=index).map(change)), 3) for row in batch]
    assert {(*row["ids"], *row["words"]) for row in rows} == {(2, "a", "b")}


@both_formats
@counted_or_not
def test_a_missing_column_is_named_with_its_file_or_its_rows_are_skipped(tmp_path, suffix, index):
    files = files_of([5] * 5)
    files[1] = [{"n": row["n"], "body": row["text"]} for row in files[1]]
    write(tmp_path, files, suffix)
    with pytest.raises(ShardError, match=rf"000\{suffix}.* no column 'txt', only \['n', 'text', 'meta'\]"):
        list(Shards(tmp_path, columns=["txt"], index=index))
    with pytest.raises((ShardError, SampleError), match=rf"001\{suffix}.* no column 'text', only \['n', 'body'\]"):
        list(Shards(tmp_path, columns=["n", "text"], index=index))
    rows = Shards(tmp_path, columns=["n", "text"], index=index, on_error="skip")
    assert sorted(row["n"] for row in rows) == [*range(5), *range(10, 25)]
    assert len(list(Shards(tmp_path, columns="n", index=index))) == 25


@both_formats
@counted_or_not
@pytest.mark.parametrize("odd", [1, 4])
def test_files_whose_columns_differ_are_named(tmp_path, suffix, index, odd):
    files = files_of([5] * 5)
    files[odd] = [{"n": row["n"], "body": row["text"]} for row in files[odd]]
    write(tmp_path, files, suffix)
    with pytest.raises((ShardError, SampleError), match=rf"00{odd}\{suffix}.*'body'.*000\{suffix}.*columns="):
        list(Shards(tmp_path, index=index))


@both_formats
@counted_or_not
def test_a_row_far_larger_than_the_buffer_comes_once_unless_it_is_over_the_limit(tmp_path, suffix, index):
    [rows] = files_of([60])
    rows[30]["text"] = random.Random(0).randbytes(300_000).hex()
    write(tmp_path, [rows], suffix)
    served = take(mix(Shards(tmp_path, index=index), 20, buffer="50kB"), 3)
    assert Counter(row["n"] for batch in served for row in batch) == Counter(range(60))
    with pytest.raises(ShardError, match=rf"000\{suffix} has a .* over the limit of 200,000.*member_bytes"):
        list(Shards(tmp_path, index=index, limits=Limits(member_bytes=200_000)))


@both_formats
@counted_or_not
@pytest.mark.parametrize(
    ("data", "words"),
    [(b"<!DOCTYPE html>\n<html>", "an HTML page"), (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS")],
)
def test_a_file_of_another_kind_is_told_apart(tmp_path, suffix, index, data, words):
    write(tmp_path, files_of([3] * 4), suffix)[1].write_bytes(data)
    with pytest.raises(ShardError, match=rf"001\{suffix} looks like {words}"):
        list(Shards(tmp_path, index=index))
    assert len(list(Shards(tmp_path, index=index, on_error="skip"))) == 9


@both_formats
def test_a_state_survives_a_move_but_not_other_columns_or_contents(tmp_path, suffix):
    write(tmp_path / "a", files_of([30, 30]), suffix)
    with Loader(mix(Shards(tmp_path / "a", index=False))) as loader:
        take(loader, 2)
        state, wanted = loader.state_dict(), keys_of(take(loader, 3))
    (tmp_path / "a").rename(tmp_path / "b")
    write(tmp_path / "c", files_of([30, 31]), suffix)
    with Loader(mix(Shards(tmp_path / "b", index=False))) as loader:
        loader.load_state_dict(state)
        assert keys_of(take(loader, 3)) == wanted
    for other in Shards(tmp_path / "b", index=False, columns="n"), Shards(tmp_path / "c", index=False):
        with pytest.raises(StateError, match="'0'"), Loader(mix(other)) as loader:
            loader.load_state_dict(state)


def test_the_format_is_told_by_the_names_and_a_folder_with_tars_means_its_tars(tmp_path):
    write(tmp_path, files_of([3]), ".parquet")
    [lines] = write(tmp_path, files_of([4]), ".jsonl")
    with pytest.raises(ConfigError, match=r"parquet and jsonl files\. Pass format="):
        Shards(tmp_path)
    write_source(tmp_path, [5])
    assert [len(list(Shards(tmp_path, format=name))) for name in (None, "parquet", "jsonl")] == [5, 3, 4]
    assert len(list(Shards(lines.rename(tmp_path / "rows.txt"), format="jsonl"))) == 4
    with pytest.raises(ConfigError, match="columns= is for rows"):
        Shards(tmp_path, columns=["text"])
    with pytest.raises(ConfigError, match="format must be one of"):
        Shards(tmp_path, format="csv")


@each_suffix
def test_random_access_by_position_and_key(tmp_path, suffix):
    write(tmp_path / "rows", files := files_of([50, 20]), suffix)
    if suffix == ".json.gz":
        with pytest.raises(ConfigError, match=r"is compressed.*cache="):
            IndexedShards(tmp_path / "rows")
    rows = IndexedShards(tmp_path / "rows", cache=tmp_path / "cache" if suffix == ".json.gz" else None)
    assert bare(rows.__getitems__([69, 3, 17, 3])) == [files[1][19], files[0][3], files[0][17], files[0][3]]
    assert rows[rows[55]["__key__"]] == rows[55]
    with pytest.raises(KeyError, match="A key is FILE:"):
        rows["nothing"]
