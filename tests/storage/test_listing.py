"""From what users type to files."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from streammix import Limits, Shards
from streammix.catalog.finding import find_shards
from streammix.errors import ConfigError, StorageError
from streammix.storage.store import Access, Store
from tests.support.bucket import Bucket
from tests.support.shards import tar_bytes

NAMES = ["a/0.tar", "a/1.tgz", "a/._0.tar", "a/notes.txt", "a/deep/2.tar", "b c/3 x.tar", ".hidden/4.tar", "5.tar"]


class Flaky(MemoryFileSystem):
    """Every other listing fails."""

    protocol = "flaky"
    store, pseudo_dirs, listings = {}, [""], []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("flaky://", "memory://"))

    def ls(self, path, **options):
        self.listings.append(path)
        if self.listings.count(path) % 2:
            raise ConnectionResetError
        return super().ls(path, **options)


@pytest.fixture
def tree(tmp_path):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(tar_bytes([("a.txt", name.encode())]))
        Flaky().pipe_file(f"/top/{name}", (tmp_path / name).read_bytes())
    return tmp_path


def found(urls, **options):
    return [sample["txt"].decode() for sample in Shards(urls, shuffle=False, index=False, **options)]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("a/deep", ["a/deep/2.tar"]),
        ("*/*.tar", ["a/0.tar", "b c/3 x.tar"]),
        ("**/*.tar", ["5.tar", "a/0.tar", "a/deep/2.tar", "b c/3 x.tar"]),
        ("{5,a/0}.tar", ["5.tar", "a/0.tar"]),
        ("a/?.t*", ["a/0.tar", "a/1.tgz"]),
    ],
)
def test_a_pattern_finds_the_same_on_a_disk_and_where_listings_fail(tree, pattern, names):
    assert found(f"{tree}/{pattern}") == found(f"file://{tree}/{pattern}") == found(f"flaky://top/{pattern}") == names


@pytest.mark.parametrize("fault", [503, "cut", "stall"])
def test_a_failed_http_listing_or_look_up_is_not_taken_for_nothing(tree, fault):
    with Bucket(tree, stall_seconds=600) as bucket:
        for pattern in "b c/3 *.tar", "b c/3 x.tar", "b c/":
            bucket.fail_next(1, fault)
            assert found(f"{bucket.url}/{pattern}", limits=Limits(stall_seconds=0.2)) == ["b c/3 x.tar"]


@pytest.mark.parametrize("name", ["a[1].tar", "a{1.tar", "a::b.tar"])
def test_an_existing_path_is_taken_as_it_is(tmp_path, name):
    (tmp_path / name).write_bytes(tar_bytes([("a.txt", b"here")]))
    assert found(tmp_path / name) == ["here"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{tree}/*.zip", r"\*\.zip matches no file"),
        ("{tree}/a/{{0..1}}.tar", r"a/1\.tar was not found"),
        ("{tree}/{{5,5}}.tar", "named 2 times"),
        ("{tree}/{{0..5.tar", "do not pair up"),
        ("{tree}/5.tar::{tree}/a/0.tar", "as a list"),
        ("pipe:aws s3 cp s3://data/{{0..9}}.tar -", r"no shell.*'s3://data/\{0\.\.9\}\.tar'"),
        ("s4://data/0.tar", "'s4' is not a protocol"),
        ("{tree}/\x1b[2J.tar", r"\\x1b\[2J"),
    ],
)
def test_a_wrong_pattern_is_refused_with_the_fix(tree, pattern, message):
    with pytest.raises((ConfigError, StorageError), match=message):
        Shards(pattern.format(tree=tree))


def test_a_missing_extra_is_named(monkeypatch):
    def missing(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(ConfigError, match=r"streammix\[azure\]"):
        Shards("az://data/0.tar")


def test_many_named_files_of_a_bucket_take_one_listing(tree, monkeypatch):
    for number in range(40):
        Flaky().pipe_file(f"/many/{number}.tar", b"x")
    monkeypatch.setattr(Flaky, "info", None)
    with Store(Access()) as store:
        assert len(find_shards("flaky://many/{0..39}.tar", store).files) == 40
