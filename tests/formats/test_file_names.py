"""Every ending that the docs list is found in a folder, and read."""

import pytest
from xopen import xopen

from streammix import Shards
from tests.support.shards import tar_bytes, write_rows

COMPRESSIONS = [".gz", ".zst", ".bz2", ".xz"]
LINES = [".jsonl", ".ndjson", *(stem + ending for stem in (".jsonl", ".ndjson", ".json") for ending in COMPRESSIONS)]
TARS = {".tar": None, ".tgz": "gz", **{".tar" + ending: ending[1:] for ending in COMPRESSIONS}}


@pytest.mark.parametrize("suffix", [".parquet", ".parq", ".pq", *LINES])
def test_rows(tmp_path, suffix):
    [path] = write_rows(tmp_path, [[{"n": 1}, {"n": 2}]], suffix if suffix in LINES else ".parquet")
    path.rename(tmp_path / f"rows{suffix}")
    assert sorted(row["n"] for row in Shards(tmp_path)) == [1, 2]


@pytest.mark.parametrize("suffix", TARS)
def test_tars(tmp_path, suffix):
    with xopen(tmp_path / f"shard{suffix}", "wb", format=TARS[suffix], threads=0) as file:
        file.write(tar_bytes([("a.txt", b"1"), ("b.txt", b"2")]))
    assert sorted(sample["txt"] for sample in Shards(tmp_path)) == [b"1", b"2"]
