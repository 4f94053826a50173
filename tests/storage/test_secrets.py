"""Private data stays from the machine's other users, and a user's headers from other origins."""

import os
import stat

import aiohttp
import pytest

from streammix import IndexedShards
from streammix.storage import redirects
from tests.storage.scripted import KEYS, SHARD, Scripted, keys
from tests.support.shards import write_source


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home/.cache"))
    before = os.umask(0o022)
    yield tmp_path / "home"
    os.umask(before)


def folder_modes(top):
    return {stat.S_IMODE(path.stat().st_mode) for path in [top, *top.rglob("*")] if path.is_dir()}


def test_caches_copies_and_cached_indexes_are_the_owners_alone(home, tmp_path):
    write_source(tmp_path / "data", [5], compress="gz")
    assert IndexedShards(tmp_path / "data", cache=tmp_path / "new/cache")[3]
    with Scripted(lambda asked: asked.send(200, SHARD) if asked.name == "/0.tar" else asked.send(404)) as server:
        assert keys(f"{server.url}/0.tar") == KEYS
    assert {path.name for path in (home / ".cache/streammix").iterdir()} == {"index", "streammix-chunks-v1"}
    assert folder_modes(home) == folder_modes(tmp_path / "new") == {0o700}


def test_an_existing_folder_keeps_its_mode_and_a_published_index_is_for_all(home, tmp_path):
    write_source(tmp_path / "data", [5])
    (tmp_path / "open").mkdir()
    keys(tmp_path / "data", cache=tmp_path / "open", index=tmp_path / "index")
    assert stat.S_IMODE((tmp_path / "open").stat().st_mode) == 0o755
    assert folder_modes(tmp_path / "open/streammix-chunks-v1") == {0o700}
    assert folder_modes(tmp_path / "index") == {0o755}


def test_a_cache_that_a_group_may_write_to_is_shared_with_it(home, tmp_path):
    write_source(tmp_path / "data", [5])
    os.umask(0o002)
    (chunks := tmp_path / "team/streammix-chunks-v1").mkdir(0o770, parents=True)
    keys(tmp_path / "data", cache=tmp_path / "team")
    assert list(chunks.glob("*/*"))
    assert folder_modes(chunks) == {0o770}


async def own_session(**options):
    return aiohttp.ClientSession(headers={"X-Api-Key": "dummy"}, **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"headers": {"PRIVATE-TOKEN": "dummy"}},
        lambda: {"client_kwargs": {"headers": {"X-Api-Key": "dummy"}}},
        lambda: {"client_kwargs": {"cookies": {"session": "dummy"}}},
        lambda: {"client_kwargs": {"auth": aiohttp.BasicAuth("dummy", "")}},
        lambda: {"get_client": own_session},
    ],
    ids=["headers", "session's headers", "cookies", "login", "own session"],
)
def test_secrets_follow_a_redirect_only_within_their_origin(options):
    def has_secret(asked):
        return any("dummy" in value or value.startswith("Basic") for value in asked.headers.values())

    def portal_answers(asked):
        if not has_secret(asked):
            return asked.send(401)
        if asked.name.startswith("/old/"):
            return asked.send(302, Location=asked.path.replace("/old/", "/new/"))
        return asked.send(302, Location=mirror.url + asked.path)

    def mirror_answers(asked):
        arrived.append((has_secret(asked), asked.name.endswith("/") or "Range" in asked.headers))
        if asked.name.endswith("/"):
            return asked.send(200, b'<a href="0.tar">0.tar</a>', Content_Type="text/html")
        return asked.send_shard()

    arrived = []
    with Scripted(mirror_answers) as mirror, Scripted(portal_answers) as portal:
        assert keys(f"{portal.url}/old/*.tar", storage_options=options()) == KEYS
    assert set(arrived) == {(False, True)}


def test_an_upgrade_to_tls_on_the_same_host_keeps_them_and_a_downgrade_does_not():
    from yarl import URL

    with redirects.secrets_only_for("http://host/a"):
        assert not redirects._has_left_origin(URL("https://host/a"))
        assert redirects._has_left_origin(URL("https://host:8443/a"))
    with redirects.secrets_only_for("https://host/a"):
        assert redirects._has_left_origin(URL("http://host/a"))
