"""Parquet's types, its damage, and what reading it costs."""

import datetime
import decimal
import io
import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

from streammix import IndexedShards, Loader, Mix, Shards
from streammix.errors import ConfigError, SampleError, ShardError
from tests.support.bucket import Bucket
from tests.support.shards import write_rows

counted_or_not = pytest.mark.parametrize("index", [True, False])


def texts(count, size=100):
    rng = random.Random(0)
    return [{"n": n, "text": rng.randbytes(size).hex(), "blob": rng.randbytes(18 * size)} for n in range(count)]


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zstd", "data_page_version": "2.0"}, {"use_dictionary": False, "data_page_size": 1}]
)
def test_every_type_arrives_as_pyarrow_reads_it(tmp_path, options):
    columns = {
        "a.b": pa.array([1, None, 3], pa.uint8()),
        "a": pa.array([{"b": 1, "c": ["x"]}, None, {"b": None, "c": []}]),
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "when": pa.array([datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)] * 3),
        "price": pa.array([decimal.Decimal("1.50")] * 3),
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int32())),
        "nothing": pa.nulls(3),
        "grid": pa.array([[[1, 2]], [], None]),
        "ids": pa.array([[1, 2], [], None], pa.large_list(pa.int32())),
        "vector": pa.array([[0.5, 1]] * 3, pa.list_(pa.float32(), 2)),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", row_group_size=2, **options)
    rows = list(Shards(path, shuffle=False))
    plain = [
        {name: row[name].tolist() if isinstance(row[name], np.ndarray) else row[name] for name in columns}
        for row in rows
    ]
    assert plain == pq.read_table(path).to_pylist()
    assert (rows[1]["ids"].dtype, rows[2]["vector"].dtype) == (np.int32, np.float32)
    assert [row["a.b"] for row in Shards(path, shuffle=False, columns="a.b")] == [1, None, 3]


@counted_or_not
def test_a_cut_file_is_named_or_left_out(tmp_path, index):
    path = write_rows(tmp_path, [texts(4)] * 4, ".parquet")[1]
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ShardError, match=r"001\.parquet ends at byte 5,000 without Parquet's footer"):
        list(Shards(tmp_path, index=index))
    assert len(list(Shards(tmp_path, index=index, on_error="skip"))) == 12


@counted_or_not
def test_a_damaged_page_costs_its_row_group_and_a_bad_value_its_row(tmp_path, index):
    rows = [row | {"text": "spoilt" if row["n"] == 25 else "é"} for row in texts(30)]
    [path] = write_rows(tmp_path, [rows], ".parquet", row_group_size=10, compression="none", write_statistics=False)
    data, page = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(1).column(2).data_page_offset
    data[page : page + 20] = b"\xff" * 20
    path.write_bytes(data.replace(b"spoilt", b"sp\xffilt"))
    with pytest.raises((ShardError, SampleError), match=r"000\.parquet(:|, at row )10.* row group, number 1.*on_error"):
        list(Shards(path, index=index, shuffle=False))
    with pytest.raises((ShardError, SampleError), match=r"000\.parquet(:|, at row )25.* bad value in column 'text'"):
        list(Shards(path, index=index, columns="text"))
    served = sorted(row["n"] for row in Shards(path, index=index, on_error="skip"))
    assert served == [*range(10), *range(20, 25), *range(26, 30)]


@counted_or_not
@pytest.mark.parametrize("row_group", [200, 2000])
def test_a_pass_fetches_little_more_than_the_asked_column(tmp_path, index, row_group):
    paths = write_rows(tmp_path, [texts(2000)] * 2, ".parquet", row_group_size=row_group)
    groups = [footer.row_group(at) for footer in map(pq.read_metadata, paths) for at in range(footer.num_row_groups)]
    own = sum(group.column(1).total_compressed_size for group in groups)
    with Bucket(tmp_path) as bucket:
        source = Shards(f"{bucket.url}/00{{0,1}}.parquet", columns="text", index=index)
        assert sum(map(len, Mix([source], [100], until="once", pad=False, buffer="1MB", collate_fn=list))) == 4000
        assert own <= bucket.bytes_sent <= 1.3 * own


@pytest.mark.slow
def test_counting_reads_only_footers_and_many_files_start_without_it(tmp_path):
    [path] = write_rows(tmp_path, [texts(60)], ".parquet")
    for number in range(1, 1100):
        os.link(path, tmp_path / f"{number:03}.parquet")
    with Bucket(tmp_path) as bucket:
        assert Shards(f"{bucket.url}/{{000..009}}.parquet").count() == 600
        assert bucket.bytes_sent < 10 * 5000
        source = Shards([f"{bucket.url}/{number:03}.parquet" for number in range(1100)])
        bucket.reset()
        with Loader(Mix([source], [8], steps_per_epoch=9, buffer="2MB", lanes=1)) as loader:
            next(iter(loader))
        assert len({request.path for request in bucket.log}) < 60


def test_random_access_is_refused_where_a_row_lies_deep_in_its_group(tmp_path, monkeypatch):
    write_rows(tmp_path, [texts(100)], ".parquet")
    monkeypatch.setattr("streammix.catalog.lookup._LARGEST_SECTION", 100_000)
    with pytest.raises(ConfigError, match=r"000\.parquet has a row group of about .*fewer columns"):
        IndexedShards(tmp_path)
    assert IndexedShards(tmp_path, columns="n")[77]["n"] == 77


def test_the_hubs_image_and_audio_columns_are_decoded(tmp_path):
    Image.new("RGB", (6, 4), "red").save(image := io.BytesIO(), "png")
    soundfile.write(audio := io.BytesIO(), np.zeros(80), 8000, format="flac")
    row = {
        "image": {"bytes": image.getvalue(), "path": "wrong.jpg"},
        "audio": {"bytes": audio.getvalue(), "path": None},
    }
    write_rows(tmp_path, [[row]], ".parquet")
    [row] = Shards(tmp_path).decode("pil", "audio")
    assert (row["image"].size, row["audio"][0].shape, row["audio"][1]) == ((6, 4), (1, 80), 8000)
    [row] = Shards(tmp_path).decode_image("image", 2).decode()
    assert (row["image"].shape, row["audio"]) == ((3, 2, 2), audio.getvalue())
