"""Rows that point to files."""

import io
import json
import pickle
import shutil
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from streammix import IndexedShards, Limits, Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError, StorageError
from streammix.stages import fetch
from streammix.storage.ranged_file import RangedFile
from tests.storage.scripted import S3, SHARD, Gcs, Scripted
from tests.support.bucket import Bucket

QUICKLY = Limits(retry_seconds=0.3)
ODD_NAMES = ["a b.bin", "a%20b.bin", "a[1]*.bin", "why?.bin", "#1.bin", "é;x.bin", "..dots", "deep/er/x.bin", "empty"]


def png(shade):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), (shade,) * 3).save(file, "png")
    return file.getvalue()


def contents_of(name):
    return b"" if name == "empty" else name.encode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "files/deep/er").mkdir(parents=True)
    (folder / "secret").write_text("not for the data")
    for number in range(40):
        (folder / f"files/{number}.png").write_bytes(png(number))
    for name in ODD_NAMES:
        (folder / "files" / name).write_bytes(contents_of(name))
    (folder / "files/film.mp4").write_bytes(bytes(range(256)) * 4000)
    return folder


@pytest.fixture(scope="module")
def _server(folder):
    with Bucket(folder) as bucket:
        yield bucket


@pytest.fixture
def bucket(_server):
    _server.set(status=None, query=None, fail_share=0)
    _server.reset()
    return _server


@pytest.fixture(params=["disk", "http"])
def root(request, folder, bucket):
    return f"{folder if request.param == 'disk' else bucket.url}/files"


@pytest.fixture
def rows(tmp_path):
    def source(values, kind=Shards, **options):
        lines = [json.dumps({"n": number, "file": value}) for number, value in enumerate(values)]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        if kind is Shards:
            options["shuffle"] = False
        return kind(tmp_path / "rows.jsonl", **options)

    return source


PICTURES = [f"{number}.png" for number in range(40)]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_path_or_a_list_of_them_becomes_files(rows, root, lazy):
    one, two = ({"bytes": png(number), "path": f"{number}.png"} for number in (1, 2))
    given = ["1.png", ["2.png", None, "1.png"], [], None, {"bytes": None, "path": "2.png"}, [["1.png"], ["2.png"]]]
    fetched = [row["file"] for row in rows(given).fetch("file", root=root, lazy=lazy)]
    assert fetched == [one, [two, None, one], [], None, two, [[one], [two]]]


def test_a_path_is_taken_as_it_is_spelled(rows, root):
    fetched = [row["file"]["bytes"] for row in rows(ODD_NAMES).fetch("file", root=root)]
    assert fetched == list(map(contents_of, ODD_NAMES))


def test_a_path_may_begin_with_the_root_or_wander_within_it(rows, root):
    name = quote("a b.bin") if "://" in root else "a b.bin"
    source = rows([f"{root}/{name}", f"{root}//{name}", "./deep/../a b.bin"]).fetch("file", root=f"{root}/")
    assert [row["file"]["bytes"] for row in source] == [b"a b.bin"] * 3


def test_an_absolute_path_may_spell_the_root_in_another_way(rows, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder / "files")
    paths = [f"{folder}/files/1.png", f"{folder}//files/1.png", f"{folder}/manifests/../files/1.png"]
    paths += [f"file://{folder}/files/1.png", f"{tmp_path}/link/1.png"]
    assert [row["file"]["bytes"] for row in rows(paths).fetch("file", root=tmp_path / "link")] == [png(1)] * 5


def test_no_path_leads_outside_the_root(rows, root, folder, bucket):
    outside = ["../secret", "deep/../../secret", f"{folder}/secret", f"{bucket.url}/secret", f"file://{folder}/secret"]
    outside += [f"{root}/../secret", f"{root}-2/x", f"{root}//../secret", "%2e%2e/secret", "%252e%252e%2fsecret"]
    outside += ["..\\secret", "..;/secret", "//127.0.0.1/secret", "..", "1.png?versionId=7"]
    for path in outside:
        source = rows([path]).fetch("file", root=root)
        bucket.reset()
        with pytest.raises(SampleError, match="leads outside root"):
            list(source)
        assert not bucket.requests


def test_a_link_under_the_root_is_followed(rows, tmp_path, folder):
    (tmp_path / "linked").symlink_to(folder / "files")
    [row] = rows(["linked/3.png"]).fetch("file", root=tmp_path)
    assert row["file"]["bytes"] == png(3)


