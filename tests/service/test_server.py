import io
import json
import random
import shutil
import socket
import subprocess
import threading
import time
from http.client import IncompleteRead
from urllib.parse import unquote

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from webdataset.tariterators import group_by_keys, tar_file_expander

from streammix import Loader, Mix, RemoteMix, Schedule, Shards, Stream
from streammix.errors import ConfigError, SampleError, StorageError
from streammix.service.access import user_token
from tests.service.serving import ask, cursors_in, make_mix, members, metric, opened, port_of, serving
from tests.support.runs import run_ranks, take
from tests.support.shards import tar_bytes
from tests.support.waiting import wait_until


def read_with_webdataset(tar):
    return list(group_by_keys(tar_file_expander([{"url": "served", "stream": io.BytesIO(tar)}])))


def test_webdataset_reads_a_lane_in_batch_order(folder):
    counts = Schedule({0: {"a": 5, "b": 3}, 4: {"a": 1, "b": 20}})
    batches, _ = run_ranks(lambda **ranks: make_mix(folder, counts, lanes=4, **ranks), 2, 24)
    with serving(make_mix(folder, counts)) as url:
        samples = read_with_webdataset(ask(url, "/v1/stream?lane=3&lanes=4&world_size=2&batches=12")[1])
    assert len({sample["__key__"] for sample in samples}) == len(samples)  # though "b" has repeated
    assert [(one["__key__"].split("-", 2)[2], one["mix_source"].decode(), one["txt"]) for one in samples] == [
        (one["__key__"], one["__source__"], one["txt"]) for batch in batches[3::4] for one in batch
    ]


def test_a_key_on_the_wire_is_never_a_path(tmp_path):
    keys = ["../../up", "/root", "d.1/é", *("k" * size for size in (73, 74, 75, 963, 964, 965, 966))]
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{key}.txt", b"x") for key in keys]))
    with serving(Mix([Shards(tmp_path / "0.tar")], [len(keys)])) as url:
        samples = read_with_webdataset(ask(url, "/v1/stream?batches=1")[1])
    assert not any("/" in sample["__key__"] for sample in samples)
    assert sorted(unquote(sample["__key__"].split("-", 2)[2]) for sample in samples) == sorted(keys)


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("tar")), reason="needs curl and tar")
def test_curl_and_tar_list_a_stream_that_shards_can_read_too(url, tmp_path):
    saved = tmp_path / "lane.tar"
    curl = ["curl", "-sSf", "--noproxy", "*", "-K", "-", "-o", saved, f"{url}/v1/stream?batches=2"]
    subprocess.run(curl, input=f"oauth2-bearer = {user_token()}\n", text=True, check=True)
    names = subprocess.run(["tar", "tf", saved], capture_output=True, text=True, check=True).stdout.split()
    assert sum(name.endswith(".mix_source") for name in names) == len(list(Shards(saved))) == 16
    assert names[-1] == "__cursor__/000000001"


def test_a_batch_far_larger_than_the_sockets_buffer_arrives_whole_over_either_http_version(tmp_path):
    written = {f"{number:04d}": random.Random(number).randbytes(20_000 + number) for number in range(700)}
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{key}.bin", data) for key, data in written.items()]))
    with serving(Mix([Shards(tmp_path / "0.tar")], [len(written)])) as url:
        chunked = ask(url, "/v1/stream?batches=1")[1]
        with socket.create_connection(("127.0.0.1", port_of(url)), 60) as old, old.makefile("rb") as answer:
            old.sendall(f"GET /v1/stream?batches=1 HTTP/1.0\r\nAuthorization: Bearer {user_token()}\r\n\r\n".encode())
            plain = answer.read().partition(b"\r\n\r\n")[2]
    for tar in chunked, plain:
        assert {sample["__key__"][-4:]: sample["bin"] for sample in read_with_webdataset(tar)} == written


def test_a_cursor_goes_on_by_get_and_by_post(url):
    whole = ask(url, "/v1/stream?lane=1&lanes=2&batches=20")[1]
    cursor = cursors_in(whole)[11]
    by_get = ask(url, f"/v1/stream?lane=1&lanes=2&batches=8&cursor={cursor.decode()}")[1]
    by_post = ask(url, "/v1/stream?batches=8", cursor + b"\r\n")[1]
    assert read_with_webdataset(by_get) == read_with_webdataset(by_post) == read_with_webdataset(whole)[12 * 8 :]
    assert ask(url, "/v1/stream?lane=0&batches=1", cursor)[0] == 400


def test_the_mix_is_described_without_its_paths(folder, url):
    text = ask(url, "/v1/mix")[1].decode()
    described = json.loads(text)
    assert (described["format"], described["steps_per_epoch"]) == (3, 10)
    assert described["counts"] == {"0": {"a": 5, "b": 3}}
    assert folder.name not in text


