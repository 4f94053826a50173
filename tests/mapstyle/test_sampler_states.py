"""The sampler's resume on the same ranks."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from streammix import FixedCountSampler, Schedule, TupleIndexDataset
from streammix.errors import ConfigError, StateError
from tests.mapstyle.samplers import Endless, indices_of
from tests.support.runs import stored, take

STORED_STATE = Path(__file__).parents[1] / "stored" / "sampler-state-1.json"


class OwnGenerator(Sampler):
    """Each pass depends on all those before it."""

    def __init__(self, size, seed):
        self.size, self.rng = size, np.random.default_rng(seed)

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(self.rng.permutation(self.size))


def every_kind(rank=0, world_size=1):
    entries = [
        *(23, RandomSampler(range(5)), SequentialSampler(range(7)), WeightedRandomSampler([1, 2, 3], 4)),
        *(RandomSampler(range(6), generator=torch.Generator().manual_seed(1)), OwnGenerator(5, seed=2), Endless()),
        DistributedSampler(range(5), 1, 0),
    ]
    return FixedCountSampler(entries, Schedule({0: [4] + [2] * 7, 7: [1] * 8}), rank=rank, world_size=world_size)


def test_every_kind_of_source_resumes_at_every_step_however_far_it_was_drawn_ahead():
    sampler, batches, states = every_kind(), [], []
    for _ in range(3):
        epoch = list(sampler)
        states += [(len(batches) + done, stored(sampler.state_dict(done))) for done in range(len(epoch) + 1)]
        batches += epoch
    batches += list(sampler)

    for step, state in states:
        resumed, again = every_kind(), every_kind()
        resumed.load_state_dict(state)
        assert resumed.state_dict(0) == state
        rest = list(resumed)
        assert rest == batches[step : (step // 5 + 1) * 5]
        again.load_state_dict(stored(resumed.state_dict(1)))
        assert take(again, 4) == batches[step + 1 : step + 5]


@pytest.mark.slow
def test_a_resume_through_a_prefetching_dataloader_gives_the_very_next_batch():
    def make():
        sampler = FixedCountSampler([RandomSampler(range(60)), 9], [4, 2])
        return sampler, DataLoader(TupleIndexDataset([range(60), range(9)]), batch_sampler=sampler, num_workers=2)

    sampler, loader = make()
    batches = []
    for done, batch in enumerate(loader, 1):
        batches.append(batch.tolist())
        if done == 4:
            state = stored(sampler.state_dict(done))
    batches += [batch.tolist() for batch in loader]

    sampler, loader = make()
    sampler.load_state_dict(state)
    assert [batch.tolist() for _ in range(2) for batch in loader] == batches[4:]


def test_set_epoch_keeps_the_place_of_a_loaded_state_and_refuses_to_go_back():
    sampler, resumed = FixedCountSampler([20], [4]), FixedCountSampler([20], [4])
    sampler.set_epoch(2)
    epoch = list(sampler)

    for done in (3, 5):
        resumed.load_state_dict(sampler.state_dict(done))
        resumed.set_epoch(2)
        assert list(resumed) == epoch[done:]
    resumed.load_state_dict(sampler.state_dict(3))
    with pytest.raises(ConfigError, match="goes back before the loaded state"):
        resumed.set_epoch(0)


def test_one_ranks_state_resumes_every_rank():
    def make(rank):
        return FixedCountSampler([40, DistributedSampler(range(10), 2, rank)], [4, 2], rank=rank, world_size=2)

    saver, resumed = make(0), make(1)
    list(saver)
    resumed.load_state_dict(saver.state_dict(2))

    assert list(resumed) == list(make(1))[2:]


def test_a_state_that_does_not_fit_is_refused():
    def make(size=20, counts=(4, 2), order=0, **options):
        return FixedCountSampler([size, OwnGenerator(9, order)], counts, **options)

    sampler = make()
    list(sampler)
    state = sampler.state_dict(3)

    for other, words in [
        (make(seed=1), "seed 0, but this sampler has 1"),
        (make(size=21), "length 20.*length 21"),
        (make(counts=(4, 3)), "samples drawn so far"),
        (make(order=1), "does not repeat the order"),
    ]:
        with pytest.raises(StateError, match=words):
            other.load_state_dict(state)
    split = FixedCountSampler([20, DistributedSampler(range(9), 2, 0)], [4, 2], rank=0, world_size=2)
    with pytest.raises(StateError, match="world_size 1, but this sampler has 2, and a torch sampler"):
        split.load_state_dict(state)
    with pytest.raises(StateError, match="damaged"):
        make().load_state_dict(state | {"step": 0})
    with pytest.raises(ConfigError, match="batches_done is 6, but this iteration has yielded only 5"):
        sampler.state_dict(6)


def test_the_counts_still_to_come_may_change_at_a_resume():
    sampler, resumed = FixedCountSampler([20, 6], [4, 2]), FixedCountSampler([20, 6], Schedule({0: [4, 2], 3: [8, 0]}))
    before = list(sampler)[:3]
    resumed.load_state_dict(sampler.state_dict(3))

    assert sorted(indices_of([*before, next(iter(resumed))], 0)) == list(range(20))


def test_a_stored_state_of_format_1_still_resumes():
    example = json.loads(STORED_STATE.read_text())
    sampler = FixedCountSampler([10_000, 7, SequentialSampler(range(5))], [3, 2, 1], seed=4)
    sampler.load_state_dict(example["state"])

    assert stored(next(iter(sampler))) == example["next"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_state_goes_through_torch_distributed_checkpoint(tmp_path):
    sampler = every_kind()
    list(sampler)
    epoch = list(sampler)
    dcp.save({"sampler": sampler.state_dict(2)}, checkpoint_id=tmp_path)

    resumed = every_kind()
    checkpoint = {"sampler": resumed.state_dict(0)}
    dcp.load(checkpoint, checkpoint_id=tmp_path)
    resumed.load_state_dict(checkpoint["sampler"])

    assert list(resumed) == epoch[2:]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda sampler: pickle.loads(pickle.dumps(sampler))])
def test_a_sampler_in_use_can_be_copied(clone):
    sampler = FixedCountSampler([20, RandomSampler(range(7))], [4, 2])
    list(sampler)

    assert list(clone(sampler)) == list(sampler)
