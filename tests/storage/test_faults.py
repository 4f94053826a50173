"""Passing faults never change the batches. Lasting ones fail promptly, and show no secret."""

import gc
import json
import logging
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from streammix import Limits, Loader, Mix, Shards
from streammix.errors import StorageError
from streammix.sources.staged import source_of
from streammix.storage.arena import Arena
from streammix.storage.files import redact
from streammix.storage.store import Access, Store
from tests.storage.mixes import KINDS, contents, loader_of, run
from tests.support.bucket import Bucket
from tests.support.runs import take
from tests.support.shards import write_source
from tests.support.waiting import wait_until


def as_s3(bucket):
    return {"storage_options": {"endpoint_url": bucket.url, "key": "dummy", "secret": "dummy"}}


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_two_workers_give_the_same_batches_while_a_fifth_of_requests_fail(bucket, tmp_path, protocol):
    base, options = (bucket.url, {}) if protocol == "http" else ("s3:/", as_s3(bucket))
    bucket.set(fail_share=0.2)
    with loader_of(base, workers=2, on_error="skip", **options) as loader:
        assert contents(take(loader, 16)) == run(tmp_path, workers=2)
        stats = loader.stats()
    assert {request.fault for request in bucket.log} == {None, 503, 429, "reset", "cut"}
    assert stats["uncounted/retries"] > 0
    assert not any(stats[f"{name}/skipped"] for name in KINDS)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stall", "stall-body"])
def test_a_stall_is_retried(bucket, tmp_path, fault):
    bucket.set(fail_share=0.05, faults=[fault], stall_seconds=600)
    assert run(bucket.url, limits=Limits(stall_seconds=0.15)) == run(tmp_path)
    assert fault in {request.fault for request in bucket.log}


@pytest.mark.parametrize("into_buffer", [False, True], ids=["bytes", "buffer"])
@pytest.mark.parametrize("fault", ["stall", "stall-body"])
def test_a_straggler_is_raced_by_a_second_request(bucket, tmp_path, fault, into_buffer):
    buffer = Arena().allocate(5000) if into_buffer else None
    with Store(Access(limits=Limits(stall_seconds=600))) as store:
        file = store.stat(f"{bucket.url}/counted/000.tar")
        bucket.set(stall_seconds=600)
        bucket.fail_next(1, fault)
        got = store.view(file, 100, 5000, buffer)
    assert got == (tmp_path / "counted/000.tar").read_bytes()[100:5000]
    assert isinstance(got, memoryview if buffer else bytes)
    assert [request.fault for request in bucket.log[1:]] == [fault, None]


def test_a_compressed_stream_goes_on_from_where_it_broke(tmp_path):
    keys = write_source(tmp_path, [300], compress="gz", payload=(2000, 4000), name="a")
    with Bucket(tmp_path) as bucket:
        source = Shards(f"{bucket.url}/000.tar", index=False)
        loader = Loader(Mix([source], [10], steps_per_epoch=25, buffer="100kB", collate_fn=list))
        bucket.set(fail_share=0.5, faults=["cut"])
        bucket.reset()
        with loader:
            assert len({sample["__key__"] for batch in loader for sample in batch} & set(keys)) == 250
        reads = [request for request in bucket.log if request.range != "bytes=0-63"]  # which tells the compression
    starts = [int(request.range[6:].partition("-")[0]) for request in reads if request.fault is None]
    assert len(starts) < len(reads)
    assert len(starts) > 1 and len(set(starts)) == len(starts)


@pytest.mark.parametrize("lacks", ["head", "ranges", "etag"])
def test_a_plainer_server_gives_every_sample(bucket, tmp_path, lacks):
    bucket.set(**{lacks: False}, fail_share=0.1)
    for name, kind in KINDS.items():
        served = [sample["txt"] for sample in Shards(f"{bucket.url}/{name}/*.tar", **kind)]
        assert sorted(served) == sorted(sample["txt"] for sample in Shards(tmp_path / name))


def test_many_half_read_answers_do_not_exhaust_the_connections(tmp_path):
    with open(tmp_path / "large.tar", "wb") as file:
        file.truncate(50_000_000)
    with Bucket(tmp_path, ranges=False) as bucket, Store(Access()) as first, Store(Access()) as second:
        file = first.stat(f"{bucket.url}/large.tar")._replace(ranges=False)
        for size in range(1, 56):
            assert first.read(file, 0, size) == second.read(file, 0, size) == bytes(size)


