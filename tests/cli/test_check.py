import gzip
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from streammix import Shards
from streammix.cli.check import inspection
from streammix.errors import ShardError
from tests.support.bucket import Bucket
from tests.support.pictures import picture
from tests.support.shards import tar_bytes, write_rows, write_source

SOUND = tar_bytes([(f"{n}.{field}", b"1") for n in range(9) for field in ("cls", "txt")], mtime=0)


def link(kind):
    member = tarfile.TarInfo("b.txt")
    member.type, member.linkname = kind, "a.txt"
    return tar_bytes([("a.txt", b"1"), member])


def named(*names):
    return tar_bytes([(name, b"1") for name in names])


def findings(report):
    return {one["kind"]: one for source in report["sources"].values() for one in source["findings"]}


def test_it_counts_samples_and_fields(run, report):
    Path("0.tar").write_bytes(SOUND)
    Path("1.tar").write_bytes(tar_bytes([("x.cls", b"12"), ("x.txt", b"abc"), ("x.Left.PNG", picture())]))
    [source] = report("check", "0.tar", "1.tar")["sources"].values()
    assert (source["shards"], source["samples"]) == (2, 10)
    assert source["fields"] == {
        "cls": {"samples": 10, "bytes": 11},
        "txt": {"samples": 10, "bytes": 12},
        "left.png": {"samples": 1, "bytes": len(picture())},
    }
    assert [one["examples"] for one in source["findings"]] == [["left.png is in 1 of 10 samples"]]
    assert run("check", ".", "--strict").status == 1
    assert run("check", "0.tar", "--strict").out.endswith("No problems.\n")


