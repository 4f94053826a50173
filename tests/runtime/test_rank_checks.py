"""Ranks that do not share a mix's data between them are found out."""

import pytest
import torch.distributed as dist

from streammix import Loader, Mix, Shards
from streammix.errors import ConfigError
from tests.support.ranks import on_ranks
from tests.support.runs import take
from tests.support.shards import write_source


def refusal_of(batches):
    """The ranks meet after each batch, as at an all-reduce of gradients, and all stop once one is refused."""
    batches = iter(batches)
    for _ in range(20):
        refusals = [None] * dist.get_world_size()
        try:
            next(batches)
            dist.all_gather_object(refusals, "")
        except ConfigError as error:
            dist.all_gather_object(refusals, str(error))
        if any(refusals):
            return max(refusals)
    return None


def numbers(size=1000, **options):
    return Mix([range(size)], [4], collate_fn=list, **options)


@pytest.mark.slow
def test_ranks_with_other_seeds_data_or_lanes_are_refused_and_the_remedies_work():
    def work(rank):
        return [
            refusal_of(Loader(numbers(seed=rank))),
            refusal_of(numbers(seed=10 + rank)),
            refusal_of(Loader(numbers(size=2000 + rank))),
            refusal_of(Loader(numbers(lanes=4 + 2 * rank))),
            refusal_of(Loader(numbers(buffer=10**6 + rank))),
            refusal_of(Loader(numbers(seed=20 + rank, world_size=1))),
            refusal_of(Loader(numbers(seed=30))),
        ]

    seeds, seeds_without_a_loader, data, lanes, buffer, *remedies = on_ranks(2, work)[0]
    assert "same seed" in seeds
    assert "same seed" in seeds_without_a_loader
    assert "same data" in data
    assert "same number of lanes" in lanes
    assert "same buffer" in buffer
    assert remedies == [None, None]


def test_independent_runs_in_one_process_group_may_have_their_own_seeds():
    def work(rank):
        return refusal_of(Loader(numbers(seed=rank // 2, rank=rank % 2, world_size=2)))

    assert on_ranks(4, work) == [None] * 4


@pytest.mark.parametrize("options", [{"until": "once"}, {"until": "once", "pad": False}, {}])
def test_an_epoch_on_one_rank_alone_is_refused_and_the_remedy_works(options):
    def work(rank):
        if rank == 0:
            with pytest.raises(ConfigError, match=r"no other rank has begun.*world_size=1"):
                list(Loader(numbers(40, **options), wait_seconds=0.1))
            return sum(len(batch) for batch in Loader(numbers(40, world_size=1, **options)))

    assert on_ranks(2, work)[0] == 40


def test_a_later_evaluation_on_one_rank_alone_is_refused():
    def work(rank):
        loader = Loader(numbers(40, until="once"), wait_seconds=0.5)
        batches = iter(loader)
        next(batches)
        dist.barrier()
        list(batches)
        if rank == 0:
            with pytest.raises(ConfigError, match="no other rank has begun"):
                list(loader)
        return True

    assert on_ranks(2, work) == [True, True]


def test_a_look_at_other_data_on_one_rank_is_harmless(tmp_path):
    write_source(tmp_path, [200], payload=(4, 8))

    def work(rank):
        if rank == 0:
            take(Loader(numbers(77, seed=5)), 8)
            take(Loader(numbers(40)), 1)
            next(iter(Shards(tmp_path)))
        loader = Loader(numbers(40))
        return [len(list(loader)) for _ in range(3)], len(list(Shards(tmp_path)))

    assert on_ranks(2, work) == [([5, 5, 5], 100)] * 2
