import random
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from streammix import FixedCountSampler, Mix, Schedule, Shards, TupleIndexDataset
from streammix.errors import ConfigError, SampleError
from tests.mapstyle.samplers import Endless, indices_of
from tests.support.runs import take


def passes_of(indices, size):
    return [indices[start : start + size] for start in range(0, len(indices) - size + 1, size)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_dataloader_serves_84_and_42_and_every_sample_of_the_first_once():
    first, second = range(84_000), range(100_000, 110_000)

    dataset = TupleIndexDataset([first, second])
    sampler = FixedCountSampler([RandomSampler(first), RandomSampler(second)], [84, 42])
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=8, pin_memory=True)

    batches = torch.stack([batch.clone() for batch in loader])
    assert batches.shape == (len(loader), 126) == (1000, 126)
    assert sorted(batches[:, :84].flatten().tolist()) == list(first)
    passes = passes_of(batches[:, 84:].flatten().tolist(), 10_000)
    assert [sorted(one) for one in passes] == [list(second)] * 4
    assert len(set(map(tuple, passes))) == 4


def test_a_sequential_sampler_goes_on_across_batches_and_epochs():
    sampler = FixedCountSampler([SequentialSampler(range(10)), SequentialSampler(range(7))], [2, 3], until="shortest")

    assert len(sampler) == 2
    batches = take(sampler, 6)
    assert indices_of(batches, 0) == [*range(10), 0, 1]
    assert indices_of(batches, 1) == [*range(7), *range(7), *range(4)]


def test_samplers_are_used_as_they_are():
    def seeded():
        return RandomSampler(range(6), generator=torch.Generator().manual_seed(5))

    weighted, subset, alone = WeightedRandomSampler([0, 1, 0, 3], 40), SubsetRandomSampler([7, 70, 700]), seeded()
    batches = list(FixedCountSampler([weighted, subset, seeded(), Endless()], [2, 3, 3, 1]))

    assert len(batches) == 20
    assert set(indices_of(batches, 0)) == {1, 3}
    assert Counter(indices_of(batches, 1)) == {7: 20, 70: 20, 700: 20}
    assert indices_of(batches, 2) == [index for _ in range(10) for index in alone]
    assert len(set(indices_of(batches, 3))) > 10


def test_samplers_that_share_a_generator_do_not_shuffle_alike():
    generator = torch.Generator().manual_seed(0)
    batches = list(FixedCountSampler([RandomSampler(range(50), generator=generator) for _ in range(2)], [5, 5]))

    assert indices_of(batches, 0) != indices_of(batches, 1)


def test_torchs_seed_decides_a_random_samplers_order():
    def order(seed):
        torch.manual_seed(seed)
        return take(FixedCountSampler([RandomSampler(range(30))], [5]), 12)

    assert order(1) == order(1) != order(2)


