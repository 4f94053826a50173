"""Replicas under a real torchrun, on Ray, and behind nginx."""

import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
import torch
import trustme

from streammix import Limits, Loader, RemoteMix
from streammix.errors import StorageError
from tests.examples.trainers.launch import ROOT, run, torchrun
from tests.service.job import PAUSES
from tests.service.serving import make_mix, metric, port_of, remote, serve_command, serving
from tests.support.runs import take
from tests.support.servers import require
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_a_job_ends_with_the_local_weights_though_a_worker_and_then_a_replica_are_killed(tmp_path):
    words = "tests.service.job:mix", "--workers", 2
    with (
        serve_command(*words, cwd=ROOT) as (first, first_url),
        serve_command(*words, cwd=ROOT) as (_, second_url),
        ThreadPoolExecutor() as pool,
    ):
        command = [*torchrun(2), "-m", "tests.service.job", tmp_path, first_url, second_url]
        job, replica = pool.submit(run, command, tmp_path / "log.txt"), psutil.Process(first.pid)
        for step in PAUSES:
            while not ((tmp_path / f"at-{step}").exists() or job.done()):
                wait([job], 0.05)
            assert not job.done(), job.result()
            for process in replica.children()[:1] if step == PAUSES[0] else [*replica.children(), replica]:
                process.kill()
            (tmp_path / f"go-{step}").touch()
        log = job.result()
        assert "is replaced" in first.stderr.read()
    assert len(set(re.findall(rf"Lane (\d) leaves the replica {first_url}", log))) == 2
    weights = [word for rank in range(2) for word in (tmp_path / f"weights-{rank}").read_text().split()]
    assert weights == weights[:1] * 4


def test_the_ray_example_trains_as_a_local_mix_does(loopback_only, ray_env, tmp_path, capsys, request):
    from examples.service import digits, on_ray  # the quick suite runs without Ray

    printed = run([*loopback_only, sys.executable, on_ray.__file__], tmp_path / "log.txt", ray_env)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as in the job, or the sums round otherwise
    on_ray.train(digits.mix)
    assert len(set(re.search(r"replicas (\S+) (\S+)", printed).groups())) == 2
    assert capsys.readouterr().out in printed


def open_streams(url):
    return metric(url, "open_streams", Authorization="Bearer dummy")


def test_nginx_spreads_the_lanes_over_tls_and_outlives_a_replica(folder, tmp_path, monkeypatch):
    require(shutil.which("nginx"), "`nginx` on PATH (Debian or conda-forge: nginx)")
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    local = make_mix(folder, stage=lambda source: source.map(lambda one: one | {"filler": bytes(100_000)}), lanes=4)
    with ExitStack() as stack, ExitStack() as doomed:
        urls = [one.enter_context(serving(local, token="dummy")) for one in (doomed, stack)]
        text = (ROOT / "examples/service/nginx.conf").read_text().replace("listen 8443", f"listen 127.0.0.1:{port}")
        for written, url in zip(("8642", "8643"), urls, strict=True):
            text = text.replace(f":{written} ", f":{port_of(url)} ")
        (tmp_path / "nginx.conf").write_text(text)
        command = ["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        nginx = stack.enter_context(subprocess.Popen(command + ["-g", "user nobody nogroup;"] * (os.geteuid() == 0)))
        stack.callback(nginx.terminate)

        with pytest.raises(StorageError, match="certificate"):
            RemoteMix(f"https://127.0.0.1:{port}", token="dummy", limits=Limits(retry_seconds=30))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        with pytest.raises(StorageError, match="token is missing or wrong"):
            RemoteMix(f"https://127.0.0.1:{port}")
        with Loader(remote(f"https://127.0.0.1:{port}", token="dummy")) as loader, Loader(local) as expected:
            assert take(loader, 4) == take(expected, 4)
            assert list(map(open_streams, urls)) == [2, 2]
            doomed.close()
            while open_streams(urls[1]) < 4:
                assert take(loader, 4) == take(expected, 4)
        wait_until(lambda: not open_streams(urls[1]))
