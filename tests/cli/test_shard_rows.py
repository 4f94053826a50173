import datetime
import gzip
import json
import re

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.cli.test_shard import put, read
from tests.support.pictures import picture
from tests.support.shards import tar_bytes

LINES = b'{"a": 1}\n{"a": 2}\n{"a": 3}\n'


def table(**columns):
    parquet.write_table(pa.table(columns), sink := pa.BufferOutputStream(), row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "data"),
    [("json.gz", gzip.compress(LINES)), ("json", LINES), ("JSONL", LINES), ("snappy.parquet", table(a=[1, 2, 3]))],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_of_tables_gives_their_rows(run, name, data):
    put({f"in/0.{name}": data, f"in/[1].{name}": data, "in/README.md": b"", "in/_SUCCESS": b"", "in/.crc": b""})
    kind = "parquet" if "parquet" in name else "jsonl"
    for out, options in ("told", []), ("given", ["--from", kind, "--no-shuffle"]):
        assert run("shard", "in", out, *options).status == 0
        assert [json.loads(fields["json"])["a"] for _, fields in read(out)] == [1, 2, 3] * 2


def test_a_table_gives_the_rows_that_shards_would(report, refusal):
    put({f"in/{folder}/0.parquet": table(a=[1]) for folder in ("lang=de", "lang=en", "_temporary/0/lang=de")})
    put({"in/_temporary/0/state.bin": b"", "in/_SUCCESS": b""})
    report("shard", "in", "out")
    assert [json.loads(fields["json"]) for _, fields in read("out")] == [{"a": 1, "lang": "de"}, {"a": 1, "lang": "en"}]
    report("shard", "in", "picked", "--field", "txt=lang")
    assert [fields for _, fields in read("picked")] == [{"txt": b"de"}, {"txt": b"en"}]
    put({"splits/train.jsonl": LINES, "splits/test.jsonl": LINES})
    assert "several splits" in refusal("shard", "splits", "other")


def test_documents_and_the_fields_of_samples_stay_files(report):
    put({"docs/0.json.gz": gzip.compress(b'{\n"a": 1\n}'), "docs/1.json": b'{"a": 1}\n'})
    put({f"clips/cat/{number}.{name}": LINES for number in range(2) for name in ("jsonl", "mp4")})
    assert report("shard", "docs", "one")["fields"] == {"json.gz": 1, "json": 1}
    assert report("shard", "clips", "two")["fields"] == {"jsonl": 2, "mp4": 2}


@pytest.mark.parametrize(
    ("files", "samples"),
    [
        ({"0.json.gz": gzip.compress(LINES), "1.json.gz": gzip.compress(LINES), "notes.txt": b""}, 6),
        ({"0.parquet": table(a=[1, 2]), "a.png": b"", "b.png": b""}, 2),
        ({"train/0.tgz": gzip.compress(tar_bytes([("a.txt", b""), ("b.txt", b"")]))}, 2),
    ],
)
def test_both_remedies_for_an_unclear_folder_work(report, refusal, files, samples):
    put({f"in/{name}": data for name, data in files.items()})
    pattern = re.search("'(.*)'", refusal("shard", "in", "out"))[1]
    assert report("shard", pattern, "out")["samples"] == samples
    assert report("shard", "in", "whole", "--from", "files")["samples"] == len(files)


def test_tables_that_cannot_be_read_are_pointed_out(report, refusal):
    put({"in/0.csv": b"a\n1\n2", "arrays/0.json.gz": gzip.compress(b'[{"a": 1}, {"a": 2}]'), "cut.parquet": b"PAR1"})
    assert "would become one sample each" in refusal("shard", "in", "out")
    assert report("shard", "in", "out", "--from", "files")["samples"] == 1
    assert "jq -c" in refusal("shard", "arrays", "other")
    assert "not sound Parquet" in refusal("shard", "cut.parquet", "other")
    assert "is named like parquet" in refusal("shard", "in", "other", "--from", "parquet")
    assert "INPUT mixes" in refusal("shard", "cut.parquet", "arrays", "other")


def test_parquet_columns_become_fields(run, refusal):
    images = [{"bytes": picture(colour), "path": None} for colour in ("red", "blue")]
    put({"rows.parquet": table(image=images, id=["a", "b"], label=[3, 4], day=[datetime.date(2020, 1, 2)] * 2)})
    assert "--field jpg=image" in refusal("shard", "rows.parquet", "out")
    assert "no column 'text'" in refusal("shard", "rows.parquet", "out", "--field", "txt=text")
    run(
        "shard",
        "rows.parquet",
        "out",
        *["--field", "png=image", "--field", "cls=label", "--field", "json=day", "--key", "id"],
    )
    assert read("out")[1] == ("b", {"png": picture("blue"), "cls": b"4", "json": b'"2020-01-02"'})


@pytest.mark.parametrize("option", ["--seed 0", "--shuffle", "--label", "--dots key", "--classes a"])
def test_options_that_rows_have_no_use_for_are_refused(refusal, option):
    put({"rows.jsonl": LINES})
    assert "does not apply to jsonl" in refusal("shard", "rows.jsonl", "out", *option.split())


def test_a_sample_over_the_shard_size_is_pointed_out(report):
    put({"in/a.bin": bytes(50_000), "in/b.bin": b""})
    assert report("shard", "in", "out", "--shard-size", "10kB")["warnings"][0].startswith("1 sample(s) are larger")
