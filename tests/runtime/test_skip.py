"""Loader.skip goes exactly where taking the batches would have led."""

import pytest
import torch.distributed as dist

from streammix import Loader, Mix, Schedule, Shards, Stream
from tests.support.ranks import on_ranks
from tests.support.runs import keys_of, stored, take
from tests.support.shards import write_source

KINDS = ["counted", "filtered", "dropping", "pooled", "stream", "ramp"]


@pytest.fixture
def make_mix(tmp_path):
    keys = write_source(tmp_path, [30, 2, 18], payload=(20, 20))
    sources = {
        "counted": Shards(tmp_path),
        "filtered": Shards(tmp_path, index=False).select(lambda one: one["cls"] != b"1"),
        "dropping": Shards(tmp_path).map(lambda one: None if one["__key__"] in keys[::7] else one),
        "pooled": Shards(tmp_path).flat_map(lambda one: [one, one]).shuffle(9),
        "stream": Stream([{"__key__": key} for key in keys], split=True),
        "ramp": Shards(tmp_path),
    }

    def make_mix(kind, **options):
        weights = Schedule({0: [1, 1], 20: [1, 3]}, ramp=kind == "ramp")
        options = {"batch_size": 3, "steps_per_epoch": 6, "collate_fn": list} | options
        return Mix([sources[kind], Shards(tmp_path)], weights=weights, **options)

    return make_mix


@pytest.mark.filterwarnings("ignore:.*a map returned None")
@pytest.mark.parametrize("kind", KINDS)
def test_it_leads_to_the_batches_and_the_state_of_an_unbroken_run_and_collates_nothing(make_mix, kind):
    expected = take(Loader(make_mix(kind, lanes=2)), 30)
    collated = []
    loader = Loader(make_mix(kind, lanes=2, collate_fn=lambda samples: collated.append(1) or samples))
    loader.skip(8)
    assert list(loader) == expected[8:12]  # the rest of its epoch
    loader.skip(0)
    loader.skip(15)
    resumed = Loader(make_mix(kind, lanes=2))
    resumed.load_state_dict(stored(loader.state_dict()))
    assert list(resumed) == list(loader) == expected[27:]
    assert len(collated) == 7


def test_a_computable_mix_skips_any_distance_at_once(make_mix):
    skipped, sought = Loader(make_mix("counted")), Loader(make_mix("counted"))
    take(skipped, 2)
    skipped.skip(10**9)
    sought.seek(10**9 + 2)
    assert take(skipped, 3) == take(sought, 3)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["counted", "filtered"])
def test_within_a_loop_the_skipped_steps_count_towards_the_epoch(make_mix, kind, workers):
    expected = take(Loader(make_mix(kind, lanes=2)), 24)
    with Loader(make_mix(kind, lanes=2), num_workers=workers) as loader:
        epochs = []
        for steps in 2, 7, 0, 0:
            epochs.append([])
            for batch in loader:
                epochs[-1].append(batch)
                if len(epochs[-1]) == 1:
                    loader.skip(steps)
    assert epochs == [expected[:1] + expected[3:6], expected[6:7], expected[14:18], expected[18:]]


@pytest.mark.parametrize(("kind", "pad"), [("counted", None), ("filtered", False), ("pooled", True)])
def test_in_a_single_pass_it_goes_no_further_than_the_end(make_mix, kind, pad):
    loader = Loader(make_mix(kind, steps_per_epoch=None, until="once", pad=pad, lanes=2))
    loader.set_epoch(1)
    whole = list(loader)
    loader.skip(3)
    loader.skip(2)
    assert list(loader) == whole[5:]
    loader.skip(1000)
    assert (list(loader), list(loader)) == ([], whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["counted", "filtered"])
def test_states_before_and_after_it_are_whole_though_the_other_rank_skips_first(make_mix, kind):
    def work(rank):
        loader = Loader(make_mix(kind, lanes=2), wait_seconds=5)
        take(loader, 2)
        if rank:
            loader.skip(256)
        dist.barrier()
        if rank:
            return None
        before = stored(loader.state_dict())
        loader.skip(256)
        return before, stored(loader.state_dict())

    expected = take(Loader(make_mix(kind, lanes=2, global_batch_size=6)), 520)
    for state, first in zip(on_ranks(2, work)[0], (4, 516), strict=True):
        resumed = Loader(make_mix(kind, lanes=2))
        resumed.load_state_dict(state)
        assert keys_of(take(resumed, 4)) == keys_of(expected[first : first + 4])
