import gzip
import json
import os
import tarfile
from pathlib import Path

import pytest

from streammix import Shards
from streammix.catalog import index_builder
from streammix.cli.payloads import payloads
from tests.support.shards import tar_bytes


def put(files):
    """Each file holds its own name, unless `files` is a dict."""
    for name in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(files[name] if isinstance(files, dict) else os.fsencode(name))


def read(urls, **options):
    return [(sample["__key__"], payloads(sample)) for sample in Shards(urls, shuffle=False, index=True, **options)]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_a_folder_becomes_labelled_indexed_shards(report, monkeypatch):
    names = [
        f"in/{kind}/{number}.{field}" for kind in ("dog", "cat") for number in range(9) for field in ("JPG", "txt")
    ]
    put([*names, "in/.DS_Store", "in/cat/._0.JPG", "in/dog/Thumbs.db", "in/README", "in/.git/a.txt"])
    written = report("shard", "in", "out", "--label", "--shard-samples", 5)
    assert (written["shards"], written["classes"], len(written["skipped"])) == (4, {"cat": 0, "dog": 1}, 5)
    monkeypatch.setattr(index_builder, "scan", None)
    samples = read(written["urls"])
    assert len(samples) == 18
    for key, fields in samples:
        label = b"%d" % key.startswith("dog")
        assert fields == {"jpg": f"in/{key}.JPG".encode(), "txt": f"in/{key}.txt".encode(), "cls": label}
    assert {fields["cls"] for _, fields in samples[:9]} == {b"0", b"1"}


def test_the_same_input_gives_the_same_bytes_within_the_size(run):
    put({f"in/{number}.bin": bytes(9000) for number in range(20)})
    for out in ("one", "two"):
        run("shard", "in", out, "--shard-size", "50kB")
    one, two = ([path.read_bytes() for path in sorted(Path(out).glob("*.tar"))] for out in ("one", "two"))
    assert one == two
    assert [len(shard) for shard in one] == [51_200] * 4  # five samples, and tar's end marker and padding


def test_classes_keep_their_given_or_written_numbers(report):
    put(["digits/10/a.png", "digits/2/a.png", "pets/dog/a.png"])
    assert report("shard", "digits", "one", "--label")["classes"] == {"2": 2, "10": 10}
    report("shard", "pets", "two", "--classes", "cat, dog")
    assert read("two")[0][1]["cls"] == b"1"


def test_odd_names_stay_whole_samples(run):
    put(["in/take 2.0.mp3", "in/take 2.1.mp3", "in/v1.0/größe.txt.gz", "in/" + "n" * 150 + "._x", "in/\udcff.bin"])
    Path("in/loop").symlink_to(".")
    run("shard", "in", "in/out")
    assert run("shard", "in", "in/out", "--overwrite").status == 0
    expected = {
        "take 2_0": ["mp3"],
        "take 2_1": ["mp3"],
        "v1.0/größe": ["txt.gz"],
        "n" * 150: ["_x"],
        "\udcff": ["bin"],
    }
    assert {key: list(fields) for key, fields in read("in/out")} == expected


def test_two_pictures_of_one_name_are_pointed_out(report, refusal):
    put(["in/cat/1.jpg", "in/cat/1.png", "in/cat/2.jpg"])
    assert "such as cat/1, join two images" in report("shard", "in", "out")["warnings"][0]
    assert "Rename one" in refusal("shard", "in", "labelled", "--label")
    Path("in/cat/1.png").rename("in/cat/3.png")
    assert report("shard", "in", "labelled", "--label")["samples"] == 3


@pytest.mark.parametrize(
    "words", ["in in", "in link", "in/*.tar in --prefix sorted-", "in/000000.tar in/ --overwrite", "rows rows"]
)
def test_shards_are_not_written_beside_their_input(refusal, words):
    put({f"in/{'000000' if 'overwrite' in words else 'part'}.tar": tar_bytes([("a.txt", b"")]), "rows/0.jsonl": b"{}"})
    Path("link").symlink_to("in")
    before = contents(".")
    assert "a folder of their own" in refusal("shard", *words.split())
    assert contents(".") == before