def test_drawing_ahead_leaves_the_trainers_generators_alone():
    batches = iter(FixedCountSampler([RandomSampler(range(30)), RandomSampler(range(3)), Endless()], [5, 5, 5]))
    before = random.getstate(), torch.get_rng_state().tolist()

    assert len(list(batches)) == 6
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.slow
@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 300) | st.just(5000), min_size=2, max_size=2),
    counts=st.lists(st.integers(1, 90), min_size=2, max_size=2),
    world_size=st.integers(1, 4),
    until=st.sampled_from(["longest", "shortest"]),
)
def test_ranks_get_equal_steps_exact_counts_and_whole_passes(sizes, counts, world_size, until):
    samplers = [
        FixedCountSampler([sizes[0], range(sizes[1])], counts, until=until, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    lengths = [size // (count * world_size) for size, count in zip(sizes, counts, strict=True)]
    assert {len(sampler) for sampler in samplers} == {max(1, max(lengths) if until == "longest" else min(lengths))}

    batches = [batch for step in zip(*(take(sampler, 12) for sampler in samplers), strict=True) for batch in step]
    assert all([which for which, _ in batch] == [0] * counts[0] + [1] * counts[1] for batch in batches)
    for which, size in enumerate(sizes):
        drawn = indices_of(batches, which)
        for start in range(0, len(drawn), size):
            one = drawn[start : start + size]
            assert len(set(one)) == len(one) and 0 <= min(one) <= max(one) < size


def test_the_order_is_that_of_a_mix_with_one_lane():
    sources = [[(0, index) for index in range(50)], [(1, index) for index in range(9)]]

    assert list(FixedCountSampler(sources, [4, 2], seed=3)) == list(Mix(sources, [4, 2], seed=3, collate_fn=list))


def test_a_billion_samples_take_no_memory():
    tracemalloc.start()
    batches = list(islice(FixedCountSampler([10**9, 10**8], [84, 42]), 10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 2_000_000
    assert len(set(indices_of(batches, 0))) == 840
    assert max(indices_of(batches, 0)) > 9 * 10**8


@pytest.mark.parametrize("entry", [int, lambda size: RandomSampler(range(size))], ids=["length", "sampler"])
def test_each_epoch_has_a_new_order_and_set_epoch_chooses_it(entry):
    sampler = FixedCountSampler([entry(40), entry(7)], [4, 2])
    iter(sampler)  # never used, as a DataLoader's first is not
    epochs = [list(sampler) for _ in range(4)]

    assert len({tuple(indices_of(epoch, 0)) for epoch in epochs}) == 4
    assert all(sorted(indices_of(epoch, 0)) == list(range(40)) for epoch in epochs)
    sampler.set_epoch(0)
    assert list(sampler) == epochs[0]
    sampler.set_epoch(2)
    assert next(iter(sampler)) == epochs[2][0]
    assert list(sampler) == epochs[3]


def test_a_distributed_sampler_gets_the_epoch_and_is_not_split_twice():
    def distributed(size, rank):
        return DistributedSampler(range(size), num_replicas=2, rank=rank)

    small = []
    for rank in range(2):
        inner, alone = distributed(48, rank), distributed(48, rank)
        sampler = FixedCountSampler([inner, distributed(12, rank), 48], [4, 3, 4], rank=rank, world_size=2)
        sampler.set_epoch(3)
        alone.set_epoch(3)
        assert inner.epoch == 3
        batches = list(sampler)
        assert len(batches) == 6
        assert indices_of(batches, 0) == list(alone)
        small.append(passes_of(indices_of(batches, 1), 6))

    assert [sorted(one + other) for one, other in zip(*small, strict=True)] == [list(range(12))] * 3
    assert len(set(map(tuple, small[0]))) == 3


def test_on_several_ranks_a_sampler_that_does_not_split_itself_is_refused(monkeypatch):
    early = FixedCountSampler([RandomSampler(range(8))], [2])
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")

    with pytest.raises(
        ConfigError, match=r"RandomSampler, does not split itself.*its dataset instead, or world_size=1"
    ):
        iter(early)
    assert len(list(FixedCountSampler([RandomSampler(range(8))], [2], world_size=1))) == 4
    assert len(list(FixedCountSampler([range(8)], [2]))) == 2
    with pytest.raises(ConfigError, match="among 4 ranks, but the datasets would be split among 2"):
        len(FixedCountSampler([DistributedSampler(range(8), 4, 0), 8], [1, 1]))


def test_a_schedule_counts_steps_across_epochs():
    schedule = Schedule({0: [4, 0, 0], 3: [1, 2, 1]})
    sampler = FixedCountSampler([8, 6, SequentialSampler(range(9))], schedule)
    batches = take(sampler, 6)

    assert len(sampler) == 2
    assert [[which for which, _ in batch] for batch in batches] == [[0] * 4] * 3 + [[0, 1, 1, 2]] * 3
    assert sorted(indices_of(batches, 1)) == list(range(6))
    assert indices_of(batches, 2) == [0, 1, 2]


@pytest.mark.parametrize(
    ("samplers", "counts", "options", "words"),
    [
        ([], [], {}, "a list with an entry for each source"),
        (RandomSampler(range(4)), [1], {}, "a list with an entry for each source"),
        ([4, 4], [1], {}, "2 sources but 1 counts"),
        ([4], [0], {}, "Every count is 0"),
        ([4, []], [1, 1], {}, "Source 1 is empty"),
        ([4.5], [1], {}, "length of source 0 must be a whole number"),
        ([2**70], [1], {}, "at most 2"),
        ([BatchSampler(range(4), 2, False)], [1], {}, "single indices"),
        ([None], [1], {}, "is a NoneType"),
        ([Endless()], [1], {}, r"needs a source with a len\(\)"),
        ([4], [1], {"until": "once"}, 'A Mix also takes "once"'),
    ],
)
def test_wrong_arguments_are_refused_at_once(samplers, counts, options, words):
    with pytest.raises(ConfigError, match=words):
        FixedCountSampler(samplers, counts, **options)


def test_streams_are_sent_to_a_mix():
    shards = Shards(Path(__file__).parents[2] / "shards" / "printed")

    with pytest.raises(ConfigError, match="Use IndexedShards"):
        TupleIndexDataset([shards])
    with pytest.raises(ConfigError, match="Streams go in a Mix"):
        FixedCountSampler([shards], [1])


def test_a_sampler_that_cannot_start_again_raises_rather_than_give_a_short_batch():
    with pytest.raises(SampleError, match="Sampler 1 gave no index in its pass 2"):
        list(FixedCountSampler([10, iter(range(3))], [1, 2]))