@pytest.mark.parametrize("lazy", [False, True])
def test_what_names_no_file_is_the_samples_fault(rows, root, lazy):
    bad = ["lost.png", "*.png", "1.png/x", "deep", "", "a\0b", "x" * 300, 7, ["1.png", "lost.png"], "film.mp4"]
    source = rows([*bad, "1.png"], limits=Limits(member_bytes=1000))
    assert [row["n"] for row in source.fetch("file", root=root, lazy=lazy, on_error="skip")] == [len(bad)]
    with pytest.raises(SampleError, match=r'no file .*files/lost\.png.*on_error="skip" to fetch'):
        list(source.fetch("file", root=root, lazy=lazy))


def test_a_row_without_the_field_says_how_to_go_on(root):
    source = Stream([{"text": "hi"}], split=True)
    with pytest.raises(SampleError, match=r"\.map\(lambda row: \{'file': None\} \| row\)"):
        list(source.fetch("file", root=root))
    assert list(source.map(lambda row: {"file": None} | row).fetch("file", root=root)) == [{"file": None, "text": "hi"}]


def test_a_wrong_root_fails_at_once(rows, tmp_path):
    source = rows(["1.png"])
    (tmp_path / "unmounted").mkdir()
    for root, error, text in [
        (tmp_path / "nowhere", StorageError, "not found"),
        (tmp_path / "unmounted", StorageError, "is empty"),
        (tmp_path / "rows.jsonl", ConfigError, "is a file"),
        ("s3://", ConfigError, "must name a bucket"),
        (None, ConfigError, "root must be"),
    ]:
        with pytest.raises(error, match=text):
            source.fetch("file", root=root)


def test_a_root_that_goes_away_is_never_skipped(rows, root, folder):
    shutil.copytree(folder / "files", folder / "files-copy")
    source = rows(PICTURES, on_error="skip").fetch("file", root=f"{root}-copy")
    shutil.rmtree(folder / "files-copy")
    with pytest.raises(StorageError, match=r"root, .*, was not found"):
        list(source)


def test_a_web_folder_without_a_page_is_wrong_if_no_file_is_found_in_it(rows, monkeypatch):
    monkeypatch.setattr(fetch, "_MISSING_BEFORE_ANY_IS_FOUND", 10)
    with Scripted(lambda asked: asked.send_file(b"x") if asked.name == "/files/0.png" else asked.send(404)) as server:
        source = rows(PICTURES[:20], on_error="skip")
        assert len(list(source.fetch("file", root=f"{server.url}/files", threads=1))) == 1
        with pytest.raises(StorageError, match="None of the first 10 files"):
            list(source.fetch("file", root=f"{server.url}/wrong"))


@pytest.mark.parametrize("status", [403, 503])
def test_an_outage_is_never_skipped_and_shows_no_signature(rows, bucket, status):
    bucket.set(query="sig=hush")
    source = rows(PICTURES, on_error="skip", limits=QUICKLY).fetch("file", root=f"{bucket.url}/files?sig=hush")
    assert len(list(source)) == 40
    bucket.set(status=status)
    with pytest.raises(StorageError) as raised:
        list(source)
    assert "hush" not in f"{raised.value} {source!r}"


def test_a_file_takes_one_request_which_is_retried_and_counted(rows, bucket, tmp_path):
    source = rows(PICTURES).fetch("file", root=f"{bucket.url}/files").decode_image("file", 4)
    bucket.reset()
    bucket.fail_next(3, "cut")
    loader = Loader(Mix({"rows": source}, [8], until="once", pad=False))
    shades = [shade for batch in loader for shade in batch["image"][:, 0, 0, 0].tolist()]
    assert shades == list(range(40))
    stats = loader.stats()
    assert stats["rows/retries"] >= 3
    assert bucket.requests == 40 + stats["rows/retries"]
    assert stats["rows/bytes"] >= sum(len(png(n)) for n in range(40)) + (tmp_path / "rows.jsonl").stat().st_size
    assert stats["rows/seconds/fetch"] > 0


def test_a_file_larger_than_the_first_request_comes_whole(rows, root, folder, monkeypatch):
    monkeypatch.setattr(fetch, "_FIRST_READ", 1000)
    [row] = rows(["film.mp4"]).fetch("file", root=root)
    assert row["file"]["bytes"] == (folder / "files/film.mp4").read_bytes()


