import errno
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from streammix import Cache, Shards
from streammix.storage.cache import CHUNK, DiskCache
from streammix.storage.files import File
from tests.storage.mixes import contents, loader_of, run
from tests.support.runs import take

DATA = random.Random(0).randbytes(5 * CHUNK + 1000)

# Reads random ranges of six files through a cache that holds one of them.
READER = """
import random, sys
from streammix.settings import Cache
from streammix.storage.cache import DiskCache
cache, rng = DiskCache(Cache(sys.argv[1], "6MB")), random.Random(sys.argv[2])
files = {key * 4: random.Random(key).randbytes(4_500_000) for key in "abcdef"}
for _ in range(40):
    key, (start, stop) = rng.choice(list(files)), sorted(rng.sample(range(4_500_001), 2))
    assert cache.read(key, 4_500_000, start, stop, lambda a, b: files[key][a:b]) == files[key][start:stop]
"""

# Dies halfway through its first write of more than a few bytes.
KILLED = """
import os, pathlib, signal, sys
from streammix.settings import Cache
from streammix.storage.store import Access, Store
from streammix.catalog.shardset import ShardSet
write = pathlib.Path.write_bytes
def half(path, data):
    if len(data) < 20:
        return write(path, data)
    write(path, data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = half
ShardSet(sys.argv[1], Access.of(None, sys.argv[2] or None)).index()
"""


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_second_pass_makes_no_request_though_its_blocks_fall_to_other_lanes(bucket, tmp_path):
    with loader_of(bucket.url, workers=2, cache=tmp_path / "cache") as loader:
        batches = take(loader, 32)
        bucket.reset()
        batches += take(loader, 32)
    assert bucket.requests == 0
    assert contents(batches) == run(tmp_path, 64, workers=2)


def test_only_missing_chunks_are_fetched_and_the_least_used_are_evicted(tmp_path):
    cache, asked = DiskCache(Cache(tmp_path, 4 * CHUNK)), []

    def read(start, stop):
        asked.clear()
        got = cache.read("key", len(DATA), start, stop, lambda a, b: asked.append((a, b)) or DATA[a:b])
        assert got == DATA[start:stop]
        return [(a // CHUNK, -(-b // CHUNK)) for a, b in asked]

    assert read(CHUNK + 5, CHUNK + 9) == [(1, 2)]
    assert read(7, 4 * CHUNK - 7) == [(0, 1), (2, 4)]
    assert read(0, 1) == []
    assert read(len(DATA) - 1, len(DATA)) == [(5, 6)]
    assert (read(0, 1), read(CHUNK, CHUNK + 1)) == ([], [(1, 2)])


@pytest.mark.slow
def test_processes_share_a_cache_within_its_bound(tmp_path):
    readers = [subprocess.Popen([sys.executable, "-c", READER, tmp_path, str(seed)]) for seed in range(3)]
    assert [reader.wait() for reader in readers] == [0, 0, 0]
    assert 0 < stored_bytes(tmp_path) <= 6_000_000


@pytest.mark.slow
def test_a_full_disk_leaves_the_run_uncached(bucket, tmp_path, monkeypatch, caplog):
    expected, write = run(tmp_path), Path.write_bytes

    def full(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        assert run(bucket.url, cache=tmp_path / "cache") == expected
    assert "goes on uncached" in caplog.text and "index stays in memory" in caplog.text
    assert run(bucket.url, cache=tmp_path / "cache") == expected


@pytest.mark.slow
@pytest.mark.parametrize("writing", ["cache", "index"])
def test_nothing_that_a_killed_writer_left_is_read(bucket, tmp_path, writing):
    url, cache = f"{bucket.url}/counted", tmp_path / "cache"
    killed = subprocess.run([sys.executable, "-c", KILLED, url, cache if writing == "cache" else ""])
    assert killed.returncode == -signal.SIGKILL
    assert contents([Shards(url, cache=cache, index=True)]) == contents([Shards(tmp_path / "counted")])


def test_a_new_signature_finds_the_same_entry_but_another_file_does_not():
    def key(path, identity="same"):
        return File(f"https://host/{path}", 10_240, identity).key

    assert key("0.tar?X-Amz-Signature=1&X-Amz-Date=1") == key("0.tar?sv=2&se=2&sp=r&sig=2") == key("0.tar")
    others = ["0.tar", "0.tar?shard=1", "0.tar?shard=2", "0.tar?split=val", "get?token=1", "get?token=2"]
    assert len({*map(key, others), key("0.tar", "replaced")}) == 7