CASES = {
    "unsorted": (named("a.cls", "b.cls", "a.txt", "b.txt"), "unreadable", "streammix shard"),
    "member twice": (named("a.txt", "a.txt"), "damage", "a.txt at byte 2,048 occurs twice"),
    "hard link": (link(tarfile.LNKTYPE), "damage", "tar --hard-dereference"),
    "symbolic link": (link(tarfile.SYMTYPE), "damage", "b.txt at byte 2,048 is a symbolic link"),
    "cut in a payload": (SOUND[:4700], "damage", "ends inside member 2.cls at byte 4,700"),
    "no end marker": (SOUND[:4096], "damage", "without tar's end marker"),
    "cut gzip": (gzip.compress(SOUND)[:-30], "damage", "cut short"),
    "damaged header": (SOUND[:4096] + b"!" + SOUND[4097:], "damage", "damaged header at byte 4,096"),
    "empty file": (b"", "damage", "0 bytes"),
    "error page": (b"<html>Forbidden</html>", "damage", "HTML"),
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\n", "damage", "git lfs pull"),
    "cut JPEG": (tar_bytes([("a.jpg", picture(size=(99, 99), format="JPEG")[:-99])]), "undecodable", "a.jpg"),
    "bad JSON": (tar_bytes([("a.json", b"{")]), "undecodable", "JSONDecodeError"),
    "bad label": (tar_bytes([("a.cls", b"cat")]), "undecodable", "a.cls"),
    "no samples": (named("README"), "no-samples", "KEY.jpg"),
    "dots": (named("take 2.0.bin", "take 2.1.bin"), "dotted-name", "field '0.bin' of sample 'take 2'"),
    "nested tar": (tar_bytes([("a.tar", SOUND)]), "nested-tar", "index=True"),
    "pickle": (named("a.pkl"), "pickle", "allow_pickle"),
    "macOS": (named("d/._a.txt", "d/a.txt", "d/.DS_Store"), "ignored-member", "d/.DS_Store"),
    "joined": (SOUND + SOUND, "joined", "0.tar"),
    "gzip named tar": (gzip.compress(SOUND), "sequential", "(compressed)"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_problem_is_reported_with_its_place_and_fix(run, report, case):
    data, kind, words = CASES[case]
    Path("0.tar").write_bytes(data)
    status = int(kind in ("unreadable", "damage", "undecodable", "no-samples"))
    found = findings(report("check", "0.tar", status=status))
    assert next(iter(found)) == kind
    assert words in run("check", "0.tar").out


@pytest.mark.parametrize("fields", [["1.jpg", "2.jpg", "json"], ["0.jpg", "1.jpg"], ["7.jpg", "txt"]])
def test_numbered_images_are_sound(run, fields):
    names = [f"{key}.{field}" for key in ("a", "0001") for field in fields]
    Path("0.tar").write_bytes(named(*names, *(["0001.3.jpg"] if "json" in fields else [])))
    assert run("check", "0.tar", "--strict", "--no-decode").status == 0


@pytest.mark.parametrize("case", ["unsorted", "dots"])
def test_writing_the_shards_again_mends_what_it_is_said_to(run, case):
    Path("0.tar").write_bytes(CASES[case][0])
    assert run("shard", "0.tar", "new", *(["--dots", "key"] if case == "dots" else [])).status == 0
    assert run("check", "new", "--strict").status == 0


def test_a_nested_tar_is_no_problem_once_the_source_is_counted(run):
    Path("0.tar").write_bytes(CASES["nested tar"][0])
    Path("m.toml").write_text('[sources.a]\nurls = "0.tar"\ncount = 1\nindex = true')
    assert run("check", "m.toml", "--strict").status == 0


def test_a_damaged_table_is_found_and_deleting_the_named_folder_mends_it(report):
    keys = write_source("a", [5])
    report("index", "a")
    [table] = Path("a/.streammix-index/tables").iterdir()
    table.write_bytes(table.read_bytes()[::-1])
    assert "a/.streammix-index is missing or damaged" in str(findings(report("check", "a", status=1))["bad-index"])
    with pytest.raises(ShardError, match="does not match its index") as caught:
        list(Shards("a"))
    shutil.rmtree(re.search(r"Delete (\S+),", str(caught.value))[1])
    assert sorted(sample["__key__"] for sample in Shards("a")) == keys


def test_one_bad_shard_does_not_hide_the_next(report):
    for number, data in enumerate([CASES["unsorted"][0], b"", named(), SOUND]):
        Path(f"{number}.tar").write_bytes(data)
    checked = report("check", ".", status=1)
    assert {kind: one["examples"][0][:5] for kind, one in findings(checked).items()} == {
        "unreadable": "0.tar",
        "damage": "1.tar",
        "empty-shard": "2.tar",
    }
    assert (checked["errors"], checked["warnings"]) == (2, 1)


def test_required_fields_come_from_the_option_or_the_mix_file(report):
    Path("0.tar").write_bytes(named("a.JPG", "a.cls", "b.png", "b.cls", "c.png"))
    Path("m.toml").write_text('[sources.a]\nurls = "0.tar"\ncount = 1\nfields = ["jpg;png", "cls"]')
    for words in (["m.toml"], ["0.tar", "--fields", "jpg;png cls"]):
        found = findings(report("check", *words, "--no-decode", status=1))
        assert {kind: one["examples"] for kind, one in found.items()} == {
            "missing-field": ["0.tar: c: it has no field 'cls', only ['png']"]
        }


def test_large_samples_and_the_limits_of_a_mix_file_are_seen(report, monkeypatch):
    monkeypatch.setattr(inspection, "_LARGE_SAMPLE", 1000)
    Path("0.tar").write_bytes(tar_bytes([("a.bin", bytes(2000))]))
    assert findings(report("check", "0.tar"))["large-sample"]["examples"] == ["0.tar: a has 2 kB"]
    Path("m.toml").write_text('[sources.a]\nurls = "0.tar"\ncount = 1\nlimits = { member_bytes = 1000 }')
    assert "over the limit" in findings(report("check", "m.toml", status=1))["unreadable"]["examples"][0]


def test_a_stale_or_damaged_index_is_reported(report):
    write_source("a", [5, 5])
    report("index", "a")
    assert not findings(report("check", "a"))
    Path("a/001.tar").write_bytes(SOUND)
    assert findings(report("check", "a"))["stale-index"]["examples"] == ["001.tar"]
    Path("a/.streammix-index/manifest.json").write_text("{")
    assert "bad-index" in findings(report("check", "a", status=1))


def test_passing_faults_of_a_bucket_are_no_problem_of_the_shards(report):
    write_source("a", [30, 30])
    with Bucket(Path("a").resolve(), fail_share=0.3) as bucket:
        [source] = report("check", bucket.url + "/{000..001}.tar")["sources"].values()
    assert (source["samples"], source["findings"]) == (60, [])


def hub(data, path=None):
    return {"bytes": data, "path": path}


ODD_ROWS = {
    "error page": ("image", hub(picture()), hub(b"<html>404</html>"), "undecodable"),
    "empty file": ("image", hub(picture()), hub(b""), "undecodable"),
    "no image, in a column of any name": ("left", hub(picture()), hub(b"Not found"), "undecodable"),
    "cut in a binary column": ("image", picture(), picture()[:60], "undecodable"),
    "null in a binary column": ("jpg", picture(), None, "absent-files"),
    "paths alone": ("image", hub(None, "a.png"), hub(None, "b.png"), "absent-files"),
    "a path in a list": ("images", [hub(picture())], [hub(picture()), hub(None, "b.png")], "absent-files"),
    "null struct": ("meta", {"a": 1}, None, "uneven-dicts"),
    "null inner struct": ("meta", {"a": {"b": 1}}, {"a": None}, "uneven-dicts"),
    "bytes that only begin like an image": ("hash", b"1234", b"BM34", None),
    "an empty list": ("images", [hub(picture())], [], None),
    "null text": ("caption", "a cat", None, None),
}


@pytest.mark.parametrize("case", ODD_ROWS)
def test_a_row_that_is_unlike_its_column_fails_a_strict_check_if_it_would_stop_training(report, case):
    column, usual, odd, kind = ODD_ROWS[case]
    write_rows("a", [[{column: value} for value in (usual, usual, odd)]], ".parquet")
    expected = [kind] if kind else []
    assert list(findings(report("check", "a", "--strict", status=len(expected)))) == expected


def test_json_with_an_extra_key_is_reported_across_shards(report):
    write_rows("rows", [[{"meta": {"a": 1}}], [{"meta": {"a": 1, "b": 2}}]], ".jsonl")
    Path("0.tar").write_bytes(tar_bytes([("x.json", b'{"a": 1}'), ("y.json", b'{"a": 1, "b": 2}')]))
    for source in "rows", "0.tar":
        [example] = findings(report("check", source, "--strict", status=1))["uneven-dicts"]["examples"]
        assert "has the keys ['a', 'b'] in" in example
