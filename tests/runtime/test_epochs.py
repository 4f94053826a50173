"""Which epoch a mix or a source serves without a `Loader`."""

import multiprocessing
import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from streammix import FixedCountSampler, Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, StateError
from tests.support.runs import take
from tests.support.shards import write_source

RANK_0_OF_2 = {"rank": 0, "world_size": 2}


def drawn(sample, rng):
    return f"{sample['__key__']} {rng.random()}"


@pytest.fixture
def make(tmp_path):
    write_source(tmp_path, [30, 30])

    def make(kind, **ranks):
        if kind == "source":
            return Shards(tmp_path, **ranks).map(drawn, rng=True)
        return Mix([make("source")], [2], steps_per_epoch=6, collate_fn=list, **ranks)

    return make


def chosen(dataset, epochs, **options):
    """What `set_epoch` gives."""
    return [dataset.set_epoch(epoch) or list(DataLoader(dataset, batch_size=None, **options)) for epoch in epochs]


@pytest.mark.parametrize("kind", ["mix", "source"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        pytest.param(
            {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
    ids=["no workers", "workers", "persistent", "spawned"],
)
def test_on_one_rank_each_iteration_is_the_next_epoch(make, kind, options):
    expected = chosen(make(kind), range(3), num_workers=options.get("num_workers", 0))
    loader, epochs = DataLoader(make(kind), batch_size=None, **options), []
    for steps in (None, 1, None):
        torch.manual_seed(0)  # which gives each iteration's workers the same seeds
        epochs.append(list(islice(loader, steps)))
    assert epochs == [expected[0], expected[1][:1], expected[2]]
    assert expected[0] != expected[2]


@pytest.mark.slow
def test_a_worker_that_never_arrives_and_other_numbers_of_workers_leave_the_count_right(make):
    def second_fails(worker):
        if worker:
            raise RuntimeError

    source = make("source")
    next(iter(source))
    next(iter(DataLoader(source, batch_size=None, num_workers=2, worker_init_fn=second_fails)))
    assert [list(DataLoader(source, batch_size=None, num_workers=3))] == chosen(make("source"), [2], num_workers=3)


@pytest.mark.slow
def test_overlapping_iterations_keep_their_own_epochs(make):
    source = make("source")
    late = DataLoader(source, batch_size=None, num_workers=2, worker_init_fn=lambda worker: time.sleep(0.3 * worker))
    first = iter(late)
    begun = next(first)
    second = list(DataLoader(source, batch_size=None, num_workers=2))
    assert [[begun, *first], second] == chosen(make("source"), [0, 1], num_workers=2)


@pytest.mark.parametrize("kind", ["mix", "source"])
def test_after_set_epoch_only_it_moves_the_epoch(make, kind):
    dataset = make(kind, **RANK_0_OF_2)
    dataset.set_epoch(0)
    assert list(dataset) == list(dataset) == list(make(kind, **RANK_0_OF_2))


@pytest.mark.parametrize("ranks", [{}, RANK_0_OF_2])
def test_a_single_pass_is_the_same_each_time(ranks):
    mix = Mix([range(8)], [2], until="once", collate_fn=list, **ranks)
    assert list(mix) == list(mix)


@pytest.mark.parametrize("workers", [0, 2])
def test_on_several_ranks_a_mix_refuses_a_second_iteration(make, workers):
    mix = make("mix", **RANK_0_OF_2)
    loader = DataLoader(mix, batch_size=None, num_workers=workers)
    first = next(iter(loader))
    with pytest.raises(ConfigError, match=r"mix\.set_epoch\(epoch\).*streammix\.Loader"):
        next(iter(loader))
    mix.set_epoch(0)
    assert next(iter(loader)) == first


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_on_several_ranks_a_source_goes_on_only_after_a_whole_pass(make, options):
    loader = DataLoader(make("source", **RANK_0_OF_2), batch_size=None, **options)
    next(iter(loader))
    expected = chosen(make("source", **RANK_0_OF_2), [0, 1], num_workers=options.get("num_workers", 0))
    assert [list(loader), list(loader)] == expected


def test_on_several_ranks_a_source_refuses_epochs_that_are_always_cut_short(make):
    source = make("source", **RANK_0_OF_2)
    assert len({next(iter(source)) for _ in range(3)}) == 1
    with pytest.raises(ConfigError, match=r"left unfinished 3 times.*set_epoch"):
        next(iter(source))


@pytest.mark.slow
def test_workers_that_cycle_over_a_source_get_a_new_epoch_each_time(make):
    class Thrice(IterableDataset):
        source = make("source", **RANK_0_OF_2)

        def __iter__(self):
            for _ in range(3):
                yield from self.source

    expected = chosen(make("source", **RANK_0_OF_2), range(3), num_workers=2)
    served = DataLoader(Thrice(), batch_size=None, num_workers=2)
    assert sorted(served) == sorted(sample for epoch in expected for sample in epoch)


@pytest.mark.parametrize("workers", [0, 1])
def test_forked_processes_count_for_themselves(make, workers):
    mix, context = make("mix"), multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def two_epochs():
        results.put([list(DataLoader(mix, batch_size=None, num_workers=workers)) for _ in range(2)])

    expected = chosen(make("mix"), [0, 1])
    for _ in range(2):
        process = context.Process(target=two_epochs)
        process.start()
        assert results.get() == expected
        process.join()
    assert list(mix) == expected[0]


def test_a_source_within_a_stream_repeats_for_the_lanes_and_for_a_resume(make):
    source = make("source")
    mix = Mix([Stream(lambda: iter(source), split=True)], [2], steps_per_epoch=9, lanes=2, collate_fn=list)
    loader, resumed = Loader(mix), Loader(mix)
    take(loader, 3)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed, 4) == take(loader, 4)


@pytest.mark.parametrize(("kind", "ranks"), [("mix", {}), ("source", {}), ("source", RANK_0_OF_2)])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_torchdata_goes_on_from_the_saved_epoch(make, kind, ranks, workers):
    def stateful():
        return StatefulDataLoader(make(kind, **ranks), batch_size=None, num_workers=workers)

    loader = stateful()
    list(loader)
    batches = iter(loader)
    next(batches)
    within, rest = loader.state_dict(), list(batches)
    ended, following = loader.state_dict(), list(loader)

    resumed = stateful()
    resumed.load_state_dict(within)
    assert [list(resumed), list(resumed)] == [rest, following]
    resumed = stateful()
    resumed.load_state_dict(ended)
    assert list(resumed) == following


def test_torchdata_may_look_at_the_state_before_it_loads_one_but_the_loop_may_not_go_back(make):
    mixes = [make("mix", **RANK_0_OF_2) for _ in range(3)]
    loader, resumed, restarted = (StatefulDataLoader(mix, batch_size=None) for mix in mixes)
    mixes[0].set_epoch(2)
    batches = iter(loader)
    next(batches)
    resumed.state_dict()
    resumed.load_state_dict(loader.state_dict())
    restarted.load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)
    mixes[2].set_epoch(0)
    with pytest.raises(StateError, match=r"set_epoch\(0\) goes back before the loaded state"):
        list(restarted)


def test_on_several_ranks_a_sampler_goes_on_by_itself_only_after_a_whole_epoch():
    sampler = FixedCountSampler([40], [2], **RANK_0_OF_2)
    first = list(islice(sampler, len(sampler)))
    looked_at = next(iter(sampler))
    assert looked_at != first[0]
    with pytest.raises(ConfigError, match=r"left unfinished.*sampler\.set_epoch"):
        list(sampler)
    sampler.set_epoch(1)
    assert next(iter(sampler)) == looked_at
