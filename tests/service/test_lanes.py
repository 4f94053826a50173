"""Lanes side by side: on the threads of one process, and on workers."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import psutil
import pytest

from streammix import Loader
from streammix.storage.store import Store
from tests.service.serving import ask, batches_of, make_mix, metric, opened, remote, serve_command, serving
from tests.support.runs import run_ranks, take
from tests.support.waiting import wait_until


def with_a_draw(sample):
    return sample | {"draws": [*sample.get("draws", ()), random.random()]}


def at_once(url, ranks, steps):
    with ThreadPoolExecutor(ranks) as pool:
        each = pool.map(lambda rank: batches_of(remote(url, rank=rank, world_size=ranks), steps), range(ranks))
        return [batch for step in zip(*each, strict=True) for batch in step]


class Meeting:
    """Once it is open, a lane's tenth call returns only when three lanes have come so far."""

    def __init__(self):
        self.barrier, self.lane = None, threading.local()

    def __call__(self, sample, rng=None):
        self.lane.calls = getattr(self.lane, "calls", 0) + 1
        if self.barrier and self.lane.calls == 10:
            self.barrier.wait(30)
        threading.Event().wait(0.001)
        return sample

    def yielding(self, sample, rng):
        yield self(sample)


@pytest.mark.parametrize(
    "add",
    [
        lambda source, meet: source.map(meet, rng=True),
        lambda source, meet: source.map(with_a_draw).map(meet, rng=True).map(with_a_draw),
        lambda source, meet: source.map(with_a_draw).flat_map(meet.yielding, rng=True).map(with_a_draw),
    ],
    ids=["alone", "between draws", "in a generator"],
)
def test_stages_with_rng_run_in_all_lanes_at_once_and_the_others_keep_their_draws(folder, add):
    local = partial(make_mix, folder, stage=partial(add, meet=(meeting := Meeting())))
    with serving(local()) as url:
        meeting.barrier = barrier = threading.Barrier(3)
        got = at_once(url, 3, 4)
        meeting.barrier = None
    assert not barrier.broken
    assert got == run_ranks(local, 3, 4)[0]


@pytest.mark.slow
def test_one_clients_stalled_storage_holds_up_no_other(folder, monkeypatch):
    local = partial(make_mix, folder, stage=lambda source: source.map(with_a_draw))
    expected, gate, stalled = batches_of(local(), 20), threading.Event(), []
    is_stalling, once = False, Store._explaining_errors

    def stall(store, *arguments):
        if vars(store).setdefault("stalls", is_stalling):
            stalled.append(store)
            gate.wait(60)
        return once(store, *arguments)

    with serving(local(), streams=32, memory=10**10) as url, ExitStack() as stack:
        mix = remote(url)
        monkeypatch.setattr(Store, "_explaining_errors", stall)
        stack.callback(gate.set)
        is_stalling = True
        with ThreadPoolExecutor(18) as pool:  # more than would fill any shared pool of threads
            list(pool.map(stack.enter_context, [opened(url, "/v1/stream") for _ in range(18)]))
        wait_until(lambda: len(set(stalled)) == 2 * 18)
        is_stalling = False
        assert batches_of(mix, 20) == expected
        assert metric(url, "failed_streams_total") == 0
        assert not gate.is_set()


PROGRAM = """
import os, random
from streammix import Mix, Shards

def stamp(sample):
    return sample | {{"pid": os.getpid(), "noise": random.random(), "filler": bytes(100_000)}}

mix = Mix([Shards({folder!r}).map(stamp)], [4], steps_per_epoch=1000, buffer="400kB", lanes=4, collate_fn=list)
"""


@pytest.mark.slow
def test_workers_share_the_lanes_and_the_limits_and_are_replaced(folder, tmp_path):
    (tmp_path / "recipe.py").write_text(program := PROGRAM.format(folder=str(folder / "a")))
    exec(program, local := {})

    def step_all_lanes():
        """Each lane's worker."""
        got, wanted = take(loader, 4), take(expected, 4)
        pids = [{sample.pop("pid") for sample in batch}.pop() for batch in got + wanted]
        assert got == wanted
        return pids[:4]

    with serve_command("recipe:mix", "--workers", 2, "--max-streams", 4, cwd=tmp_path) as (server, url):
        sizes = [len(ask(url, "/v1/stream?batches=2")[1])]
        assert [metric(url, "batches_total"), metric(url, "sent_bytes_total")] == [2, sizes[0]]
        with Loader(remote(url)) as loader, Loader(local["mix"]) as expected:
            first, second, *others = step_all_lanes()
            assert others == [first, second]
            assert {first, second} == {child.pid for child in psutil.Process(server.pid).children()}
            assert ask(url, "/v1/stream?batches=1")[0] == 503
            wait_until(lambda: metric(url, "batches_total") >= 2 + 4)
            os.kill(first, signal.SIGKILL)
            while first in (pids := step_all_lanes()):
                pass
            assert pids[1::2] == [second, second]
            assert pids[0] == pids[2] != second
        # The new worker was forked while the other's streams were open, and must not keep them so.
        wait_until(lambda: metric(url, "open_streams") == metric(url, "reserved_bytes") == 0)
        workers = psutil.Process(server.pid).children()
        server.kill()
        assert f"Worker {first} ended with status -9" in server.stderr.read()  # which ends with the last worker
        assert len(workers) == 2
