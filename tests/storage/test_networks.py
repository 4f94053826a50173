"""Proxies, redirects, certificates, rate limits and odd answers, as they are met on the way to a store."""

import os
import ssl
import subprocess
import sys
import time
from base64 import b64encode
from email.utils import formatdate

import pytest
import trustme

from streammix import Limits, Loader, RemoteMix, Shards
from streammix.errors import ConfigError, ShardError, StorageError
from streammix.storage.faults import StatusError, pause_asked
from streammix.storage.proxies import proxy_for
from tests.service.serving import make_mix, port_of, serving
from tests.storage.scripted import KEYS, S3, SHARD, Asked, Gcs, Scripted, as_proxy, is_read, keys, times
from tests.support.runs import keys_of, take
from tests.support.shards import write_source

LOGIN = "Basic " + b64encode(b"me:SECRET@").decode()
TOKEN = "a-token-that-is-long-enough"
STORES = {
    "http": lambda hook: Scripted(lambda asked: hook(asked) or asked.send_shard()),
    "s3": S3,
    "gs": Gcs,
}
EACH_STORE = pytest.mark.parametrize("kind", ["http", "s3", pytest.param("gs", marks=pytest.mark.slow)])


def keys_in(kind, server, **options):
    if kind == "http":
        return keys(f"{server.url}/0.tar", index=False, **options)
    return keys(f"{kind}://bucket/data/*.tar", index=False, storage_options=server.options, **options)


@pytest.fixture
def set_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def set_proxy(proxy, password="SECRET%40"):
        for name in "http_proxy", "https_proxy":
            monkeypatch.setenv(name, proxy.url.replace("://", f"://me:{password}@"))

    return set_proxy


@EACH_STORE
def test_the_environments_proxy_is_used_unless_no_proxy_names_the_host(kind, set_proxy, monkeypatch):
    with STORES[kind](lambda asked: False) as server, Scripted(as_proxy(server.server_port, LOGIN)) as proxy:
        set_proxy(proxy)
        assert keys_in(kind, server) == KEYS
        assert len(proxy.log) == len(server.log)
        proxy.log.clear()
        monkeypatch.setenv("no_proxy", "other.invalid,127.0.0.1")
        assert keys_in(kind, server) == KEYS
        assert not proxy.log


def test_a_proxy_that_refuses_is_named_without_its_password(set_proxy):
    with Scripted(Asked.send_shard) as server, Scripted(as_proxy(server.server_port, LOGIN)) as proxy:
        set_proxy(proxy, "SECRET")
        for url in server.url, server.url.replace("http", "https"):
            with pytest.raises(StorageError, match=r"through the proxy.*no_proxy") as caught:
                Shards(f"{url}/0.tar")
            assert "SECRET" not in str(caught.value)


def test_proxies_are_read_as_curl_reads_them():
    proxies = {
        "http": "proxy.invalid:3128",
        "https": "socks5://proxy.invalid",
        "no": "in.invalid, 10.0.0.0/8,b.invalid:81",
    }
    assert (
        proxy_for("http://a.invalid/0.tar", proxies)
        == proxy_for("http://b.invalid/", proxies)
        == "http://proxy.invalid:3128"
    )
    assert not any(proxy_for(f"https://{host}/", proxies) for host in ("a.in.invalid", "10.1.2.3", "b.invalid:81"))
    with pytest.raises(ConfigError, match=r"add a\.invalid to no_proxy"):
        proxy_for("https://a.invalid/", proxies)


def test_a_remote_mix_goes_by_the_proxy_except_to_this_machine(tmp_path, set_proxy):
    for name in "ab":
        write_source(tmp_path / name, [20])
    with serving(make_mix(tmp_path), token=TOKEN) as url, Scripted(as_proxy(port_of(url), LOGIN)) as proxy:
        set_proxy(proxy)
        with Loader(RemoteMix(url, token=TOKEN, collate_fn=list)) as loader:
            expected = keys_of(take(loader, 2))
        assert not proxy.log
        # A name of this machine that is not taken for one.
        with Loader(RemoteMix(url.replace("127.0.0.1", "[::ffff:127.0.0.1]"), token=TOKEN, collate_fn=list)) as loader:
            assert keys_of(take(loader, 2)) == expected
        assert len(proxy.log) == 2


