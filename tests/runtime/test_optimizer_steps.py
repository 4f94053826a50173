"""global_batch_size: steps are the optimizer's, and do not move when the ranks change."""

from functools import partial
from itertools import count

import pytest

from streammix import Loader, Mix, RemoteMix, Schedule, Shards
from streammix.errors import ConfigError, SampleError, StateError
from tests.service.serving import serving
from tests.support.ranks import on_ranks
from tests.support.runs import assert_resumes_at_every_step, run_ranks, stored, take
from tests.support.shards import write_source

NUMBERS = {"low": range(100), "high": range(100, 150)}
SWITCH = Schedule({0: {"low": 2}, 3: {"high": 2}, 5: {"low": 1, "high": 1}})


def numbers(counts=SWITCH, **options):
    return Mix(NUMBERS, counts, **{"global_batch_size": 8, "steps_per_epoch": 4, "collate_fn": list} | options)


def highs_by_step(batches, batches_a_step=4):
    steps = [batches[start : start + batches_a_step] for start in range(0, len(batches), batches_a_step)]
    return [sum(number >= 100 for batch in step for number in batch) for step in steps]


def through(make_mix, jobs, batches_a_step=4):
    """All batches of jobs of (ranks, optimizer steps) that go on from one another, and the last one's states."""
    batches, states = [], None
    for ranks, steps in jobs:
        more, states = run_ranks(make_mix, ranks, steps * batches_a_step // ranks, state=states)
        batches += more
    return batches, states


@pytest.mark.parametrize(("ranks", "accumulation_steps"), [(1, 4), (2, 2), (4, 1)])
def test_schedules_and_epochs_count_optimizer_steps_and_lengths_and_states_count_batches(ranks, accumulation_steps):
    loader = Loader(numbers(rank=0, world_size=ranks))
    assert (loader.accumulation_steps, len(loader)) == (accumulation_steps, 4 * accumulation_steps)
    batches, states = through(numbers, [(ranks, 7)])
    assert highs_by_step(batches) == [0, 0, 0, 8, 8, 4, 4]
    assert states[0]["step"] == 7 * accumulation_steps


def test_a_derived_epoch_has_whole_optimizer_steps():
    assert [len(Loader(numbers([2, 0], steps_per_epoch=None, rank=0, world_size=n))) for n in (1, 2)] == [48, 24]


@pytest.mark.parametrize("ramp", [False, True])
def test_with_pinned_lanes_each_step_has_the_same_batches_on_any_ranks(tmp_path, ramp):
    write_source(tmp_path, [30, 2, 18], payload=(20, 20))
    sources = [Shards(tmp_path), Shards(tmp_path, index=False).select(lambda one: one["cls"] != b"1")]
    weights = Schedule({0: [1, 0.1], 3: [0.2, 1], 6: [1, 1]}, ramp=ramp)
    options = {"batch_size": 3, "global_batch_size": 12, "lanes": 8, "steps_per_epoch": 2, "collate_fn": list}
    make = partial(Mix, sources, weights=weights, **options)
    assert through(make, [(2, 1), (4, 3), (1, 1), (2, 3)])[0] == through(make, [(1, 8)])[0]


def test_on_other_ranks_and_batch_sizes_the_schedule_and_the_epoch_keep_their_steps():
    _, states = through(numbers, [(2, 1), (4, 1)])
    loader = Loader(numbers(Schedule({0: {"low": 4}, 3: {"high": 4}})))
    loader.load_state_dict(states)
    assert highs_by_step(list(loader), batches_a_step=2) == [0, 8]


def test_a_run_can_gain_and_lose_its_global_batch_size():
    before = Loader(numbers([2, 0], global_batch_size=None, steps_per_epoch=16))
    take(before, 7)
    with pytest.raises(StateError, match="after 3 of a step's 4 batches"):
        Loader(numbers()).load_state_dict(before.state_dict())
    take(before, 1)
    before.set_weights([1, 1])
    loader = Loader(numbers([2, 0]))
    loader.load_state_dict(before.state_dict())
    assert highs_by_step(take(loader, 8)) == [4, 4]
    before.load_state_dict(loader.state_dict())
    assert highs_by_step(take(before, 4)) == [4]


def test_it_resumes_within_a_step_but_not_on_other_ranks():
    assert_resumes_at_every_step(lambda: Loader(numbers(rank=1, world_size=2)), steps=9)
    _, states = run_ranks(numbers, 2, 3)
    with pytest.raises(StateError, match=r"only between optimizer steps.*Resume on 2 rank"):
        Loader(numbers()).load_state_dict(states)


@pytest.mark.parametrize("ranks", [1, 2])
def test_seek_skip_and_set_epoch_count_optimizer_steps(ranks):
    make = partial(numbers, rank=0, world_size=ranks)
    expected = take(Loader(make()), 20 // ranks)[16 // ranks :]
    for move, amount in (Loader.seek, 4), (Loader.skip, 4), (Loader.set_epoch, 1):
        loader = Loader(make())
        move(loader, amount)
        assert take(loader, 4 // ranks) == expected


@pytest.mark.parametrize(("workers", "first_step"), [(0, 2), pytest.param(2, 3, marks=pytest.mark.slow)])
def test_new_weights_hold_from_the_start_of_an_optimizer_step(workers, first_step):
    with Loader(numbers([2, 0], steps_per_epoch=5), num_workers=workers) as loader:
        batches = iter(loader)
        served = [next(batches) for _ in range(5)]
        with pytest.raises(ConfigError, match="add up to 3"):
            loader.set_weights([0, 3])
        assert loader.set_weights([0, 2]) == first_step
        resumed = Loader(numbers([2, 0], steps_per_epoch=5))
        resumed.load_state_dict(loader.state_dict())
        for rest in batches, resumed:
            assert highs_by_step([*served, *rest]) == [0] * first_step + [8] * (5 - first_step)


@pytest.mark.parametrize("pad", [None, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_single_pass_has_whole_optimizer_steps(pad, ranks):
    make = partial(Mix, [range(26)], [2], global_batch_size=8, until="once", pad=pad, collate_fn=list, world_size=ranks)
    passes = [list(Loader(make(rank=rank))) for rank in range(ranks)]
    assert {len(batches) for batches in passes} == {16 // ranks}
    served = [number for batches in passes for batch in batches for number, is_repeat in batch if not is_repeat]
    assert sorted(served) == list(range(26))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 7}, "whole batches of 2"),
        ({"global_batch_size": 0}, "global_batch_size must be"),
        ({"rank": 0, "world_size": 3}, "each of 3 ranks. Use a multiple of 6"),
        ({"counts": Schedule({0: [1, 1], 4: [2, 2]})}, r"batches of \[2, 4\]"),
        ({"counts": [2, 4], "weights": [1, 1], "one_source": True}, r"batches of \[2, 4\]"),
        ({"counts": None, "weights": [1, 1], "batch_length": 9}, "under batch_length"),
        ({"steps_per_epoch": None, "until": "once", "pad": False}, "Pass pad=True"),
    ],
)
def test_what_has_no_whole_steps_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        numbers(**options)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("saved_after", [0, 4])
def test_batches_that_were_only_looked_at_are_served_again(workers, saved_after):
    unbroken = Loader(numbers(lanes=2))
    take(unbroken, saved_after)
    with Loader(numbers(lanes=2), num_workers=workers) as loader:
        if saved_after:
            loader.load_state_dict(unbroken.state_dict())
        take(loader, 1)
        take(loader, 1)
        if saved_after:
            take(loader, 1)
            loader.skip(1)
        assert list(loader) == take(unbroken, 16 - saved_after)[saved_after:]


@pytest.mark.parametrize("loops", [[5], [1, 1, 1, 1]])
def test_a_loop_that_would_begin_within_a_step_is_refused_and_the_remedy_works(loops):
    loader = Loader(numbers())
    for batches in loops:
        take(loader, batches)
    with pytest.raises(ConfigError, match=r"after 1 of a step's 4 batches.* loader.reset"):
        list(loader)
    loader.reset()
    take(loader, 1)
    assert list(loader) == list(Loader(numbers()))


@pytest.mark.parametrize("failing", [2, 6])
def test_after_an_error_within_a_step_the_next_loop_goes_on_from_there(failing):
    calls = count(1)
    loader, served = Loader(numbers(collate_fn=lambda batch: batch[:: int(next(calls) != failing)])), []
    with pytest.raises(SampleError):
        served.extend(loader)
    assert served + list(loader) == take(Loader(numbers()), failing - 1 + 16)


def test_a_run_that_gains_it_within_an_epoch_of_any_length_has_whole_steps():
    before = Loader(numbers(global_batch_size=None, steps_per_epoch=7))
    take(before, 8)
    loader = Loader(numbers())
    loader.load_state_dict(before.state_dict())
    assert [len(list(loader)), len(list(loader))] == [16, 16]


def test_a_mix_file_takes_it(tmp_path):
    write_source(tmp_path / "a", [20])
    (tmp_path / "mix.toml").write_text('global_batch_size = 12\n[sources.a]\nurls = "a"\ncount = 2')
    assert Loader(Mix.from_file(tmp_path / "mix.toml", rank=0, world_size=2)).accumulation_steps == 3


@pytest.mark.slow
def test_the_service_counts_the_same_steps():
    with serving(numbers(lanes=4), streams=16) as url:
        remote = partial(RemoteMix, url, collate_fn=list)
        assert through(remote, [(2, 2), (4, 2), (1, 3)])[0] == through(partial(numbers, lanes=4), [(1, 7)])[0]
        with pytest.raises(ConfigError, match="each of 3 ranks"):
            len(remote(rank=0, world_size=3))


@pytest.mark.slow
def test_a_state_is_whole_though_another_rank_is_two_long_optimizer_steps_ahead():
    def make(**ranks):
        return Mix([Shards("shards/printed").select(bool)], [1], global_batch_size=300, steps_per_epoch=9, **ranks)

    def work(rank):
        import torch.distributed as dist

        loader = Loader(make(), wait_seconds=5)
        take(loader, 450 if rank else 150)
        dist.barrier()
        return None if rank else stored(loader.state_dict())

    state, _ = on_ranks(2, work)
    Loader(make()).load_state_dict(state)  # on other ranks, which takes a whole state
