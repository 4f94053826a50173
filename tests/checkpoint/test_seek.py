"""Going to a step without a state, and to an epoch through set_epoch."""

import random

import pytest

from streammix import Loader, Mix, Schedule, Shards
from streammix.errors import ConfigError
from tests.support.runs import keys_of, run_ranks, stored, take
from tests.support.shards import write_source

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This state has", "ignore:This DataLoader")


@pytest.fixture
def keys(tmp_path):
    return write_source(tmp_path / "a", [14, 10])


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "step"), [(0, 0), (0, 5), (0, 13), (2, 13)])
def test_counted_sources_arrive_at_the_unbroken_runs_batches_draws_and_epoch(tmp_path, keys, workers, step):
    sources = [Shards(tmp_path / "a").map(lambda one: one | {"noise": random.random()}), range(7)]
    weights = Schedule({0: [3, 1], 4: [1, 1.3]})
    mix = Mix(sources, weights=weights, batch_size=5, steps_per_epoch=5, collate_fn=list, rank=1, world_size=2)
    with Loader(mix, num_workers=workers) as loader:
        unbroken = take(loader, 20)
        loader.seek(step)
        assert loader.state_dict()["step"] == step
        assert list(loader) == unbroken[step : step // 5 * 5 + 5]
        assert list(loader) == unbroken[step // 5 * 5 + 5 :][:5]


@pytest.mark.parametrize("stages", [lambda s: s, lambda s: s.flat_map(lambda one: [one])])
def test_other_sources_begin_a_whole_new_pass_which_resumes_on_other_ranks(tmp_path, keys, stages):
    def make(**ranks):
        return Mix([stages(Shards(tmp_path / "a", index=False))], [4], steps_per_epoch=9, collate_fn=list, **ranks)

    loader, orders = Loader(make()), set()
    for step in (0, 1, 6, 10**9):
        loader.seek(step)
        orders.add(tuple(order := keys_of(take(loader, 6))))
        assert sorted(order) == keys
    assert len(orders) == 4
    assert loader.stats()["0/passes"] == 1
    loader.seek(100)
    first = take(loader, 1)
    middle, states = run_ranks(make, 2, 1, state=stored(loader.state_dict()))
    assert sorted(keys_of(first + middle + run_ranks(make, 1, 3, state=states)[0])) == keys


def test_a_pass_is_entered_midway_only_where_that_is_exact(tmp_path, keys):
    loader = Loader(Mix([Shards(tmp_path / "a")], [5], until="once", collate_fn=list))
    whole = list(loader)
    loader.seek(3)
    assert list(loader) == whole[3:]
    for options in {}, {"pad": False}:
        with pytest.raises(ConfigError, match="Use load_state_dict, or start it anew"):
            Loader(Mix([Shards(tmp_path / "a").select(bool)], [5], until="once", **options)).seek(3)


@pytest.mark.parametrize("step", [-1, 1.5, "3", True, 2**40])
def test_a_wrong_step_is_refused_and_moves_nothing(step):
    loader = Loader(Mix([range(9)], [2]))
    take(loader, 2)
    with pytest.raises(ConfigError, match="step"):
        loader.seek(step)
    assert loader.state_dict()["step"] == 2


@pytest.mark.parametrize("told", ["loader", "mix"])
def test_set_epoch_moves_only_a_new_loader(told):
    def make(epoch=None):
        mix = Mix([range(9)], [2], collate_fn=list)
        loader = Loader(mix)
        loader.state_dict()
        if epoch is not None:
            (loader if told == "loader" else mix).set_epoch(epoch)
        return loader

    unbroken = make()
    epochs = [list(unbroken) for _ in range(9)]
    restarted = make(7)
    assert list(restarted) == epochs[7]
    restarted.set_epoch(2)
    assert list(restarted) == epochs[8]
    (sought := make(7)).seek(0)
    assert list(sought) == epochs[0]
    (resumed := make(7)).load_state_dict(sought.state_dict())
    resumed.set_epoch(5)
    assert list(resumed) == epochs[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_at_one_batch_does_not_keep_a_restart_from_its_epoch(workers):
    mix = Mix([range(40), range(100, 140)], weights=[1, 1], batch_size=4, steps_per_epoch=5, collate_fn=list)
    new, looked_at = Loader(mix, num_workers=workers), Loader(mix, num_workers=workers)
    next(iter(looked_at))
    for loader in new, looked_at:
        loader.set_weights([0, 1])
        loader.set_epoch(2)
    assert list(looked_at) == list(new)
    assert looked_at.state_dict()["step"] == 15


@pytest.mark.parametrize(("before", "epochs", "step"), [(0, [0, 1, 2], 6), (1, [0, 1], 5), (5, [3], 7)])
def test_set_epoch_skips_nothing_in_a_loop_of_short_epochs_or_after_a_whole_one(before, epochs, step):
    loader = Loader(Mix([range(40)], [2], steps_per_epoch=5))
    take(loader, before)
    for epoch in epochs:
        loader.set_epoch(epoch)
        take(loader, 2)
    assert loader.state_dict()["step"] == step


def test_the_epochs_that_a_mix_counts_for_itself_never_move_a_loader():
    mix = Mix([range(9)], [2], collate_fn=list)
    first, second = list(mix), list(mix)
    assert list(Loader(mix)) == first != second


def test_set_epoch_keeps_weights_that_were_set_before_and_counts_in_the_ranks_that_come_later(monkeypatch):
    loader = Loader(Mix([range(40), range(100, 140)], weights=[1, 1], batch_size=4, collate_fn=list))
    loader.set_weights([0, 1])
    loader.set_epoch(3)
    assert loader.state_dict()["step"] == 3 * 20
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert min(next(iter(loader))) >= 100
    assert loader.state_dict()["step"] == 3 * 10 + 1