@pytest.mark.parametrize(
    "location", ["/cdn/0.tar?name=a%3B+b*%3D%27c%27&key=d%2Fe%3Af~", "cdn/%7E/0.tar?a=%41", "/cdn/é b.tar"]
)
def test_a_redirect_is_followed_as_it_is_spelled(location):
    def answer(asked):
        if asked.path == "/0.tar":
            return asked.send(302, Location=location.encode().decode("latin-1"))
        return asked.send_file() if asked.path == sent else asked.send(403)

    sent = "/" + location.lstrip("/").replace("é ", "%C3%A9%20")
    with Scripted(answer) as server:
        assert keys(f"{server.url}/0.tar") == KEYS


@pytest.mark.slow
@EACH_STORE
def test_a_pause_that_the_server_asks_for_is_kept_outside_the_budget(kind, caplog):
    moments = []
    refuse = times(1, lambda asked: asked.send(429, Retry_After=1), is_read)
    with STORES[kind](lambda asked: (is_read(asked) and moments.append(time.monotonic())) or refuse(asked)) as server:
        assert keys_in(kind, server, limits=Limits(retry_seconds=0)) == KEYS
    assert moments[1] - moments[0] >= 1
    assert "asks for a pause. Waiting 1 s" in caplog.text


def test_a_pause_past_the_cap_fails_at_once_and_a_longer_budget_raises_the_cap(monkeypatch):
    monkeypatch.setattr("streammix.storage.retries.LONGEST_WAIT", 0.1)
    with STORES["http"](times(2, lambda asked: asked.send(503, Retry_After=0.3))) as server:
        with pytest.raises(StorageError, match=r"rate limit.*retry_seconds"):
            keys_in("http", server, limits=Limits(retry_seconds=0))
        assert keys_in("http", server, limits=Limits(retry_seconds=60)) == KEYS


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (503, {"Retry-After": formatdate(2e9 + 7, usegmt=True), "Date": formatdate(2e9, usegmt=True)}, 7),
        (403, {"retry-after": "7"}, 7),
        (429, {"RateLimit": '"day";r=90;t=5000, "resolvers";r=0;t=7'}, 7),
        (429, {"RateLimit": "limit=10, remaining=0, reset=7"}, 7),
        (429, {"RateLimit-Reset": "7"}, 7),
        (429, {"X-RateLimit-Reset": "2000000007", "Date": formatdate(2e9, usegmt=True)}, 7),
        (500, {"RateLimit": '"api";r=499;t=300'}, 0),
        (404, {"Retry-After": "7"}, 0),
        (429, {"Retry-After": "soon"}, 0),
        (429, {"Retry-After": "-7"}, 0),
    ],
)
def test_each_spelling_of_a_pause_is_understood(status, headers, seconds):
    assert pause_asked(StatusError(status, headers)) == seconds


