"""Counting a tar of large members fetches little more than their headers, and finds what a full scan finds."""

import random
import tarfile

import pytest

from streammix.formats.bytewise import ByteFormat
from streammix.formats.tar.format import Tar
from streammix.storage.store import Access, Store
from tests.support.shards import sparse_tar, tar_bytes


def counted(path, count):
    with Store(Access()) as store:
        return count(Tar(), store, store.stat(str(path)), lambda _: None), store.fetched


def test_counting_four_videos_fetches_under_a_hundredth_of_them(tmp_path):
    members = [(f"{n}.{field}", size) for n in range(4) for field, size in [("json", 900), ("mp4", 100_000_000)]]
    contents, fetched = counted(sparse_tar(tmp_path / "videos.tar", members), Tar.count)
    assert contents.samples == 4
    assert fetched < 100_000


@pytest.mark.parametrize("dialect", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("damage", ["none", "cut", "zeroed", "joined"])
def test_hopping_gives_the_index_of_a_full_scan(tmp_path, dialect, damage):
    chance = random.Random(damage)
    names = [f"{'long' * chance.choice([1, 40])}{n}" for n in range(12)]
    sizes = [0, 700, 20_000, 150_000, 400_000]
    members = [(f"{name}.{field}", b"x" * chance.choice(sizes)) for name in names for field in "ab"]
    data = tar_bytes(members, dialect)
    middle = len(data) // 1024 * 512
    spoilt = {"none": data, "cut": data[:middle], "zeroed": data[:middle].ljust(len(data), b"\0"), "joined": data * 2}
    (tmp_path / "a.tar").write_bytes(spoilt[damage])

    hopped, fetched = counted(tmp_path / "a.tar", Tar.count)
    assert hopped == counted(tmp_path / "a.tar", ByteFormat.count)[0]
    assert hopped.samples
    assert hopped.problems or fetched < len(spoilt[damage])
