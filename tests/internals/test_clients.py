"""Each private name still does what we use it for."""

import subprocess
import sys

import fsspec
import pytest
from fsspec.asyn import get_loop, sync

from streammix.internals import clients
from tests.storage.scripted import S3, SHARD, Gcs

AT_EXIT = """
import threading
from streammix.internals.clients import before_threads_are_joined
exiting = threading.Event()
before_threads_are_joined(exiting.set)
threading.Thread(target=exiting.wait).start()
"""
URL = "s3://bucket/data/0.tar"


@pytest.fixture(scope="module")
def s3():
    with S3() as server:
        yield fsspec.filesystem("s3", use_listings_cache=False, **server.options)


def test_the_callback_comes_before_the_threads_are_joined():
    subprocess.run([sys.executable, "-c", AT_EXIT], check=True, timeout=60)


def test_the_event_loop_is_forgotten(monkeypatch):
    inherited = get_loop()
    monkeypatch.setattr("fsspec.asyn.loop", [inherited])
    monkeypatch.setattr("fsspec.asyn.iothread", [None])
    clients.forget_event_loop()
    fresh = get_loop()
    assert fresh is not inherited
    fresh.call_soon_threadsafe(fresh.stop)


def test_a_url_gives_its_options_and_its_path(s3):
    assert clients.options_in(fsspec.get_filesystem_class("ftp"), "ftp://host:21/a") == {"host": "host", "port": 21}
    assert clients.path_in(s3, URL) == "bucket/data/0.tar"


def test_the_coroutines_look_up_list_and_read(s3):
    assert sync(s3.loop, clients.info, s3, URL)["size"] == len(SHARD)
    assert [entry["size"] for entry in sync(s3.loop, clients.entries, s3, "s3://bucket/data")] == [len(SHARD)]
    assert sync(s3.loop, clients.read_range, s3, URL, 2, 9) == SHARD[2:9]


def test_s3s_answer_comes_with_its_identity(s3):
    answer = sync(s3.loop, clients.get_s3_object, s3, Bucket="bucket", Key="data/0.tar", Range="bytes=0-2")
    assert (answer["ETag"], sync(s3.loop, answer["Body"].read)) == ('"1"', SHARD[:3])


@pytest.mark.slow
def test_googles_look_up_is_one_request_and_ours_are_authorised_and_billed():
    from gcsfs.core import GCSFileSystem
    from google.oauth2.credentials import Credentials

    with Gcs() as server:
        fs = GCSFileSystem(**server.options | {"token": Credentials("dummy-token"), "requester_pays": "payer"})
        assert sync(fs.loop, clients.gcs_object_info, fs, "gs://bucket/data/0.tar")["generation"] == "1"
        assert len(server.log) == 1
    session, options = sync(fs.loop, clients.gcs_request, fs)
    assert session is fs.session
    assert (options["headers"]["authorization"], options["params"]) == ("Bearer dummy-token", {"userProject": "payer"})