def test_the_metrics_count_what_was_sent(url):
    tar = ask(url, "/v1/stream?batches=3")[1]
    ask(url, "/v1/stream?lane=x")
    families = text_string_to_metric_families(ask(url, "/metrics")[1].decode())
    figures = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert figures["streammix_samples_total", "a"] == 15
    assert figures["streammix_sent_bytes_total",] == len(tar)
    assert figures["streammix_refused_requests_total", "400"] == 1


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("lane=-1", "whole number"),
        ("batches=" + "9" * 5000, "whole number"),
        ("lane=2&lanes=2", "below lanes"),
        ("lanes=0", "from 1 to 16"),
        ("lanes=17", "from 1 to 16"),
        ("lanes=3&world_size=2", "multiple of world_size"),
        ("lanes=3&world_size=0", "multiple of world_size"),
        ("urls=other.tar", "no parameter 'urls'"),
        ("cursor=%ff%1b", "does not begin a cursor"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_request_is_told_why(url, query, message):
    status, answer = ask(url, f"/v1/stream?{query}")
    assert status == 400
    assert message in answer


def test_an_overlong_request_is_refused_and_not_logged(url, caplog):
    assert ask(url, "/v1/stream?cursor=" + "a" * 40_000)[0] == 400
    assert ask(url, "/v1/mix", Authorization="Bearer " + "dummy" * 10_000)[0] == 400
    assert not caplog.text


def test_a_token_guards_all_but_the_health_check(folder, monkeypatch):
    with serving(make_mix(folder), token="dummy") as url:
        assert ask(url, "/healthz") == (200, b"ok\n")
        for path in ("/v1/mix", "/v1/stream?batches=1", "/metrics"):
            assert ask(url, path)[0] == ask(url, path, Authorization="Bearer dummé")[0] == 401
            assert ask(url, path, Authorization="bearer dummy")[0] == 200
        assert ask(url, "/v1/batches", b"")[0] == 401
        with pytest.raises(StorageError, match="token is missing or wrong"):
            RemoteMix(url, token="other")
        monkeypatch.setenv("STREAMMIX_TOKEN", "dummy\n")
        mix = RemoteMix(url)
        assert len(next(iter(mix))["txt"]) == 8
        assert "dummy" not in repr(vars(mix))


@pytest.mark.parametrize("caps", [{"streams": 2}, {"memory": 10_000_000}])
def test_a_full_server_says_when_to_come_back(folder, caps):
    with serving(make_mix(folder), **caps) as url:
        with opened(url, "/v1/stream") as first, opened(url, "/v1/stream") as second:
            assert first.status == second.status == 200
            with opened(url, "/v1/stream") as third:
                assert (third.status, third.headers["Retry-After"]) == (503, "1")
            assert ask(url, "/healthz")[0] == 200
        wait_until(lambda: ask(url, "/v1/stream?batches=1")[0] == 200)


def test_a_client_that_does_not_read_holds_the_server_back(url):
    with opened(url, "/v1/stream"):
        sent = [-1, 0]
        wait_until(lambda: time.sleep(0.3) or sent.append(metric(url, "sent_bytes_total")) or sent[-1] == sent[-2])
        assert 0 < sent[-1] < 50_000_000  # what the kernel's buffers hold
        assert metric(url, "open_streams") == 1


def test_an_idle_client_loses_its_place_but_no_batch(folder):
    local = make_mix(folder, stage=lambda source: source.map(lambda one: one | {"filler": bytes(50_000)}))
    with serving(local, idle_seconds=0.2) as url, Loader(RemoteMix(url, collate_fn=list)) as loader:
        got = take(loader, 1)
        wait_until(lambda: metric(url, "open_streams") == 0)
        while not metric(url, "open_streams"):
            got += take(loader, 1)
    assert got == take(Loader(local), len(got))


def test_a_stream_keeps_its_place_until_its_stage_has_returned(folder):
    gate = threading.Event()
    gate.set()
    with serving(make_mix(folder, stage=lambda source: source.select(lambda _: gate.wait(60))), streams=1) as url:
        gate.clear()
        with opened(url, "/v1/stream") as waiting:
            assert waiting.read(8) == b"__wait__"
        assert ask(url, "/healthz")[0] == 200
        assert ask(url, "/v1/stream?batches=1")[0] == 503
        gate.set()
        wait_until(lambda: metric(url, "open_streams") == 0)


def test_a_stream_that_fails_does_not_look_whole(folder):
    calls = iter(range(8 + 20))  # the trial batch, and two and a half more
    with serving(make_mix(folder, stage=lambda source: source.select(lambda _: next(calls) + 1))) as url:
        with pytest.raises(IncompleteRead) as cut:
            ask(url, "/v1/stream?batches=5")
        *_, (before, _), (name, failure) = members(cut.value.partial)
        assert (before, name, json.loads(failure)["error"]) == ("__cursor__/000000001", "__error__", "SampleError")
        assert ask(url, "/v1/stream")[0] == 500


@pytest.mark.parametrize(
    ("value", "message"),
    [(Image.new("L", (1, 1)), "type Image"), ([{1, 2}], "type set"), ({1: 2}, "keys are not all text")],
)
def test_what_would_need_pickle_is_refused_at_start_up(folder, value, message):
    mix = make_mix(folder, stage=lambda source: source.map(lambda sample: sample | {"x": value}))
    with pytest.raises(SampleError, match=f"a: sample a-.* cannot be sent .*{message}.*transform="), serving(mix):
        pass


def test_what_cannot_be_served_is_refused_at_start_up(folder, url):
    streamed = Mix([Stream(lambda: range(9), split=True)], [1], steps_per_epoch=1)
    for server, message in [
        (serving(streamed), "'0' is a Stream"),
        (serving(make_mix(folder), memory=1000), "Raise --max-memory"),
        (serving(make_mix(folder, lanes=32)), "--max-lanes"),
        (serving(make_mix(folder), port=port_of(url)), "Cannot listen"),
    ]:
        with pytest.raises(ConfigError, match=message), server:
            pass