@pytest.mark.parametrize(("status", "message"), [(403, "denied"), (404, "not found"), (503, "unreachable for 0.3 s")])
def test_a_lasting_fault_is_never_skipped_and_the_state_still_resumes(bucket, tmp_path, status, message):
    options, batches = {"on_error": "skip", "limits": Limits(retry_seconds=0.3)}, []
    with loader_of(bucket.url, **options) as loader:
        batches += take(loader, 2)
        bucket.set(status=status)
        with pytest.raises(StorageError, match=rf"^\w+: http://.*\.tar.*{message}"):
            for _ in range(100):
                batches += take(loader, 1)
        state = loader.state_dict()
    bucket.set(status=None)
    with loader_of(bucket.url, **options) as loader:
        loader.load_state_dict(state)
        assert contents(batches + take(loader, 5)) == run(tmp_path, len(batches) + 5)


LEAVES_IN_AN_OUTAGE = """
import sys, threading
from streammix import Limits, Shards, Mix, Loader

source = Shards(sys.argv[1], index=False, limits=Limits(retry_seconds=600))
loader = Loader(Mix([source], [4], steps_per_epoch=1000, buffer="100kB"))
batches = iter(loader)
next(batches)
print(flush=True)
input()
threading.Thread(target=list, args=[batches], daemon=True).start()
input()
"""


@pytest.mark.slow
def test_a_process_can_end_while_its_reads_are_being_retried(bucket):
    command = [sys.executable, "-c", LEAVES_IN_AN_OUTAGE, f"{bucket.url}/uncounted"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            process.stdout.readline()
            bucket.set(fail_share=1, faults=[503])
            process.stdin.write(b"\n")
            wait_until(lambda: any(request.fault for request in bucket.log))
            process.stdin.write(b"\n")
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_shard_replaced_by_one_of_the_same_size_is_named(bucket, tmp_path):
    with loader_of(bucket.url) as loader:
        take(loader, 1)
        os.utime(tmp_path / "uncounted/001.tar", (1, 1))
        with pytest.raises(StorageError, match=r"001\.tar changed while it was in use"):
            take(loader, 100)


@pytest.mark.slow
def test_the_parent_and_its_forked_workers_all_go_on_reading(bucket, tmp_path):
    source = Shards(f"{bucket.url}/uncounted", index=False)
    source.set_epoch(0)
    before = list(source)
    mix = Mix([source], [4], steps_per_epoch=4, collate_fn=list)
    with Loader(mix, num_workers=2, multiprocessing_context="fork", worker_init_fn=lambda _: gc.collect()) as loader:
        assert len(list(loader)) == 4
        assert list(source) == before
    assert list(source) == before


@pytest.mark.slow
def test_a_signed_url_is_sent_as_spelled_and_shown_nowhere(bucket, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    query = "X-Amz-Credential=a%2Fb&X-Amz-Signature=SECRET%2B%3D"
    base = bucket.url.replace("://", "://user:SECRET@")
    bucket.set(query=query)
    options = {"query": f"?{query}", "cache": tmp_path / "cache", "limits": Limits(retry_seconds=0.3)}
    with loader_of(base, **options) as loader:
        batches = take(loader, 3)
        shown = [repr(batches), json.dumps(loader.state_dict())]
    assert contents(batches) == run(tmp_path, 3)
    source = Shards(f"{base}/counted/000.tar?{query}", index=tmp_path / "index", limits=options["limits"])
    shown += repr(source), repr(source_of(source).data.shards.files)
    for fault in 503, 403, 400, "reset", "cut":
        bucket.set(fail_share=1, faults=[fault])
        with pytest.raises(StorageError) as caught:
            list(source)
        shown += *traceback.format_exception(caught.value), repr(pickle.dumps(caught.value))
    gc.collect()  # asyncio logs the errors of tasks that nobody asked for
    for folder in tmp_path / "index", tmp_path / "cache", Path(os.environ["XDG_CACHE_HOME"]):
        shown += [f"{path} {path.read_bytes()}" for path in folder.rglob("*") if path.is_file()]
    assert "Retrying" in caplog.text
    assert "SECRET" not in "".join(shown) + caplog.text


@pytest.mark.parametrize("url", ["https://host/it's.tar?sig=a'b", "https://token@host/it's.tar"])
def test_quotes_do_not_hide_a_secret_from_redaction(url):
    assert redact(f"{url} failed") == "https://host/it's.tar failed"


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_the_client_adds_no_retries_of_its_own_and_an_empty_range_no_request(bucket, protocol):
    base, options = (bucket.url, None) if protocol == "http" else ("s3:/", as_s3(bucket)["storage_options"])
    with Store(Access.of(options, limits=Limits(retry_seconds=0, stall_seconds=0.5))) as store:
        file = store.stat(f"{base}/counted/000.tar")
        bucket.set(stall_seconds=600)
        bucket.reset()
        assert store.read(file, 7, 7) == store.read(file, file.size, file.size + 9) == b""
        for fault in 503, "stall-body":
            bucket.fail_next(1, fault)
            with pytest.raises(StorageError, match="unreachable"):
                store.read(file, 0, 9000)
    assert bucket.requests == 2
