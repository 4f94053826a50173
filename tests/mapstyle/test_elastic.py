"""The sampler on other numbers of ranks, and under torchdata's StatefulDataLoader."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from streammix import FixedCountSampler, Schedule, TupleIndexDataset
from streammix.errors import ConfigError, StateError
from tests.support.runs import stored, take

STORED = Path(__file__).parents[1] / "stored"

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def leg(make, world_size, steps, state):
    """The batches by step and rank, and the last rank's state. Each epoch is drawn ahead to its end."""
    ranks = []
    for rank in range(world_size):
        sampler, batches, done = make(rank=rank, world_size=world_size), [], 0
        if state:
            sampler.load_state_dict(state)
        while len(batches) < steps:
            epoch = list(sampler)[: steps - len(batches)]
            batches, done = batches + epoch, len(epoch)
        ranks.append(batches)
    return list(zip(*ranks, strict=True)), stored(sampler.state_dict(done))


counts = st.tuples(st.integers(1, 4), st.integers(0, 3))


@pytest.mark.slow
@settings(max_examples=50)
@given(
    st.tuples(st.integers(1, 60), st.integers(1, 9)),
    st.tuples(counts, counts, st.integers(1, 15)),
    st.sampled_from(["longest", "shortest"]),
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 9)), min_size=2, max_size=5),
)
def test_any_walk_through_ranks_keeps_the_counts_and_neither_repeats_nor_skips(sizes, plan, until, legs):
    def make(**ranks):
        return FixedCountSampler(
            [range(sizes[0]), sizes[1]], Schedule({0: plan[0], plan[2]: plan[1]}), until=until, **ranks
        )

    steps, state = [], None
    for world_size, count in legs:
        more, state = leg(make, world_size, count, state)
        steps += more
    for step, batches in enumerate(steps):
        for batch in batches:
            assert Counter(which for which, _ in batch) == Counter(dict(enumerate(plan[step >= plan[2]])))
    for which in range(2):
        served = [index for batches in steps for batch in batches for one, index in batch if one == which]
        alone = take(FixedCountSampler(sizes, [1, 1]), len(served))
        assert served == [batch[which][1] for batch in alone]


def sampler_of(world_size, rank=0, counts=(2, 1), seed=0):
    return FixedCountSampler([48, 5], counts, seed=seed, rank=rank, world_size=world_size)


@pytest.mark.parametrize(("world_size", "done", "left"), [(1, 3, 18), (3, 3, 6), (4, 0, 6), (5, 11, 0), (1, 12, 0)])
def test_the_rest_of_the_epoch_keeps_its_samples(world_size, done, left):
    before, after = sampler_of(2), sampler_of(world_size)
    before.set_epoch(3)
    assert len(list(before)) == 12
    after.load_state_dict(before.state_dict(done))
    after.set_epoch(3)
    assert [len(list(after)), len(list(after))] == [left, len(after)]
    after.set_epoch(0)
    assert list(after) == list(sampler_of(world_size))


def test_other_ranks_excuse_no_other_change():
    list(before := sampler_of(2))
    for other, words in (sampler_of(3, seed=1), "seed"), (sampler_of(3, counts=(2, 2)), "samples drawn"):
        with pytest.raises(StateError, match=words):
            other.load_state_dict(before.state_dict(4))


@pytest.mark.parametrize("version", [2, 3])
def test_a_state_that_was_stored_after_a_change_of_ranks_still_resumes(version):
    example = json.loads((STORED / f"sampler-state-{version}.json").read_text())
    sampler = sampler_of(3, 1)
    sampler.load_state_dict(example["state"])
    assert example["state"]["format"] == version
    assert stored(take(sampler, 9)) == example["next"]


def stateful(world_size=1, rank=0, torch_sampler=False, **options):
    torch.manual_seed(0)
    entries = [12, RandomSampler(range(5)) if torch_sampler else 5]
    sampler = FixedCountSampler(entries, [3, 2], rank=rank, world_size=world_size)
    dataset = TupleIndexDataset([range(12), range(100, 105)])
    return StatefulDataLoader(dataset, batch_sampler=sampler, collate_fn=list, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "sets_epoch"),
    [
        ({}, False),
        ({"torch_sampler": True}, True),
        ({"num_workers": 2, "torch_sampler": True}, False),
        pytest.param({"num_workers": 2, "persistent_workers": True}, True, marks=pytest.mark.slow),
        pytest.param({"num_workers": 1, "snapshot_every_n_steps": 3}, False, marks=pytest.mark.slow),
    ],
)
def test_a_stateful_dataloader_resumes_within_an_epoch_at_its_last_step_and_after_it(options, sets_epoch):
    def epochs(loader, first, last, after_each=lambda epoch: None):
        for epoch in range(first, last):
            if sets_epoch:
                loader.batch_sampler.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch
            after_each(epoch + 1)

    def save(epoch):
        saved.append((epoch, len(batches), loader.state_dict()))

    loader, batches, saved = stateful(**options), [], []
    for served in epochs(loader, 0, 3, save):
        batches.append(served)
        save(served[0])
    assert len(batches) == 12
    for epoch, done, state in saved[6:10]:
        (resumed := stateful(**options)).load_state_dict(state)
        assert list(epochs(resumed, epoch, 3)) == batches[done:]


def test_a_stateful_dataloader_with_workers_goes_on_over_other_ranks():
    loaders = [stateful(2, rank, num_workers=1) for rank in range(2)]
    served = [batch for loader in loaders for batch in islice(loader, 1)]
    (alone := stateful(num_workers=1)).load_state_dict(loaders[1].state_dict())
    assert served + list(alone) == list(stateful())


def test_a_state_needs_the_count_unless_torchdata_itself_asks():
    assert stateful().state_dict()
    with pytest.raises(ConfigError, match="needs the number of batches that have arrived"):
        sampler_of(1).state_dict()
