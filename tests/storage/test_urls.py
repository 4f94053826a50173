"""URLs as fsspec and webdataset read them, options that take effect or say so, and advice that works."""

import os
import threading
import warnings

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

from streammix import Cache, IndexedShards, Limits, Shards
from streammix.errors import ConfigError, StorageError
from streammix.storage import backends
from tests.storage.mixes import run, write_kinds
from tests.storage.scripted import KEYS, S3, SHARD, Asked, Scripted, keys
from tests.support.bucket import Bucket
from tests.support.servers import SECRET, Ftp


@pytest.fixture
def shard(tmp_path, monkeypatch):
    (tmp_path / "é b").mkdir()
    (tmp_path / "é b/0.tar").write_bytes(SHARD)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "é b/0.tar"


@pytest.mark.parametrize("start", ["file://", "file:", "FILE://", "local://", "file://localhost", "file://this-host"])
def test_every_spelling_of_a_file_url_is_read(shard, start):
    encoded = shard.as_uri().removeprefix("file://")
    for path in str(shard), encoded, encoded.replace("0.tar", "*.tar"), encoded.replace("0.tar", "{0..0}.tar"):
        assert keys(start + path) == KEYS


def test_a_file_url_may_be_relative_or_hold_a_percent_sign_of_its_own(shard):
    assert keys("file:é b/0.tar") == keys("file://é b") == KEYS
    assert keys(f"file://{shard.rename(shard.with_name('a%20b.tar'))}") == KEYS


class Hosted(MemoryFileSystem):
    """Takes its host from the URL, as hdfs:// does."""

    protocol = "hosted"

    def __init__(self, host, port=0, **options):
        super().__init__(**options)
        self.store = {}
        self.pipe_file(f"/{host}-{port}.tar", SHARD)

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"]

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {name: value for name, value in infer_storage_options(path).items() if name in ("host", "port")}


def test_each_url_reaches_the_host_that_it_names():
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    assert keys(["hosted://a:1/a-1.tar", "hosted://b/b-0.tar"], index=False) == KEYS * 2


def test_a_synchronous_call_that_never_returns_is_given_up(monkeypatch):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    monkeypatch.setattr(Hosted, "info", lambda *_: released.wait())
    released = threading.Event()
    with pytest.raises(StorageError, match="stalled"):
        Shards("hosted://a/a-0.tar", limits=Limits(retry_seconds=0, stall_seconds=0.01))
    released.set()


@pytest.mark.slow
def test_ftp_gives_the_batches_of_the_disk_and_hides_its_password(tmp_path):
    write_kinds(tmp_path)
    with Ftp(tmp_path) as server:
        assert run(server.url, 6, workers=2) == run(tmp_path, 6, workers=2)
        assert SECRET not in repr(next(iter(Shards(f"{server.url}/counted"))))
        with pytest.raises(StorageError, match="denied"):
            Shards(server.url.replace(SECRET, "wrong"))


@pytest.mark.parametrize(
    "pattern", ["${SHARDS}/0.tar", "$SHARDS/*.tar", "${SHARDS}/{0..0}.tar", "http://${SERVER}/0.tar"]
)
def test_a_variable_is_named_and_the_advice_expands_it(shard, monkeypatch, pattern):
    with Scripted(Asked.send_shard) as server:
        monkeypatch.setenv("SHARDS", str(shard.parent))
        monkeypatch.setenv("SERVER", server.url.removeprefix("http://"))
        with pytest.raises(ConfigError, match=r"variables such as \$\{?S.*os.path.expandvars"):
            Shards(pattern)
        assert keys(os.path.expandvars(pattern)) == KEYS


def test_a_name_that_really_holds_a_dollar_is_read(shard):
    shard.rename(shard.with_name("${a}.tar"))
    with Bucket(shard.parent) as bucket:
        assert keys(shard.with_name("${a}.tar")) == keys(f"{bucket.url}/${{a}}.tar") == KEYS


def test_the_advice_for_folders_works_over_http_too(shard, tmp_path):
    with Bucket(tmp_path) as bucket:
        with pytest.raises(ConfigError, match="only in its sub-folders") as refusal:
            Shards(f"{bucket.url}/")
        assert keys(str(refusal.value).split("'")[1]) == keys(f"{bucket.url}/é b/*.tar") == KEYS
    with Scripted(lambda asked: asked.send_file() if asked.name == "/0.tar" else asked.send(403)) as server:
        with pytest.raises(StorageError, match="Without an index page, name the shards"):
            Shards(f"{server.url}/*.tar")
        assert keys(f"{server.url}/{{0..0}}.tar") == KEYS


def test_a_disks_fault_is_not_blamed_on_storage_options(shard):
    with pytest.raises(StorageError, match="Check the path, its permissions and the disk"):
        Shards(shard / "below-a-file.tar")


def test_the_limit_on_urls_holds_for_a_folder_too(shard):
    shard.with_name("1.tar").write_bytes(SHARD)
    with pytest.raises(ConfigError, match=r"raise Limits\(urls"):
        Shards(shard.parent, limits=Limits(urls=1))
    assert keys(shard.parent, limits=Limits(urls=2)) == KEYS * 2


@pytest.mark.parametrize("kind", [Shards, IndexedShards])
def test_storage_options_that_have_no_effect_are_named(shard, kind):
    with pytest.warns(UserWarning, match=r"\['anon'\] have no effect.*local") as caught:
        kind(shard, storage_options={"anon": True})
    assert caught[0].filename == __file__
    with S3() as server:
        with pytest.warns(UserWarning, match=r"\['default_block_size'\] have no effect"):
            kind("s3://bucket/data", storage_options=server.options | {"default_block_size": 5 << 20})
        with pytest.raises(StorageError, match=r"secert.*storage_options"):
            kind("s3://bucket/data", storage_options=server.options | {"secert": "a"})
        with warnings.catch_warnings(action="error", category=UserWarning):
            Shards([shard, "s3://bucket/data"], index=False, storage_options=server.options)


def test_a_cache_that_cannot_work_as_it_is_spelled_says_so(tmp_path, monkeypatch):
    for folder in "s3://bucket/cache", 5:
        with pytest.raises(ConfigError, match="cache's folder"):
            Cache(folder)
    with pytest.raises(ConfigError, match=r"not expanded.*os\.path\.expandvars"):
        Cache("${SCRATCH}/cache")
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    assert Cache(os.path.expandvars("${SCRATCH}/cache")).folder == f"{tmp_path}/cache"
    with pytest.warns(UserWarning, match="too small"):
        Cache(tmp_path, "1kB")


@pytest.mark.slow
def test_a_mounted_path_is_cached_too(tmp_path, monkeypatch):
    write_kinds(mount := tmp_path / "mount")
    expected, read, reads = run(mount, 40), backends.read_local, []
    assert run(mount, 40, cache=tmp_path / "cache") == expected
    monkeypatch.setattr(backends, "read_local", lambda file, *rest: reads.append(file.url) or read(file, *rest))
    assert run(mount, 40, cache=tmp_path / "cache") == expected
    assert not [url for url in reads if url.startswith(str(mount))]
