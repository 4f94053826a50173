"""JSON Lines as people save and damage them."""

import gzip
import json
import math

import pytest
from xopen import xopen

from streammix import Shards
from streammix.errors import ShardError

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
    ],
    ids=["array", "compressed array", "indented", "UTF-16", "empty"],
)
def test_other_kinds_of_json_are_told_apart(read, data, words):
    with pytest.raises(ShardError, match=rf"a\.jsonl .*{words}"):
        read(data)


def test_a_compressed_file_without_rows_is_passed_over(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b""))
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(CLEAN))
    assert [len(list(Shards(tmp_path, index=index))) for index in (True, False)] == [120, 120]