def test_each_folder_of_a_tar_or_of_files_becomes_one_sample(run, report, refusal):
    names = [f"./set/s{number}.0/{name}" for name in ("caption.txt", "Label.cls") for number in range(5)]
    put({"in.tar": tar_bytes([(name, b"1") for name in sorted(names)]), **dict.fromkeys(names, b"1")})
    [finding] = report("check", "in.tar")["sources"]["in"]["findings"]
    assert "`streammix shard --key folder`" in finding["fix"]
    fields = {"caption.txt": b"1", "label.cls": b"1"}
    run("shard", "in.tar", "out", "--key", "folder")
    assert read("out") == [(f"./set/s{number}_0", fields) for number in range(5)]
    assert run("check", "out", "--strict").status == 0
    run("shard", "set", "loose", "--key", "folder", "--no-shuffle")
    assert read("loose") == [(f"s{number}_0", fields) for number in range(5)]
    assert "lies in no folder" in refusal("shard", "set/s0.0", "other", "--key", "folder")
    assert "--dots has no effect" in refusal("shard", "in.tar", "other", "--key", "folder", "--dots", "key")


def test_dots_may_belong_to_the_field(run):
    put(["in/a.left.png", "in/a.right.png"])
    run("shard", "in", "out", "--dots", "field")
    assert read("out") == [("a", {"left.png": b"in/a.left.png", "right.png": b"in/a.right.png"})]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["a.b.png", "a_b.txt"], [], "a.b.png and a_b.txt would both be sample 'a_b'"),
        (["a.png", "a.PNG"], [], "would both be"),
        (["cat/a.png", "b.png"], ["--label"], "b.png lies in no sub-folder"),
        (["cat/a.png", "cat/a.cls"], ["--label"], "cat/a.cls is a label already"),
        (["cow/a.png"], ["--classes", "cat,dog"], "'cow' is not in --classes"),
        (["README"], [], "no sample, only files such as README"),
        (["a.tar", "a.png"], [], "--from files"),
        (["a.png"], ["--key", "id"], "--key does not apply to files"),
        (["a.png"], ["--seed", "0", "--no-shuffle"], "--seed has no effect"),
        (["a.png"], ["--classes", ""], "lies in no sub-folder"),
        (["a.png"], ["--prefix", "../"], "--prefix takes letters"),
    ],
)
def test_an_unclear_folder_is_refused(refusal, files, options, message):
    put([f"in/{name}" for name in files])
    assert message in refusal("shard", "in", "out", *options)
    assert not Path("out").exists()


ROWS = '{"id": "a.1", "text": "café\u2028", "label": 3.0}\n\n{"id": 7, "text": "", "label": "1"}'


@pytest.mark.parametrize(
    "data",
    [ROWS.encode(), ROWS.replace("\n", "\r\n").encode("utf-8-sig"), gzip.compress(ROWS.encode())],
    ids=["plain", "BOM and CRLF", "gzip"],  # gzip's bytes hold the time, and all xdist workers must see the same ids
)
def test_json_lines_give_whole_rows_or_chosen_columns(run, data):
    put({"rows.jsonl": data})
    run("shard", "rows.jsonl", "whole")
    assert [(key, json.loads(fields["json"])["id"]) for key, fields in read("whole")] == [
        ("000000000", "a.1"),
        ("000000001", 7),
    ]
    run("shard", "rows.jsonl", "chosen", "--field", "txt=text", "--field", "cls=label", "--key", "id")
    assert read("chosen") == [("a_1", {"txt": "café\u2028".encode(), "cls": b"3"}), ("7", {"txt": b"", "cls": b"1"})]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"id": 2, "label": 1},', "line 2, is not JSON"),
        (b"[1]", "line 2, is not an object"),
        (b'{"id": 2, "label": null}', "line 2, has no value in column 'label'"),
        (b'{"id": 2, "label": "cat"}', "which is no cls"),
        (b'{"id": 1, "label": 1}', "the key '1' of an earlier line"),
        (b'{"id": "/", "label": 1}', "a key is a whole number or a name"),
        (b'{"id": "\xe9"}', "Save it as UTF-8"),
    ],
)
def test_a_bad_line_is_named(refusal, line, message):
    put({"rows.jsonl": b'{"id": 1, "label": 0}\n' + line})
    assert message in refusal("shard", "rows.jsonl", "out", "--field", "cls=label", "--key", "id")


