"""Parquet as other writers leave it, and small files that expand."""

import base64

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streammix import IndexedShards, Limits, Shards
from streammix.errors import ShardError, StreamMixError

counted_or_not = pytest.mark.parametrize("index", [True, False])


def write(folder, *tables, **options):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number}.parquet", **options)
    return folder / "0.parquet"


@counted_or_not
@pytest.mark.skipif(int(pa.__version__.partition(".")[0]) < 25, reason="an older pyarrow cannot write all view types")
def test_view_types_are_read_by_ranks_that_share_a_row_group(tmp_path, index):
    texts = [f"a text of some length, {n:03}" for n in range(200)]
    columns = {
        "text": pa.array(texts, pa.string_view()),
        "blobs": pa.array([[text.encode()] for text in texts], pa.list_(pa.binary_view())),
        "ids": pa.array([[n] * (n % 3) for n in range(200)], pa.list_view(pa.int32())),
    }
    path = write(tmp_path, columns)
    rows = [row for rank in range(4) for row in Shards(path, index=index, rank=rank, world_size=4)]
    served = [{"text": row["text"], "blobs": row["blobs"], "ids": row["ids"].tolist()} for row in rows]
    assert sorted(served, key=lambda row: row["text"]) == pq.read_table(path).to_pylist()
    assert [row["text"] for row in IndexedShards(path).__getitems__([3, 9])] == [texts[3], texts[9]]


@counted_or_not
@pytest.mark.parametrize("columns", [None, ["text"]])
@pytest.mark.parametrize("layout", ["-+", "+-+-", "?+-+?", "-+-+-"])
def test_a_file_without_rows_may_have_any_columns(tmp_path, index, columns, layout):
    tables = {"+": {"text": ["a", "b"]}, "-": {}, "?": {"text": pa.array([], pa.float64())}}
    write(tmp_path, *(tables[sign] for sign in layout))
    assert len(list(Shards(tmp_path, index=index, columns=columns))) == 2 * layout.count("+")


@counted_or_not
def test_a_footer_may_give_0_as_its_total_of_rows_but_no_other_wrong_one(tmp_path, index):
    data = write(tmp_path, {"n": range(9)}, row_group_size=5).read_bytes()
    total = b"\x16\x12\x19\x2c"  # in Thrift: 9 rows, and then a list of two row groups
    assert data.count(total) == 1
    (tmp_path / "zero.parquet").write_bytes(data.replace(total, b"\x16\x00\x19\x2c"))
    (tmp_path / "ten.parquet").write_bytes(data.replace(total, b"\x16\x14\x19\x2c"))
    assert sorted(row["n"] for row in Shards(tmp_path / "zero.parquet", index=index)) == list(range(9))
    with pytest.raises(ShardError, match="do not add up"):
        list(Shards(tmp_path / "ten.parquet", index=index))


@counted_or_not
@pytest.mark.parametrize("plaintext_footer", [True, False])
def test_encrypted_columns_are_refused(tmp_path, index, plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class PlainKeys(encryption.KmsClient):
        def wrap_key(self, key, master_key):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration("f", column_keys={"c": ["pin"]}, plaintext_footer=plaintext_footer)
    factory = encryption.CryptoFactory(lambda _: PlainKeys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    path = write(tmp_path, {"pin": [1], "name": ["a"]}, encryption_properties=properties)
    with pytest.raises(ShardError, match=r"0\.parquet is encrypted Parquet"):
        list(Shards(path, index=index, columns="name"))


@counted_or_not
@pytest.mark.parametrize(
    "values",
    [
        (b"a", [b"a"]),
        (b"a", {"bytes": b"a", "path": "a"}),
        ([1], ["1"]),
        ([1], [[1]]),
        ([{"role": "user"}], [{"from": "human"}]),
        ({"a": {"b": 1}}, {"a": {"b": "1"}}),
    ],
    ids=str,
)
def test_files_that_differ_within_a_column_are_named(tmp_path, index, values):
    write(tmp_path, *({"n": [0], "x": [value]} for value in values))
    with pytest.raises(StreamMixError, match=r"1\.parquet.* has the columns .*0\.parquet has .*columns="):
        list(Shards(tmp_path, index=index))
    assert len(list(Shards(tmp_path, index=index, columns="n"))) == 2


@counted_or_not
def test_widths_the_order_of_fields_and_unknown_types_are_no_difference(tmp_path, index):
    narrow = pa.list_(pa.struct({"a": pa.int8(), "b": pa.string()}))
    wide = pa.large_list(pa.struct({"b": pa.large_string(), "a": pa.int64()}))
    value = [{"a": 1, "b": "x"}]
    columns = pa.array([value], narrow), pa.array([value], wide), [[]], [[{"a": None, "b": "x"}]]
    write(tmp_path, *({"x": column} for column in columns))
    assert len(list(Shards(tmp_path, index=index))) == 4


@counted_or_not
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("length", [5_000, 100_000])
@pytest.mark.parametrize("stored_as", [{"store_schema": False}, {"store_schema": True}], ids=["text", "dictionary"])
def test_rows_share_a_long_text_that_repeats(tmp_path, index, nested, length, stored_as):
    texts = ["a", "m" * length, "z"]
    places = [0, *[1] * 500, 2]
    column = pa.DictionaryArray.from_arrays(pa.array(places), texts)
    if nested:
        column = pa.ListArray.from_arrays(range(503), pa.StructArray.from_arrays([column], ["content"]))
    rows = Shards(write(tmp_path, {"x": column}, **stored_as), index=index, shuffle=False)
    served = [row["x"][0]["content"] if nested else row["x"] for row in rows]
    assert served == [texts[place] for place in places]
    assert len(set(map(id, served))) == 3


def one_long_row(items, short_rows=0):
    return {"x": pa.ListArray.from_arrays([0] * (short_rows + 1) + [len(items)], items)}


@counted_or_not
@pytest.mark.parametrize(
    "table",
    [
        one_long_row(pa.array(np.zeros(300_000, np.int64))),
        one_long_row(pa.array(np.zeros(300_000, np.int64)), short_rows=100),
        one_long_row(pa.StructArray.from_arrays([pa.array(np.zeros(30_000, np.int8))], ["a"])),
        one_long_row(pa.DictionaryArray.from_arrays(pa.array([0] * 500), ["m" * 100_000]), short_rows=100),
    ],
    ids=["zeros", "among short rows", "structs", "references"],
)
def test_the_limit_on_a_row_goes_by_its_decoded_size(tmp_path, index, table):
    path = write(tmp_path, table, store_schema=False)
    with pytest.raises(ShardError, match=r"0\.parquet has a row .*over the limit of 1,000,000.*member_bytes"):
        list(Shards(path, index=index, limits=Limits(member_bytes="1MB")))
    assert len(list(Shards(path, index=index, limits=Limits(member_bytes="60MB")))) == len(table["x"])


def test_tiny_files_are_counted_without_an_entry_each_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "rows").mkdir()
    write(tmp_path / "rows", *({"n": range(size)} for size in (3, 1, 4)))
    assert Shards(tmp_path / "rows").count() == 8
    assert not list((tmp_path / "cache").rglob("*.json"))
