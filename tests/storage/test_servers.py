"""Real servers: moto always, MinIO and the emulators of Google's and Azure's stores in the slow suite."""

import gzip
import threading

import pytest

from streammix import Indexed, Limits, Shards
from streammix.errors import ConfigError, StorageError
from tests.storage.mixes import contents, loader_of, run, write_kinds
from tests.support.runs import take
from tests.support.servers import Azurite, GcsEmulator, Minio, Moto
from tests.support.shards import tar_bytes

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("minio", "gcs", "azure")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_kinds(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.fixture(scope="module", params=["moto", *SLOW])
def server(request, tmp_path_factory, data):
    kinds = {"moto": Moto, "minio": lambda: Minio(tmp_path_factory.mktemp("minio"))}
    kinds |= {"gcs": GcsEmulator, "azure": Azurite}
    with kinds[request.param]() as server:
        server.url = server.upload(data)
        yield server


def keys(urls, **options):
    return [sample["__key__"] for sample in Shards(urls, shuffle=False, index=False, **options)]


@pytest.mark.slow
def test_forked_workers_give_the_batches_of_the_disk(server, data):
    assert run(server.url, 6, workers=2, storage_options=server.options) == run(data, 6, workers=2)


@pytest.mark.parametrize("pattern", ["counted", "counted/", "*counted/00[02].tar", "**/001.tar"])
def test_folders_and_globs_match_as_on_a_disk(server, data, pattern):
    assert keys(f"{server.url}/{pattern}", storage_options=server.options) == keys(f"{data}/{pattern}")


@pytest.mark.parametrize("pattern", ["counted/{000..003}.tar", "counted/{000..020}.tar", "counted/*.tgz", "none/*.tar"])
def test_what_is_missing_is_named_at_once(server, pattern):
    with pytest.raises((ConfigError, StorageError), match=r"(003\.tar|none) was not found|matches no file"):
        Shards(f"{server.url}/{pattern}", storage_options=server.options)


@pytest.mark.slow
def test_fetch_reads_odd_names_and_tells_a_missing_file_from_a_missing_root(server, tmp_path):
    files = {"a b.bin": b"a" * 1000, "empty": b"", "deep/é[1]*.bin": b"c", "why?#.bin": b"d", "100%25.bin": b"e"}
    if server.protocol == "gs":
        del files["empty"]  # which the emulator cannot store
    server.make_bucket("fetched")
    for name, data in files.items():
        server.put("fetched", f"files/{name}", data)
    rows = Indexed([{"file": name} for name in [*files, "lost", "deep", "*.bin"]], on_error="skip")
    if server.protocol == "az":  # its client would ask for "why"
        server.put("fetched", "files/why", b"another file")
        del files["why?#.bin"]
    options = {"root": f"{server.protocol}://fetched/files", "storage_options": server.options}
    for more in ({}, {"lazy": True}, {"cache": tmp_path}):
        assert {row["file"]["path"]: row["file"]["bytes"] for row in rows.fetch("file", **options, **more)} == files
    rows.fetch("file", root=f"{server.protocol}://fetched", storage_options=server.options)
    for root in ("fetched/lost", "no-such-bucket", "no-such-bucket/files"):
        with pytest.raises(StorageError, match="not found"):
            rows.fetch("file", root=f"{server.protocol}://{root}", storage_options=server.options)


def test_a_replaced_shard_is_named(server):
    server.make_bucket("replaced")
    server.put("replaced", "0.tar", tar_bytes([("a.txt", b"old")]))
    source = Shards(f"{server.protocol}://replaced/0.tar", storage_options=server.options)
    server.put("replaced", "0.tar", tar_bytes([("a.txt", b"new")]))
    with pytest.raises(StorageError, match=r"0\.tar changed"):
        list(source)


def test_presigned_urls_need_no_credentials(server, data):
    if server.protocol != "s3":
        pytest.skip("the emulator signs nothing")
    urls = [server.presigned(data.name, f"counted/{shard:03}.tar") for shard in range(3)]
    assert keys(urls) == keys(data / "counted")


@pytest.mark.slow
def test_minio_refuses_wrong_credentials_without_showing_them(tmp_path, data):
    with Minio(tmp_path) as server, pytest.raises(StorageError, match="denied") as caught:
        Shards(server.upload(data) + "/counted/*.tar", storage_options=server.options | {"secret": "wrong-secret"})
    assert "wrong-secret" not in str(caught.value)


@pytest.mark.slow
def test_the_batches_are_the_same_when_minio_is_killed_and_restarted(tmp_path):
    write_kinds(data := tmp_path / "shards", samples=200)
    with Minio(tmp_path) as server:
        options = {"storage_options": server.options, "on_error": "skip", "limits": Limits(retry_seconds=90)}
        with loader_of(server.upload(data), workers=2, **options) as loader:
            batches = take(loader, 10)
            server.kill()
            (restart := threading.Timer(3, server.start)).start()
            try:
                batches += take(loader, 50)
            finally:
                restart.join()
            assert any(value for name, value in loader.stats().items() if name.endswith("/retries"))
    assert contents(batches) == run(data, 60, workers=2)


@pytest.mark.slow
def test_azure_reads_a_blob_that_is_stored_encoded_and_a_url_that_names_its_account(data):
    from azure.storage.blob import ContentSettings

    with Azurite() as server:
        server.make_bucket("encoded")
        stored = gzip.compress((data / "counted/000.tar").read_bytes())
        server.put("encoded", "in/0.tar", stored, content_settings=ContentSettings(content_encoding="gzip"))
        for url in "az://encoded/in", f"abfss://encoded@{server.account}.dfs.core.windows.net/in/*.tar":
            assert keys(url, storage_options=server.options) == keys(data / "counted/000.tar")
