"""JSON Lines as people save and damage them."""

import bz2
import gzip
import json
import lzma
import math

import pytest
from xopen import xopen

from streammix import Limits, Loader, Mix, Shards
from streammix.errors import ShardError, StreamMixError

try:
    from compression import zstd
except ImportError:
    from backports import zstd

ROWS = [{"n": n, "text": "é\u2028\x85\r\n" * (n % 9)} for n in range(120)]
LINES = [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in ROWS]
CLEAN = b"".join(LINES)


@pytest.fixture(params=[True, False], ids=["counted", "uncounted"])
def read(request, tmp_path):
    def read(data, name="a.jsonl", **options):
        (tmp_path / name).write_bytes(data)
        rows = Shards(tmp_path / name, index=request.param, shuffle=False, **options)
        return [{name: value for name, value in row.items() if not name.startswith("__")} for row in rows]

    return read


@pytest.mark.parametrize("stored", [bytes, gzip.compress])
def test_a_byte_order_mark_crlf_blank_lines_and_no_last_newline_change_nothing(read, stored):
    assert read(stored(b"\xef\xbb\xbf\r\n" + CLEAN.replace(b"\n", b"\r\n \t\r\n\n").rstrip())) == ROWS


@pytest.mark.parametrize("format", ["gz", "zst", "bz2", "xz"])
def test_compression_is_told_by_content_and_streams_may_be_joined(read, tmp_path, format):
    with xopen(tmp_path / "part", "wb", format=format, threads=0) as file:
        file.write(CLEAN)
    assert read((tmp_path / "part").read_bytes() * 2) == ROWS * 2


def test_values_are_those_that_json_reads(read):
    line = rb'{"big": 123456789012345678901234567890, "inf": Infinity, "half": "\ud83d", "a": 1, "a": [true, 1]}'
    assert read(line + b'\n{"big": -123456789012345678901234567890}') == [
        json.loads(line),
        {"big": -123456789012345678901234567890},
    ]
    [row] = read(b'{"nan": NaN, "mixed": [0.5, 9007199254740993], "wide": [18446744073709551616]}', "b.jsonl")
    assert math.isnan(row["nan"])
    assert (row["mixed"], row["wide"]) == ([0.5, 2**53 + 1], [2**64])


def test_rows_may_have_columns_that_others_lack(read):
    rows = [{"text": "a" * 900, "url": "u"}] * 100 + [{"text": "b", "title": "t"}]
    assert read("\n".join(map(json.dumps, rows)).encode()) == rows


@pytest.mark.parametrize(
    "line", [b"{'n': 1}", b"[1]", b'{"n": "\xe9"}', b'{"n": 1} {"n": 2}', b'{"n":' + b"[" * 99_999]
)
def test_a_bad_line_is_named_and_is_all_that_skipping_loses(read, line):
    before = b"".join(LINES[:70])
    data = before + line + b"\n" + b"".join(LINES[70:])
    with pytest.raises(ShardError, match=rf"a\.jsonl has a bad line at byte {len(before):,} .*on_error"):
        read(data)
    assert read(data, on_error="skip") == ROWS


def test_a_cut_file_is_named_and_skipping_gives_the_lines_before_the_cut(read):
    with pytest.raises(ShardError, match=rf"a\.jsonl ends inside a bad line at byte {len(CLEAN) - len(LINES[-1]):,}"):
        read(CLEAN[:-5])
    assert read(CLEAN[:-5], on_error="skip") == ROWS[:-1]
    cut = gzip.compress(CLEAN, 0)[: len(CLEAN) // 2]
    with pytest.raises(ShardError, match=r"b\.json\.gz is cut short or damaged.* after byte"):
        read(cut, "b.json.gz")
    assert read(cut, "b.json.gz", on_error="skip") == ROWS[: cut[15:].count(b"\n")]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (json.dumps(ROWS).encode(), "a JSON array.*jq"),
        (gzip.compress(json.dumps(ROWS, indent=1).encode()), "a JSON array"),
        (json.dumps(ROWS[1], indent=1).encode(), "spans several lines.*jq"),
        (CLEAN.decode().encode("utf-16"), "UTF-16.*UTF-8"),
        (b"", "an empty file"),
        (CLEAN.replace(b"\n", b"\r"), "parted by CR alone"),
    ],
    ids=["array", "compressed array", "indented", "UTF-16", "empty", "CR"],
)
def test_other_kinds_of_json_are_told_apart(read, data, words):
    with pytest.raises(ShardError, match=rf"a\.jsonl .*{words}"):
        read(data)


def test_a_compressed_file_without_rows_is_passed_over(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b""))
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(CLEAN))
    assert [len(list(Shards(tmp_path, index=index))) for index in (True, False)] == [120, 120]


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


@pytest.mark.parametrize("format", ["gz", "bz2", "xz"])
@pytest.mark.parametrize("padding", [4, 20_000])
def test_zeros_may_pad_each_stream(read, format, padding):
    assert read((COMPRESSORS[format](CLEAN) + bytes(padding)) * 3) == ROWS * 3


@pytest.mark.parametrize("format", COMPRESSORS)
def test_a_later_stream_that_is_damaged_or_cut_at_its_start_is_an_error(read, format):
    stream = COMPRESSORS[format](CLEAN)
    for later in b"?" + stream[1:], stream[:10] + b"?" * 40 + stream[50:], stream[:1], stream[:3], stream[:20]:
        with pytest.raises(ShardError, match="is cut short or damaged"):
            read(stream + later)


@pytest.mark.parametrize("item", [b"{}", b"[[[]]]", b'{"a":0}', b"0.5"])
def test_a_line_of_many_small_values_is_refused_until_the_limit_is_raised(read, item):
    line = b'{"t": [' + b",".join([item] * 20_000) + b"]}"
    with pytest.raises(ShardError, match=r"a\.jsonl has a line at byte 0 with so many values.*member_bytes"):
        read(line, limits=Limits(member_bytes=len(line) + 1))
    assert len(read(line, limits=Limits(member_bytes="10MB"))[0]["t"]) == 20_000


def test_brackets_within_text_are_not_taken_for_values(read):
    row = {"path": "c:\\", "code": '{"a": [], "b": {}}, ' * 60_000}
    line = json.dumps(row).encode()
    assert read(line, limits=Limits(member_bytes=len(line) + 1)) == [row]


@pytest.mark.parametrize("depth", [129, 900, 50_000])
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_a_row_that_is_nested_too_deep_is_named_or_skipped(read, depth, opening, closing):
    data = CLEAN + b'{"n": 0, "text": ' + opening * depth + b"null" + closing * depth + b"}\n"
    with pytest.raises(StreamMixError, match=rf"a\.jsonl:{len(CLEAN)}.* nested more than 128 deep"):
        read(data)
    assert read(data, on_error="skip") == ROWS


def test_the_deepest_row_that_is_read_passes_through_collation_and_a_worker(tmp_path):
    (tmp_path / "a.jsonl").write_text(('{"a":' * 128 + '"x"' + "}" * 128 + "\n") * 2)
    with Loader(Mix([Shards(tmp_path)], [2]), num_workers=1) as loader:
        [value] = loader
    for _ in range(128):
        value = value["a"]
    assert value == ["x", "x"]