def test_the_cache_spares_the_bytes_of_a_second_pass(rows, bucket, tmp_path):
    source = rows(["film.mp4"]).fetch("file", root=f"{bucket.url}/files", cache=tmp_path / "cache")
    first = list(source)
    bucket.reset()
    assert list(source) == first
    assert bucket.bytes_sent <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("server", "root"), [(S3, "s3://bucket/data"), (Gcs, "gs://bucket/data")])
def test_a_file_in_a_bucket_takes_one_request(rows, server, root):
    with server(lambda asked: "lost.png" in asked.name and asked.send(404)) as running:
        source = rows(["0.tar"]).fetch("file", root=root, storage_options=running.options)
        running.log.clear()
        assert [row["file"]["bytes"] for row in source] == [SHARD]
        assert len(running.log) == 1
        with pytest.raises(SampleError, match="there is no file"):
            list(rows(["lost.png"]).fetch("file", root=root, storage_options=running.options))
        with pytest.raises(StorageError, match="not found"):
            source.fetch("file", root=f"{root}-lost", storage_options=running.options)


def read_some(row):
    file = row["file"]["bytes"]
    return file.read(3)


def test_a_lazy_file_fetches_only_what_is_read_and_each_output_has_its_own(rows, bucket):
    source = rows(["film.mp4"]).fetch("file", root=f"{bucket.url}/files", lazy=True)
    bucket.reset()
    assert list(source.flat_map(lambda row: [row] * 2).shuffle(4).map(read_some)) == [b"\0\1\2"] * 2
    assert bucket.bytes_sent < 200_000


def test_a_source_alone_reads_an_undecoded_file_only_when_it_yields_its_sample(rows, bucket):
    source = rows(["film.mp4"] * 8).fetch("file", root=f"{bucket.url}/files", lazy=True)
    bucket.reset()
    size = len(next(iter(source))["file"]["bytes"])
    assert size == 1_024_000
    assert bucket.bytes_sent < 2 * size


def test_decode_takes_a_lazy_file_and_leaves_unread_what_no_handler_takes(rows, root):
    seen = []
    source = rows(["5.png", ["6.png", "film.mp4"], "film.mp4"]).fetch("file", root=root, lazy=True)
    list(source.decode("rgb8").map(lambda row: seen.append(row["file"])))
    assert np.all(seen[0] == 5) and np.all(seen[1][0] == 6)
    assert type(seen[1][1]["bytes"]) is type(seen[2]) is RangedFile


def hiding(row):
    try:
        return read_some(row)
    except Exception:
        return b"a stand-in"


def dropping(row):
    return hiding(row) == b"\0\1\2" or None


def wrapping(row):
    if hiding(row) != b"\0\1\2":
        raise ValueError("the file is damaged")


@pytest.mark.parametrize("function", [read_some, hiding, dropping, wrapping, dict])
@pytest.mark.parametrize("kind", [Shards, IndexedShards])
def test_a_fault_in_a_lazy_read_is_never_skipped_whatever_the_stage_makes_of_it(rows, bucket, function, kind):
    def outage(row):
        bucket.set(status=403)
        return row

    source = rows(["film.mp4"], kind, on_error="skip").fetch("file", root=f"{bucket.url}/files", lazy=True)
    with pytest.raises(StorageError, match="denied"):
        next(iter(source.map(outage).map(function)))


@pytest.mark.parametrize("lazy", [False, True])
def test_random_access_fetches_too(rows, root, lazy):
    dataset = pickle.loads(pickle.dumps(rows(PICTURES, IndexedShards).fetch("file", root=root, lazy=lazy)))
    assert [row["file"]["bytes"] for row in dataset.__getitems__([7, 3])] == [png(7), png(3)]


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_hand_over_the_bytes_of_lazy_files_that_waited_in_a_pool(rows, bucket, start_method):
    source = rows(PICTURES).fetch("file", root=f"{bucket.url}/files", lazy=True).shuffle(8).to_tuple("n", "file")
    mix = Mix([source], [5], until="once", pad=False, collate_fn=list)
    loader = Loader(mix, num_workers=2, multiprocessing_context=start_method)
    served = sorted((number, file["bytes"]) for batch in loader for number, file in batch)
    assert served == [(number, png(number)) for number in range(40)]
