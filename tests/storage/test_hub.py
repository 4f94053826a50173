"""hf:// stays within the Hub's rate limits, and on the commit that was listed."""

import socket

import pytest

from streammix import Indexed, Limits, Shards
from streammix.errors import ConfigError, StorageError
from streammix.storage.store import Access, Store
from tests.storage.hub import TOKEN, Hub
from tests.storage.mixes import contents, loader_of, run, write_kinds
from tests.storage.scripted import KEYS, SHARD, Asked, keys, times
from tests.support.runs import take

SET = "hf://datasets/owner/set"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    write_kinds(tmp_path)
    files = {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in sorted(tmp_path.glob("*/*.tar"))}
    with Hub(files | {"é b/0.tar": SHARD}) as hub:
        yield hub


def on(wanted, hook):
    return lambda kind, asked: kind == wanted and hook(asked)


@pytest.mark.slow
def test_workers_make_no_api_call_and_each_resolves_a_file_once_at_most(hub, tmp_path):
    with loader_of(SET, workers=2, storage_options=hub.options) as loader:
        hub.calls.clear()
        hub.expire_addresses()
        assert contents(take(loader, 32)) == run(tmp_path, 32, workers=2)
    assert hub.calls["api"] == 0
    assert 9 <= hub.calls["resolve"] <= 2 * 9 < hub.calls["cdn"] / 5


@pytest.mark.slow
def test_expired_addresses_rate_limits_and_refused_connections_change_no_batch(hub, tmp_path, caplog):
    limit = times(1, lambda asked: asked.send(429, RateLimit='"resolvers";r=0;t=1'))
    with socket.socket() as deaf, loader_of(SET, storage_options=hub.options) as loader:
        deaf.bind(("127.0.0.1", 0))
        astray = times(3, lambda asked: asked.send(302, Location=f"http://127.0.0.1:{deaf.getsockname()[1]}/a"))
        hub.hook, batches = on("resolve", lambda asked: limit(asked) or astray(asked)), []
        for _ in range(4):
            hub.expire_addresses()
            batches += take(loader, 8)
    assert contents(batches) == run(tmp_path, 32)
    assert "asks for a pause" in caplog.text


@pytest.mark.parametrize(
    "pattern", ["counted", "counted/", "*counted/00[02].tar", "**/001.tar", "counted/{000..002}.tar"]
)
def test_patterns_match_as_on_a_disk(hub, tmp_path, pattern):
    assert keys(f"{SET}/{pattern}", storage_options=hub.options) == keys(f"{tmp_path}/{pattern}")


def test_revisions_odd_names_and_a_renamed_repository_are_found(hub):
    hub.commit({"0.tar": SHARD}, branch="refs/pr/7")
    commit = hub.branches["refs%2Fpr%2F7"]
    for url in f"{SET}@refs/pr/7", f"{SET}@refs%2Fpr%2F7/0.tar", f"{SET}@{commit}/", "hf://datasets/owner/renamed/é b":
        assert keys(url, storage_options=hub.options) == KEYS


def test_a_run_stays_on_its_commit_and_notices_a_change_once_that_is_gone(hub):
    source = Shards(f"{SET}/é b", index=False, shuffle=False, storage_options=hub.options)
    listed = hub.branches["main"]
    hub.commit({"é b/0.tar": SHARD.replace(b"000000", b"xxxxxx")})
    assert next(iter(source))["txt"] == b"000" * 1000
    del hub.commits[listed]  # as squashing the history does
    hub.expire_addresses()
    with pytest.raises(StorageError, match=r"0\.tar changed"):
        list(source)
    hub.commit({"é b/0.tar": SHARD})
    assert len(list(source)) == len(KEYS)


@pytest.mark.parametrize("fault", [Asked.stall, Asked.trickle])
def test_a_listing_that_stalls_is_retried_and_then_given_up(hub, fault):
    hub.hook = on("api", times(1, fault))
    assert keys(f"{SET}/é b", storage_options=hub.options, limits=Limits(stall_seconds=0.3)) == KEYS
    hub.hook = on("api", fault)
    with pytest.raises(StorageError, match="stayed unreachable"):
        Shards(SET, storage_options=hub.options, limits=Limits(stall_seconds=0.3, retry_seconds=0.1))


def test_a_new_login_is_used_in_a_running_store(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Store(Access({"endpoint": hub.hub.url})) as store:
        file = store.stat(f"{SET}/é b/0.tar")
        monkeypatch.setattr("tests.storage.hub.TOKEN", "hf_renewed")
        monkeypatch.setenv("HF_TOKEN", "hf_renewed")
        assert store.read(file, 3, 9) == SHARD[3:9]


def test_mistakes_are_named(hub, monkeypatch):
    with pytest.raises(StorageError, match=r"9\.tar was not found"):
        Shards(f"{SET}/counted/9.tar", storage_options=hub.options)
    with pytest.raises(StorageError, match="denied"):
        Shards(SET, storage_options=hub.options | {"token": False})
    with pytest.raises(ConfigError, match="hf://datasets/OWNER/NAME"):
        Shards("hf://datasets/set", storage_options=hub.options)
    with pytest.raises(ConfigError, match=r"\['revision'\]. Put the revision in the URL"):
        Shards(f"{SET}/counted", storage_options=hub.options | {"revision": "main"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        Shards(SET, storage_options=hub.options)


def test_fetch_makes_no_api_call_for_a_file_that_is_there(hub):
    source = Indexed([{"file": "é b/0.tar"}]).fetch("file", root=SET, storage_options=hub.options)
    hub.calls.clear()
    assert [row["file"]["bytes"] for row in source] == [SHARD]
    assert hub.calls["api"] == 0
    lost = Indexed([{"file": "lost"}], on_error="skip").fetch("file", root=SET, storage_options=hub.options)
    assert list(lost) == []