def test_unsorted_tars_are_sorted_and_equal_keys_kept_apart(run):
    def unsorted(data):
        return tar_bytes(
            [(name, data + name.encode()) for name in ("./a.jpg", "./b.jpg", "./._a.jpg", "./a.txt", "./b.txt")]
        )

    put({"in/0.tar": unsorted(b"0") + unsorted(b"1"), "in/1.tgz": gzip.compress(unsorted(b"2"))})
    assert run("shard", "in", "out").status == 0
    assert read("out") == [
        (key, {field: f"{tar}{key}.{field}".encode() for field in ("jpg", "txt")})
        for tar in range(3)
        for key in ("./a", "./b")
    ]


def test_damaged_tars_and_links_are_refused(refusal):
    link = tarfile.TarInfo("b.txt")
    link.type, link.linkname = tarfile.LNKTYPE, "a.txt"
    put({"cut.tar": tar_bytes([("a.txt", bytes(900))])[:2000], "link.tar": tar_bytes([("a.txt", b""), link])})
    assert "ends inside member a.txt" in refusal("shard", "cut.tar", "out")
    assert "--hard-dereference" in refusal("shard", "link.tar", "out")


def test_nothing_is_overwritten_unasked_and_a_failed_run_changes_nothing(run, refusal):
    put({"good.jsonl": b"{}\n" * 5, "bad.jsonl": b'{"a": 1}\n' * 5 + b"{", "short.jsonl": b'{"b": 1}'})
    run("shard", "good.jsonl", "out", "--shard-samples", 2)
    before = contents("out")
    assert "Pass --overwrite" in refusal("shard", "short.jsonl", "out")
    assert "line 6" in refusal("shard", "bad.jsonl", "out", "--shard-samples", 2, "--overwrite")
    assert contents("out") == before
    assert "also holds other shards" in run("shard", "short.jsonl", "out", "--prefix", "val-").out
    put(["out/.streammix-partial-/000007.tar"])  # as a killed run leaves it
    run("shard", "short.jsonl", "out", "--overwrite")
    assert sorted(os.listdir("out")) == [".streammix-index", "000000.tar", "val-000000.tar"]
    assert read("out/*.tar") == [("000000000", {"json": b'{"b": 1}'})] * 2


def test_a_replaced_shard_with_the_same_size_and_ends_is_indexed_anew(run):
    for middle in ({"b.bin": bytes(1100), "c.bin": b""}, {"b.bin": b"", "c.bin": bytes(1100)}):
        put({f"in/{name}": data for name, data in {"a.bin": bytes(20_000), **middle, "d.bin": bytes(20_000)}.items()})
        run("shard", "in", "out", "--overwrite", "--no-shuffle")
        assert read("out")[1] == ("b", {"bin": middle["b.bin"]})


@pytest.mark.slow
def test_it_writes_to_a_bucket_where_the_other_commands_read(report, refusal):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        fs = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
        fs.mkdir("data")
        put([f"in/{number}.txt" for number in range(7)])
        option = "-o", f"endpoint_url={endpoint}"
        assert report("shard", "in", "s3://data/out", "--shard-samples", 2, *option)["shards"] == 4
        assert "--overwrite" in refusal("shard", "in", "s3://data/out", *option)
        report("shard", "in", "s3://data/out", "--shard-samples", 4, "--overwrite", *option)
        assert fs.ls("data/out") == [f"data/out/{name}" for name in (".streammix-index", "000000.tar", "000001.tar")]
        assert report("index", "s3://data/out", *option)["sources"]["out"]["scanned"] == 0
        assert report("check", "s3://data/out", *option)["sources"]["out"]["samples"] == 7
        assert report("plan", "s3://data/out:1", *option)["epoch_steps"] == 7
        assert len(set(report("peek", "s3://data/out:7", *option)["batches"][0]["sources"]["out"]["keys"])) == 7
    finally:
        server.stop()
