"""In a job with a process group, any rank's state is the whole job's."""

import logging
import os
import signal
import time
from functools import partial

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from streammix import Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, StateError
from tests.support.ranks import on_ranks
from tests.support.runs import keys_of, run_ranks, take
from tests.support.shards import write_source


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_source(folder, [600, 400], payload=(4, 8))
    return folder


def number_of(sample):
    return int(sample["__key__"][-3:])


def multiple_of(divisor):
    return lambda sample: number_of(sample) % divisor == 0


def mix_of(*sources, **options):
    options = {"steps_per_epoch": 10**6, "collate_fn": list} | options
    return Mix(list(sources), weights=[1] * len(sources), batch_size=4, **options)


def filtered(shards, keep=None, **options):
    return mix_of(Shards(shards).select(keep or multiple_of(2)), **options)


def next_batches(mix, state):
    loader = Loader(mix)
    loader.load_state_dict(state)
    return keys_of(take(loader, 3))


def resumes_here(loader, mix, state):
    """Whether this rank goes on from the state as the loader does. A replay, which warns, does not count."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streammix.checkpoint.complete._check_replay", None)
        return next_batches(mix, state) == keys_of(take(loader, 3))


def from_rank_0(value):
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


class Logged(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("streammix").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


def test_all_ranks_get_one_state_which_resumes_on_other_ranks(shards):
    def make(**ranks):
        return mix_of(Shards(shards).select(multiple_of(2)).shuffle(16), Shards(shards), **ranks)

    def work(rank):
        loader = Loader(make())
        states, batches = [loader.state_dict()], take(loader, 4)
        loader.set_weights([3, 1])
        states.append(loader.state_dict())
        batches += take(loader, 4)
        states.append(loader.state_dict())
        again = Loader(make())
        again.load_state_dict(states[-1])
        return [*states, again.state_dict()], batches

    (states, batches), (other_states, other_batches) = on_ranks(2, work)
    assert states == other_states
    assert [list(state) for state in states] == [["format", "step", "state"]] * 4
    assert states[3] == states[2]
    later, _ = run_ranks(make, 3, 10, state=states[2])
    for source in "01":
        keys = keys_of(batches + other_batches + later, source)
        assert len(keys) == len(set(keys)) > 40


@pytest.mark.parametrize("others_are", ["behind", "64 batches ahead"])
def test_a_lone_save_finds_the_others_step(shards, others_are):
    def work(rank):
        loader, state = Loader(filtered(shards)), None
        if rank == 0:
            take(loader, 5)
            if others_are != "behind":
                dist.barrier()
            state = loader.state_dict()
        elif others_are == "behind":
            time.sleep(0.3)
            take(loader, 5)
        else:
            take(loader, 5 + 64)
            dist.barrier()
        return from_rank_0(state)

    state, _ = on_ranks(2, work)
    make = partial(filtered, shards)
    own_states = run_ranks(make, 2, 5)[1]
    assert run_ranks(make, 3, 4, state=state)[0] == run_ranks(make, 3, 4, state=own_states)[0]


@pytest.mark.parametrize("fate", ["absent", "dead", "dead with the store", "frozen with the store"])
def test_a_save_without_another_rank_ends_and_gives_the_own_state(shards, fate):
    def work(rank):
        process_ids = [None, None]
        dist.all_gather_object(process_ids, os.getpid())
        loader, logged = Loader(filtered(shards), wait_seconds=0.3), Logged()
        batches = iter(loader)
        if rank == 0 or fate != "absent":
            next(batches)
        dist.barrier()
        if rank == 1:
            return time.sleep(60) if fate != "absent" else None
        if fate != "absent":
            os.kill(process_ids[1], signal.SIGSTOP if fate.startswith("frozen") else signal.SIGKILL)
        for _ in range(4):
            next(batches)
        state = loader.state_dict()
        if fate.startswith("frozen"):
            os.kill(process_ids[1], signal.SIGKILL)
        return state, logged.lines

    (state, lines), _ = on_ranks(2, work, host=int("store" in fate))
    assert state == run_ranks(partial(filtered, shards), 2, 5)[1][0]
    [line] = lines
    assert "rank(s) 1 did not report" in line


def test_a_mix_without_functions_waits_for_nobody(shards):
    def work(rank):
        loader, logged = Loader(mix_of(Shards(shards).decode()), wait_seconds=0.1), Logged()
        take(loader, 5 if rank == 0 else 0)
        return loader.state_dict(), logged.lines

    (state, lines), _ = on_ranks(2, work)
    assert lines == []
    assert state == run_ranks(partial(mix_of, Shards(shards).decode()), 2, 5)[1][1]


class Opaque:
    """Nothing tells two of these apart but what they do."""

    __module__ = "collections"

    def __init__(self, divisor):
        self.divisor = divisor


def keeper(kind, divisor, rank):
    if kind == "values":
        return multiple_of(divisor)
    if kind == "opaque objects":
        opaque = Opaque(divisor)
        return lambda sample: number_of(sample) % opaque.divisor == 0
    return lambda sample: rank >= 0 and number_of(sample) % divisor == 0


@pytest.mark.parametrize("kind", ["values", "opaque objects", "values, with the rank among them"])
def test_loaders_that_differ_only_in_a_function_do_not_meet(shards, kind):
    def work(rank):
        mixes = [filtered(shards, keeper(kind, divisor, rank)) for divisor in (2, 3)]
        if rank == 0:
            take(Loader(mixes[0]), 1)  # a look at the data
        loaders = [Loader(mix, wait_seconds=30) for mix in mixes]
        for loader in loaders:
            take(loader, 6)
        dist.barrier()
        states = [from_rank_0(loader.state_dict() if rank == 0 else None) for loader in loaders]
        return [resumes_here(*three) for three in zip(loaders, mixes, states, strict=True)]

    assert on_ranks(2, work) == [[True, True]] * 2


def test_two_streams_with_the_same_stages_do_not_meet():
    def work(rank):
        mixes = [mix_of(Stream([{"__key__": n} for n in range(size)], split=True)) for size in (30_000, 10)]
        loaders = [Loader(mix, wait_seconds=20) for mix in mixes]
        for loader in loaders:
            take(loader, 6)
        dist.barrier()
        return resumes_here(loaders[0], mixes[0], from_rank_0(loaders[0].state_dict()))

    assert on_ranks(2, work) == [True, True]


def test_independent_runs_in_one_process_group_do_not_meet(shards):
    def work(rank):
        mix = filtered(shards, multiple_of(2 + rank // 2), rank=rank % 2, world_size=2)
        loader, states = Loader(mix, wait_seconds=20), [None] * 4
        take(loader, 6)
        dist.barrier()
        dist.all_gather_object(states, loader.state_dict())
        return resumes_here(loader, mix, states[rank ^ 1])

    assert on_ranks(4, work) == [True] * 4


def test_a_look_at_the_data_and_a_rank_that_has_gone_on_to_evaluate_leave_a_save_whole(shards):
    def work(rank):
        seen = [rank]
        mix = filtered(shards, lambda sample: seen.append(1) or number_of(sample) % 2)
        if rank == 0:
            take(Loader(mix), 1)
        loader = Loader(mix, wait_seconds=20)
        take(loader, 6)
        if rank == 1:
            take(Loader(filtered(shards)), 2)
        dist.barrier()
        return resumes_here(loader, mix, from_rank_0(loader.state_dict() if rank == 0 else None))

    assert on_ranks(2, work) == [True, True]


@pytest.mark.slow
def test_a_rollback_with_other_weights_does_not_find_the_first_rounds_cursors(shards):
    def work(rank):
        mix = mix_of(Shards(shards).select(multiple_of(2)), Shards(shards))
        loader = Loader(mix)
        take(loader, 2)
        early = loader.state_dict()
        for weights in [1, 3], [3, 1]:
            dist.barrier()
            time.sleep(0.3 * rank)
            loader.load_state_dict(early)
            loader.set_weights(weights)
            take(loader, 6)
            state = loader.state_dict() if rank == 0 else None
        return resumes_here(loader, mix, from_rank_0(state))

    assert on_ranks(2, work) == [True, True]


def test_ranks_with_other_weights_are_found_out_at_a_save(shards):
    def work(rank):
        loader = Loader(mix_of(Shards(shards), Shards(shards)), wait_seconds=0.2)
        loader.set_weights([1, 1 + rank])
        take(loader, 3)
        dist.barrier()
        with pytest.raises(StateError, match="weights differ at step 3"):
            loader.state_dict()
        return True

    assert on_ranks(2, work) == [True, True]


@pytest.mark.slow
def test_tensor_parallel_ranks_share_their_entries_and_dcp_loads_them(shards, tmp_path):
    def work(rank):
        make = partial(filtered, shards, rank=rank // 2, world_size=2)
        loader, resumed = Loader(make()), Loader(make())
        take(loader, 5)
        dcp.save({"data": loader}, checkpoint_id=tmp_path)
        dcp.load({"data": resumed}, checkpoint_id=tmp_path)
        return keys_of(take(resumed, 3)), keys_of(take(loader, 3))

    results = on_ranks(4, work)
    assert all(resumed == unbroken for resumed, unbroken in results)
    assert results[0] == results[1] != results[2] == results[3]


def test_a_gathered_state_is_the_same_as_one_through_the_store(shards):
    def work(rank):
        loaders = [Loader(filtered(shards), gather_state=gather) for gather in (False, True)]
        for loader in loaders:
            take(loader, 4)
        return [loader.state_dict() for loader in loaders]

    (posted, gathered), others = on_ranks(2, work)
    assert [posted, gathered] == others == [posted, posted]


@pytest.mark.slow
def test_a_rank_that_took_its_place_from_another_ranks_state_may_not_drop_samples(shards):
    make = partial(mix_of, Shards(shards).map(lambda sample: sample if number_of(sample) % 50 else None))
    _, states = run_ranks(make, 2, 1)
    clean = next(state for rank, state in enumerate(states) if not rejected_by(make, rank))
    with pytest.raises(StateError, match=r"returned None.*list of every rank's state"):
        run_ranks(make, 2, 100, state=clean)
    assert run_ranks(make, 2, 100, state=states)[0] == run_ranks(make, 2, 101)[0][2:]


def rejected_by(make, rank):
    loader = Loader(make(rank=rank, world_size=2))
    take(loader, 1)
    return loader.stats()["0/rejected"]


@pytest.mark.parametrize("seconds", [0, -1, float("inf"), float("nan"), "60", None, True])
def test_a_wait_must_have_an_end(seconds):
    with pytest.raises(ConfigError, match="wait_seconds"):
        Loader(Mix([range(9)], [2]), wait_seconds=seconds)
