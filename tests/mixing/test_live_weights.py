"""Weights that move while a run goes on: set_weights, ramps and balance."""

import json
import math
import os
import random
import time
from collections import Counter
from functools import partial

import pytest
from msgspec.structs import replace

from streammix import Loader, Mix, Schedule, Shards, Stream, balance
from streammix.checkpoint.stored import load, save
from streammix.errors import ConfigError, StateError
from tests.support.runs import run_ranks, stored, take
from tests.support.shards import write_source

NAMES = ["a", "b", "c"]
THOUSANDS = {name: range(1000 * place, 1000 * place + 997) for place, name in enumerate(NAMES)}


def mix(**options):
    amounts = {} if "counts" in options else {"weights": [1, 1, 2], "batch_size": 8}
    return Mix(THOUSANDS, **{"steps_per_epoch": 50, "collate_fn": list} | amounts | options)


def counts_in(batch):
    return [sum(number // 1000 == place for number in batch) for place in range(3)]


@pytest.mark.slow
def test_10_000_changes_keep_the_totals_and_the_state_small():
    rng, owed, sizes = random.Random(0), [0.0] * 3, {}
    with Loader(mix(steps_per_epoch=10_000)) as loader:
        batches = iter(loader)
        for step in range(10_000):
            weights = [rng.random() ** 4, rng.choice([0, rng.random()]), 0.01]
            assert loader.set_weights(weights) == step
            counts, shares = counts_in(next(batches)), [8 * weight / sum(weights) for weight in weights]
            owed = [deficit + share - count for deficit, share, count in zip(owed, shares, counts, strict=True)]
            assert sum(counts) == 8
            assert all(abs(count - share) < 1.001 for count, share in zip(counts, shares, strict=True))
            assert max(map(abs, owed)) < 16
            if step + 1 in (100, 10_000):
                sizes[step + 1] = len(json.dumps(loader.state_dict()))
    assert sizes[10_000] <= 1.1 * sizes[100]  # its numbers have more digits


def steered(loader, steps, pause=0):
    batches = []
    for step in steps:
        loader.set_weights({"a": step % 3, "b": 0.3, "c": step % 2})
        batches += take(loader, 1)
        time.sleep(pause)
    return batches


def test_a_change_holds_from_the_step_that_it_names_and_the_workers_stay():
    with Loader(mix(collate_fn=lambda numbers: (numbers, os.getpid())), num_workers=2) as loader:
        before = take(loader, 3)
        assert loader.set_weights({"a": 0, "b": 1, "c": 0}) == 3 + 4
        after = take(loader, 8)
    assert [counts_in(numbers) for numbers, _ in after] == [[2, 2, 4]] * 4 + [[0, 8, 0]] * 4
    assert len({worker for _, worker in before + after}) == 2


def test_timing_changes_no_batch_and_a_resume_carries_the_pending_changes():
    with Loader(mix(), num_workers=2) as hasty:
        expected = steered(hasty, range(20))
    with Loader(mix(), num_workers=2) as slow, Loader(mix(), num_workers=2) as resumed:
        batches = steered(slow, range(9), pause=0.02)
        resumed.load_state_dict(stored(slow.state_dict()))
        assert batches + steered(resumed, range(9, 20)) == expected


def test_a_source_goes_to_zero_and_comes_back_with_nothing_fetched_twice(tmp_path):
    keys = write_source(tmp_path / "a", [300, 300])
    sources = {"a": Shards(tmp_path / "a", index=True), "b": range(50)}
    options = {"weights": [1, 1], "batch_size": 4, "steps_per_epoch": 9, "buffer": "200kB", "by_source": True}
    with Loader(Mix(sources, **options)) as loader:
        served = []
        for step in range(250):
            loader.set_weights([step % 2, 1 - step % 2])
            served += take(loader, 1)[0].get("a", {}).get("__key__", [])
        assert loader.stats()["a/bytes"] < 1.05 * sum(path.stat().st_size for path in (tmp_path / "a").glob("*.tar"))
    assert len(served) == len(set(served) & set(keys)) == 500


def test_a_mix_of_counts_takes_counts():
    with Loader(mix(counts=Schedule({0: [1, 1, 1], 3: [9, 9, 9]}))) as loader:
        loader.set_weights({"a": 5, "b": 0, "c": 2})
        assert [counts_in(batch) for batch in take(loader, 5)] == [[5, 0, 2]] * 5
        with pytest.raises(ConfigError, match="count"):
            loader.set_weights([0.5, 0.25, 0.25])


@pytest.mark.parametrize(
    "wrong",
    [{"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1, "d": 1}, [1, -1, 1], [1, math.nan, 1], [1, math.inf, 1], [0] * 3, None],
    ids=str,
)
def test_wrong_weights_are_refused_and_the_run_goes_on_as_it_was(wrong):
    with Loader(mix()) as loader, Loader(mix()) as undisturbed:
        batches = take(loader, 2)
        with pytest.raises(ConfigError):
            loader.set_weights(wrong)
        assert batches + take(loader, 3) == take(undisturbed, 5)


def test_a_single_pass_has_no_weights_to_change():
    with pytest.raises(ConfigError, match="once"):
        Loader(mix(until="once", steps_per_epoch=None)).set_weights([1, 1, 1])


@pytest.mark.parametrize("second", [[[1, 2, 3], [1, 1, 1]], [[1, 1, 1]], []], ids=["for a while", "later", "never"])
def test_ranks_that_were_steered_apart_are_found_out(second):
    states = []
    for rank, changes in enumerate([[[3, 2, 1], [1, 1, 1]], second]):
        with Loader(mix(rank=rank, world_size=2)) as loader:
            for weights in [None] * (2 - len(changes)) + changes:
                if weights:
                    loader.set_weights(weights)
                take(loader, 3)
            states.append(stored(loader.state_dict()))
    with pytest.raises(StateError, match="set_weights"):
        Loader(mix()).load_state_dict(states)


def test_other_weights_in_the_mix_replace_the_live_ones_with_a_warning():
    with Loader(mix()) as loader, Loader(mix(weights=[0, 0, 1])) as resumed:
        steered(loader, range(4))
        with pytest.warns(UserWarning, match="replace those that set_weights gave"):
            resumed.load_state_dict(loader.state_dict())
        assert counts_in(take(resumed, 1)[0]) == [0, 0, 8]


def as_migrated(state):
    loaded = load(state)
    return save(replace(loaded, live_weights=replace(loaded.live_weights, over_lanes=False, amounts=())))


def by_name(amounts, what="weights", **options):
    sizes = {"batch_size": 12} if what == "weights" else {}
    sources = dict.fromkeys(amounts, range(1000))
    return Loader(Mix(sources, **{what: amounts} | sizes | options, by_source=True))


@pytest.mark.parametrize(
    ("what", "edited", "expected"),
    [
        ("weights", {"a": 1, "b": 1, "c": 1, "new": 0}, {"a": 9, "c": 3}),
        ("weights", {"new": 1.5, "c": 1, "b": 1, "a": 1}, {"new": 4, "a": 6, "c": 2}),
        ("weights", {"a": 1, "b": 1}, {"a": 12}),
        ("counts", {"a": 1, "b": 1, "c": 1, "new": 5}, {"a": 3, "c": 1, "new": 5}),
    ],
)
@pytest.mark.parametrize("lanes", [1, 2])
def test_live_weights_stay_when_sources_are_added_or_removed(what, edited, expected, lanes):
    loader = by_name({"a": 1, "b": 1, "c": 1}, what)
    loader.set_weights({"a": 3, "b": 0, "c": 1})
    for _ in range(2):
        take(loader, 3)
        state, loader = stored(loader.state_dict()), by_name(edited, what, lanes=lanes)
        loader.load_state_dict(state)
        assert [{name: len(part) for name, part in batch.items()} for batch in take(loader, 3)] == [expected] * 3


def test_the_live_weights_of_an_older_state_stay_when_an_idle_source_is_added():
    loader, resumed = by_name({"a": 1, "b": 2}), by_name({"new": 0, "a": 1, "b": 2})
    loader.set_weights({"a": 1, "b": 0})
    take(loader, 3)
    resumed.load_state_dict(as_migrated(loader.state_dict()))
    assert list(take(resumed, 1)[0]) == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("live", [False, True])
def test_rare_sources_get_their_shares_over_many_lanes(live):
    weights, rare = [0.99, 0.006, 0.004], [0.0, 0.0]
    ramp = Schedule({0: weights, 10**6: weights, 2 * 10**6: [1, 1, 1]}, ramp=True)
    with Loader(mix(weights=[1, 0, 0] if live else ramp, lanes=64)) as loader:
        if live:
            loader.set_weights(weights)
        for batch in take(loader, 64 * 12):
            rare = [
                off + count - 8 * one for off, count, one in zip(rare, counts_in(batch)[1:], weights[1:], strict=True)
            ]
            assert max(map(abs, rare)) < 16


@pytest.mark.slow
def test_many_lanes_each_keep_their_totals_under_erratic_weights():
    rng, owed = random.Random(0), [0.0] * 9
    with Loader(mix(lanes=9, steps_per_epoch=18_000)) as loader:
        batches = iter(loader)
        for step in range(18_000):
            share = rng.random()
            loader.set_weights([share, 1 - share, 0])
            owed[step % 9] += 8 * share - counts_in(next(batches))[0]
            assert abs(owed[step % 9]) < 16


@pytest.mark.parametrize("pooled", ["group_by", "sort_by"])
def test_a_rare_source_gets_its_share_of_small_pools_over_many_lanes(pooled):
    sources = [getattr(Stream(items, split=True), pooled)(lambda _: 5, pool=8) for items in ([1] * 9000, [-1] * 9000)]
    size = {"batch_size": 8} if pooled == "group_by" else {"batch_length": 40}
    job = Mix(sources, weights=[0.99, 0.01], **size, lanes=40, steps_per_epoch=40 * 2, collate_fn=list)
    served = [number for batch in Loader(job) for number in batch]
    assert abs(served.count(-1) - 0.01 * len(served)) < 16


def test_an_older_state_keeps_its_rounding_on_many_lanes():
    make = partial(mix, weights=Schedule({0: [0.99, 0.01, 0], 10**6: [0.99, 0.01, 0]}, ramp=True), lanes=16)
    loader = Loader(make())
    loader.load_state_dict(as_migrated(loader.state_dict()))
    assert [counts_in(batch)[1] for batch in take(loader, 16 * 7)] == [0] * 16 * 6 + [1] * 16
    assert not load(loader.state_dict()).live_weights.over_lanes


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [(2, 4), (9, 12)])
def test_what_is_owed_is_carried_through_changes_of_lanes(lanes):
    ramp, state, rare = Schedule({0: [0.99, 0.01, 0], 10**6: [0.99, 0.01, 0]}, ramp=True), None, 0
    for leg in range(40):
        with Loader(mix(weights=ramp, lanes=lanes[leg % 2])) as loader:
            if state:
                loader.load_state_dict(state)
            rare += sum(counts_in(batch)[1] for batch in take(loader, 12))
            state = stored(loader.state_dict())
    assert abs(rare - 40 * 12 * 8 * 0.01) < 16


def test_a_ramp_moves_the_counts_linearly_on_every_rank():
    ramp = Schedule({0: [1, 0, 0], 40: [0, 1, 0], 60: [0, 1, 1]}, ramp=True)
    batches, _ = run_ranks(lambda **ranks: mix(weights=ramp, batch_size=80, **ranks), 2, 70)
    counts = [counts_in(batch) for batch in batches]
    assert all(abs(one[1] - place // 2 * 2) <= 1 and not one[2] for place, one in enumerate(counts[:80]))
    assert counts[120:] == [[0, 40, 40]] * 20
    assert max(Counter(number for batch in batches[:8] for number in batch).values()) == 1


def test_counts_cannot_ramp():
    with pytest.raises(ConfigError, match="weights"):
        mix(counts=Schedule({0: [1, 1, 1], 9: [2, 2, 2]}, ramp=True))


def test_balance_follows_the_temperature_within_the_caps():
    sizes = {"a": 10_000, "b": 900, "c": 100, "none": 0}
    assert balance(sizes, total=5) == pytest.approx({name: size / 11_000 for name, size in sizes.items()})
    assert balance([4, 9], total=5, temperature=2) == pytest.approx([0.4, 0.6])
    capped = balance(sizes, total=10_000, temperature=math.inf, max_passes=4)
    assert capped == pytest.approx({"a": 0.6, "b": 0.36, "c": 0.04, "none": 0})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total": 41, "max_passes": 2}, "40 at most"),
        ({"total": 0}, "total"),
        ({"total": 1, "temperature": 0}, "temperature"),
        ({"total": 1, "max_passes": {"z": 1}}, "'z'"),
    ],
)
def test_balance_refuses_what_cannot_be_had(options, message):
    with pytest.raises(ConfigError, match=message):
        balance({"a": 15, "b": 5}, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "lanes", "prefetch"), [(0, 6, None), (2, None, 1), (2, 12, 3)])
def test_every_lane_of_every_rank_follows_each_change_also_through_a_restart(workers, lanes, prefetch):
    for rank in (0, 2):
        rng, due = random.Random(1), {0: [1, 2, 3]}
        job = mix(counts=due[0], lanes=lanes, rank=rank, world_size=3, steps_per_epoch=7)
        with Loader(job, num_workers=workers, prefetch_factor=prefetch) as loader:
            for step in range(40):
                assert counts_in(take(loader, 1)[0]) == due[max(at for at in due if at <= step)]
                for _ in range(rng.choice([0, 0, 1, 2])):
                    counts = [rng.randrange(4), rng.randrange(4), 1]
                    due[loader.set_weights(counts)] = counts
                if step == 20:
                    loader.close()
