"""The token that a server has without STREAMMIX_TOKEN."""

import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from streammix import Limits, RemoteMix
from streammix.errors import ConfigError, StorageError
from streammix.service.access import server_token, user_token, user_token_file
from streammix.service.connection import Endpoint
from tests.service.serving import ask, make_mix, serving


@pytest.fixture(autouse=True)
def _no_token_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_only_the_owner_reads_from_a_server(folder, tmp_path, monkeypatch):
    with serving(make_mix(folder), token=server_token("127.0.0.1").token) as url:
        assert len(next(iter(RemoteMix(url)))["txt"]) == 8
        for path in "/v1/mix", "/v1/stream?batches=1", "/metrics":
            assert ask(url, path, Authorization="")[0] == ask(url, path, Authorization="Bearer ")[0] == 401
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
        with pytest.raises(StorageError, match="token is missing or wrong"):
            RemoteMix(url)


def test_all_who_start_together_get_one_lasting_and_private_token():
    together = threading.Barrier(8)

    def token(_):
        together.wait()
        return user_token()

    with ThreadPoolExecutor(8) as pool:
        [made] = set(pool.map(token, range(8)))
    file = user_token_file()
    assert server_token("localhost") == (made, file)
    assert list(file.parent.iterdir()) == [file]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]


def test_the_users_token_is_for_loopback_alone(monkeypatch):
    def sent_to(host):
        return Endpoint.of(f"http://{host}:1", None, Limits()).token  # it makes no request

    for host in "cpu-1.invalid", "localhost.invalid", "127.0.0.1.invalid", "192.0.2.1":
        assert sent_to(host) is None
    assert not user_token_file().exists()
    assert {sent_to(host) for host in ("LOCALHOST", "127.0.0.2", "[::1]")} == {user_token()}
    monkeypatch.setenv("STREAMMIX_TOKEN", "dummy")
    assert sent_to("localhost") == sent_to("cpu-1.invalid") == "dummy"
    assert server_token("localhost") == ("dummy", None)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda file: file.chmod(0o644), "other users have access"), (lambda file: file.write_text(""), "not hold")],
)
def test_an_exposed_or_empty_token_is_refused_and_deleting_it_helps(spoil, message):
    first = user_token()
    spoil(user_token_file())
    with pytest.raises(ConfigError, match=f"{message}.*Delete it"):
        user_token()
    user_token_file().unlink()
    assert user_token() != first


def test_a_home_that_cannot_hold_the_token_is_named(tmp_path):
    (tmp_path / "state").write_text("a file")
    with pytest.raises(ConfigError, match=r"cannot be kept in .*STREAMMIX_TOKEN"):
        user_token()