@EACH_STORE
@pytest.mark.parametrize(
    "reshape",
    [lambda start, stop: (start, min(stop, start + 30_001)), lambda start, stop: (start // 5000 * 5000, len(SHARD))],
    ids=["shorter", "wider"],
)
def test_another_range_than_the_one_asked_for_is_made_use_of(kind, reshape):
    with STORES[kind](lambda asked: is_read(asked) and asked.send_file(reshape=reshape)) as server:
        assert keys_in(kind, server, limits=Limits(retry_seconds=0)) == KEYS


@pytest.mark.parametrize(
    "missing",
    [
        lambda asked: asked.send(400),
        lambda asked: asked.send(500),
        lambda asked: asked.send(200, b"\n<html>Nothing here</html>", Content_Type="text/html"),
        lambda asked: asked.send(200, {"error": "not found", "at": time.time()}),
        lambda asked: asked.send_file(b"Not found"),
        lambda asked: asked.send(302, Location=asked.path),
    ],
)
def test_an_index_that_nobody_asked_for_is_absent_however_the_host_says_so(missing):
    with Scripted(lambda asked: asked.send_file() if asked.name == "/0.tar" else missing(asked)) as server:
        options = {"limits": Limits(retry_seconds=0.1)}
        assert keys(f"{server.url}/0.tar", **options) == KEYS
        with pytest.raises((ShardError, StorageError)):
            keys(f"{server.url}/0.tar", index=f"{server.url}/index", **options)


def test_a_page_in_place_of_a_shard_is_named_but_a_shard_that_is_called_a_page_is_read():
    with Scripted(lambda asked: asked.send(200, b"<html>Log in</html>", Content_Type="text/html")) as server:
        with pytest.raises(StorageError, match="gives a web page"):
            Shards(f"{server.url}/0.tar")
        server.answer = lambda asked: asked.send_shard(Content_Type="text/html")
        assert keys(f"{server.url}/0.tar") == KEYS


@pytest.mark.slow
@EACH_STORE
def test_a_body_that_trickles_is_retried_and_then_given_up(kind):
    with STORES[kind](times(1, Asked.trickle, is_read)) as server:
        assert keys_in(kind, server, limits=Limits(stall_seconds=0.3)) == KEYS
    with (
        STORES[kind](lambda asked: is_read(asked) and asked.trickle()) as server,
        pytest.raises(StorageError, match="trickle"),
    ):
        keys_in(kind, server, limits=Limits(stall_seconds=0.3, retry_seconds=0.1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "gs"])
@pytest.mark.parametrize("fault", [Asked.stall, Asked.trickle])
def test_a_listing_that_stalls_is_retried_and_then_given_up(kind, fault):
    with STORES[kind](times(1, fault)) as server:
        assert keys_in(kind, server, limits=Limits(stall_seconds=0.3)) == KEYS
    with STORES[kind](fault) as server, pytest.raises(StorageError, match="stayed unreachable"):
        keys_in(kind, server, limits=Limits(stall_seconds=0.3, retry_seconds=0.1))


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    return context


@pytest.mark.parametrize(("kind", "variable"), [("http", "SSL_CERT_FILE"), ("s3", "AWS_CA_BUNDLE")])
def test_a_bad_certificate_fails_at_once(tls, kind, variable):
    with S3(tls=tls) as server, pytest.raises(StorageError, match=f"cannot be trusted.*{variable}"):
        keys_in(kind, server, limits=Limits(retry_seconds=10**6))


OVER_TLS = """
import sys
from streammix import Loader, Mix, Shards
s3 = {"endpoint_url": sys.argv[1], "key": "dummy", "secret": "dummy"}
sources = [Shards(f"{sys.argv[1]}/0.tar", index=False), Shards("s3://bucket/data", storage_options=s3)]
batches = Loader(Mix(sources, [3, 3], steps_per_epoch=20), num_workers=2)
print(*sorted({key for batch in batches for key in batch["__key__"]}))
"""


@pytest.mark.slow
def test_workers_read_over_https_through_a_proxy_once_the_authority_is_named(tls, tmp_path, set_proxy):
    with S3(tls=tls) as server, Scripted(as_proxy(server.server_port, LOGIN)) as proxy:
        set_proxy(proxy)
        trust = dict.fromkeys(["SSL_CERT_FILE", "AWS_CA_BUNDLE"], str(tmp_path / "authority.pem"))
        printed = subprocess.check_output(
            [sys.executable, "-c", OVER_TLS, server.url], env=os.environ | trust, text=True
        )
    assert printed.split() == KEYS
    assert set(proxy.log) == {f"127.0.0.1:{server.server_port}"}
