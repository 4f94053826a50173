"""Random draws that no `set_epoch` and no `rng` argument governs."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from streammix import IndexedShards, Loader, Mix, Stream
from tests.support.runs import run_ranks, take
from tests.support.shards import write_source


def draw(*_):
    return random.random(), np.random.random(), torch.rand(1, dtype=torch.float64).item()


def two_draws(*_):
    yield draw()
    yield draw()


def seed_trainer():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


STAGES = {
    "threads": lambda source: source.map(draw, threads=2),
    "rng": lambda source: source.map(draw, rng=True),
    "rng in a generator": lambda source: source.flat_map(two_draws, rng=True),
    "threads after a pool": lambda source: source.shuffle(8).map(draw, threads=2),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "workers"),
    [
        ("threads", 0),
        ("threads after a pool", 0),
        ("rng", 1),
        *(pytest.param(stage, 2, marks=pytest.mark.slow) for stage in STAGES),
    ],
)
def test_global_draws_differ_on_each_rank_and_after_a_resume_and_leave_the_trainer_alone(stage, workers):
    def make(**ranks):
        seed_trainer()
        source = STAGES[stage](Stream(range(900), split=True))
        return Mix([source], [4], steps_per_epoch=99, collate_fn=list, **ranks)

    before, states = run_ranks(make, 2, 12, workers=workers)
    after, _ = run_ranks(make, 2, 12, workers=workers, state=states)
    numbers = [number for batch in before + after for sample in batch for number in sample]
    assert len(set(numbers)) == len(numbers) == 2 * 24 * 4 * 3
    following = draw()
    seed_trainer()
    assert following == draw()


def test_a_stage_that_begins_to_draw_late_has_each_workers_own_draws():
    def make(**ranks):
        source = Stream(range(900), split=True).map(lambda number: draw() if number >= 200 else (), threads=2)
        return Mix([source], [10], steps_per_epoch=99, collate_fn=list, **ranks)

    batches, _ = run_ranks(make, 2, 15, workers=1)
    numbers = [number for batch in batches for sample in batch for number in sample]
    assert len(set(numbers)) == len(numbers) == 100 * 3


@pytest.fixture
def indexed(tmp_path):
    write_source(tmp_path, [6])
    return IndexedShards(tmp_path).map(lambda _, rng: rng.random(), rng=True)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_indexed_shards_draw_afresh_each_time(indexed, options):
    loader = DataLoader(Subset(indexed, [0, 0, 1, 2]), batch_size=2, collate_fn=list, **options)
    assert len({number for _ in range(3) for batch in loader for number in batch}) == 12


def test_torchs_seed_or_set_epoch_decides_the_draws_of_indexed_shards(indexed):
    draws = [torch.manual_seed(seed) and indexed[0] for seed in (1, 2, 1)]
    assert draws[0] == draws[2] != draws[1]
    indexed.set_epoch(0)
    assert indexed[0] == indexed[0]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_mix_reproduces_the_fresh_draws_of_indexed_shards(indexed, is_wrapped):
    mix = Mix([Subset(indexed, range(6)) if is_wrapped else indexed], [3], collate_fn=list)
    loader, resumed = Loader(mix), Loader(mix)
    before = take(loader, 3)
    resumed.load_state_dict(loader.state_dict())
    after = take(loader, 3)
    assert take(resumed, 3) == after
    assert len({number for batch in before + after for number in batch}) == 18
