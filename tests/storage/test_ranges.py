"""What a server does by chance has no say in the plan, and one that never honours ranges still serves."""

import random

import pytest

from streammix import Cache, Loader, Mix, Shards
from streammix.errors import StorageError
from streammix.storage import copies
from streammix.storage.cache import DiskCache
from streammix.storage.store import Access, Store
from tests.storage.mixes import KINDS, contents, loader_of, run, write_kinds
from tests.storage.scripted import SHARD, Scripted, times
from tests.support.bucket import Bucket
from tests.support.runs import stored, take
from tests.support.shards import write_source
from tests.support.states import opened

TAGS = {"ETag": '"1"', "Last_Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}


def unsized(asked, data, cut=False):
    asked.send_head(200, Connection="close")
    asked.wfile.write(data[: len(data) // 2] if cut else data)


CHANCES = {
    "whole": lambda asked, data: asked.send(200, data, **TAGS),
    "whole, without its ETag": lambda asked, data: asked.send(200, data, Last_Modified=TAGS["Last_Modified"]),
    "whole, of no stated length": unsized,
    "cut, of no stated length": lambda asked, data: unsized(asked, data, cut=True),
    "range of no stated total": lambda asked, data: asked.send(206, data[:1], Content_Range="bytes 0-0/*"),
    "redirect to a path like a folder's": lambda asked, data: asked.send(307, Location=f"/mirror{asked.path}/?a=1"),
    "page": lambda asked, data: asked.send(200, b"<html>Busy</html>", Content_Type="text/html"),
    "accepted": lambda asked, data: asked.send(202),
    "unavailable": lambda asked, data: asked.send(503),
}


def rank_of(base, rank):
    sources = {name: Shards(f"{base}/{name}/{{000..002}}.tar", **kind) for name, kind in KINDS.items()}
    mix = Mix(sources, [8, 4, 4], steps_per_epoch=5, buffer="600kB", collate_fn=list, rank=rank, world_size=2)
    with Loader(mix) as loader:
        return contents(take(loader, 8)), stored(loader.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("chance", CHANCES)
def test_a_rank_plans_and_serves_as_on_a_disk_whatever_it_met(tmp_path, chance):
    write_kinds(tmp_path)
    seen, rng = set(), random.Random(0)

    def answer(asked):
        path = tmp_path / asked.name.removeprefix("/mirror").strip("/")
        if not path.is_file():
            return asked.send(404)
        is_first, later = path not in seen, asked.headers.get("Range", "bytes=0-0") != "bytes=0-0"
        seen.add(path)
        if not asked.query and (is_first or (later and rng.random() < 0.2)):
            return CHANCES[chance](asked, path.read_bytes())
        return asked.send_file(path.read_bytes(), **TAGS)

    with Scripted(answer) as server:
        assert rank_of(server.url, 1) == rank_of(tmp_path, 1)


@pytest.mark.parametrize("from_when", ["listing", "later"])
def test_ranges_may_come_or_go_for_good_after_the_listing(bucket, tmp_path, from_when):
    bucket.set(ranges=from_when == "later")
    with loader_of(bucket.url) as loader:
        bucket.set(ranges=from_when == "listing")
        assert contents(take(loader, 16)) == run(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("index", [True, False])
def test_a_server_that_never_honours_ranges_sends_each_byte_a_few_times_in_all(tmp_path, index):
    write_source(tmp_path / "a", [150] * 3, payload=(8000, 12_000))

    def batches(base):
        mix = Mix(
            [Shards(f"{base}/a/{{000..002}}.tar", index=index)], [50], steps_per_epoch=27, buffer="1MB", collate_fn=list
        )
        with Loader(mix, num_workers=2) as loader:
            return contents(loader)

    with Bucket(tmp_path, ranges=False) as bucket:
        assert batches(bucket.url) == batches(tmp_path)
        # A look-up's answer, which is dropped, the count's one read, and the copy.
        assert bucket.bytes_sent <= (2 + index) * sum(path.stat().st_size for path in tmp_path.glob("a/*.tar"))


def test_a_copy_that_cannot_be_kept_is_told_and_the_run_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(DiskCache, "put", lambda *_: False)
    with Scripted(lambda asked: asked.send(200, SHARD)) as server, Store(Access()) as store:
        file = store.stat(f"{server.url}/0.tar")
        assert [store.read(file, at, at + 9) for at in (9000, 5)] == [SHARD[9000:9009], SHARD[5:14]]
    assert "fetched again" in caplog.text and "cache=" in caplog.text


def test_a_roomy_cache_holds_the_copies(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    data, access = SHARD * 6, Access(cache=Cache(tmp_path / "given", "8GB"))
    with Scripted(lambda asked: asked.send(200, data, **TAGS)) as server, Store(access) as store:
        assert store.read(store.stat(f"{server.url}/0.tar"), 5, 14) == data[5:14]
    assert [path.name for path in tmp_path.iterdir()] == ["given"]


@pytest.mark.parametrize("cached", [False, True])
def test_a_copy_that_has_no_identity_is_not_served_to_a_later_run(monkeypatch, tmp_path, cached):
    with Scripted(None) as server:
        for data in b"a" * 5000, b"b" * 5000:
            monkeypatch.setattr("streammix.storage.files._THIS_RUN", repr(data[0]))
            server.answer = lambda asked, data=data: asked.send_file(data) if cached else asked.send(200, data)
            with Store(Access.of(None, tmp_path if cached else None)) as store:
                assert store.read(store.stat(f"{server.url}/0.tar"), 5, 14) == data[5:14]


class TestASourceTooLargeToCopy:
    @pytest.fixture(autouse=True)
    def _all_are(self, monkeypatch):
        monkeypatch.setattr(copies, "LARGEST_SOURCE", 0)

    def test_it_is_read_front_to_back_and_its_state_goes_on_under_either_plan(self, bucket, monkeypatch):
        bucket.set(ranges=False)
        with loader_of(bucket.url) as loader:
            take(loader, 7)
            state, expected = stored(loader.state_dict()), contents(take(loader, 9))
        assert not any(source["layout"]["block"] for source in opened(state)["sources"].values())
        monkeypatch.setattr(copies, "LARGEST_SOURCE", 10**9)
        for ranges in False, True:
            bucket.set(ranges=ranges)
            with loader_of(bucket.url) as loader:
                loader.load_state_dict(state)
                assert contents(take(loader, 9)) == expected

    def test_a_cold_cache_is_not_taken_for_such_a_server(self):
        cold = times(2, lambda asked: asked.send(200, SHARD))
        with Scripted(lambda asked: cold(asked) or asked.send_shard()) as server:
            mix = Mix([Shards(f"{server.url}/0.tar", index=False)], [4], steps_per_epoch=1)
            assert opened(Loader(mix).state_dict())["sources"]["0"]["layout"]["block"]

    def test_a_server_that_proves_to_honour_ranges_after_all_stops_the_run(self, bucket):
        bucket.set(ranges=False)
        source = Shards(f"{bucket.url}/uncounted", index=False)
        bucket.set(ranges=True)
        with pytest.raises(StorageError, match="Start all ranks again"):
            list(source)
