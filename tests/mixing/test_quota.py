import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streammix import Schedule
from streammix.mixing.phases import phase_step
from streammix.mixing.quota import ONE, Quota
from streammix.mixing.weights import WeightSchedule

weights = st.lists(st.sampled_from([0, 0.01, 0.3, 1, 2.5, 7]), min_size=3, max_size=3).filter(any)


def quotas(weight_schedule, lanes, world_size=1):
    return [Quota(weight_schedule.spans(name, 0, 0, world_size), lanes) for name in weight_schedule.names]


@pytest.mark.slow
@settings(max_examples=40)
@given(weights, weights, st.integers(1, 30), st.integers(1, 9), st.sampled_from([1, 2, 6]))
def test_closed_forms_agree_with_counting(first, second, change, size, lanes):
    weight_schedule = WeightSchedule.of("abc", None, Schedule({0: first, change: second}), size)
    table = np.array([[quota.count(batch) for batch in range(60)] for quota in quotas(weight_schedule, lanes)])
    assert (table.sum(axis=0) == size).all()
    for quota, counts in zip(quotas(weight_schedule, lanes), table, strict=True):
        batches = np.repeat(np.arange(60), counts)
        assert [quota.total(batch) for batch in range(61)] == [0, *np.cumsum(counts)]
        for draw in range(0, len(batches), 23):
            lane, before = batches[draw] % lanes, np.bincount(batches[:draw] % lanes, minlength=lanes)
            assert quota.batch_of(draw) == batches[draw]
            assert np.array_equal(quota.by_lane(draw), before)
            assert quota.draw_of(int(lane), int(before[lane])) == draw


@pytest.mark.parametrize("lanes", [1, 8, 89, 1024])
def test_a_hundred_weights_stay_within_the_stated_bound(lanes):
    rng = random.Random(lanes)
    amounts = [rng.random() ** 4 for _ in range(100)]
    weight_schedule = WeightSchedule.of([str(number) for number in range(100)], None, amounts, 32)
    for quota, amount in zip(quotas(weight_schedule, lanes), amounts, strict=True):
        share = 32 * amount / sum(amounts)
        for batch in (rng.randrange(10**power) for power in range(1, 7)):
            assert quota.count(batch) in (int(share), int(share) + 1)
            assert abs(quota.total(batch) - share * batch) <= 16
            assert abs(quota.lane_total(0, batch * lanes) - share * batch) <= 16


def test_a_rare_source_is_spread_over_steps_and_lanes():
    lanes = 64
    rare = quotas(WeightSchedule.of("ab", None, [1, 32 * 64 - 1], 32), lanes)[0]
    table = np.array([rare.count(batch) for batch in range(lanes * 640)]).reshape(-1, lanes)
    assert table.sum(axis=1).max() <= 4  # one a step on average
    assert 6 <= table.sum(axis=0).min() <= table.sum(axis=0).max() <= 14  # ten a lane


def test_weights_that_come_out_whole_give_constant_counts():
    assert WeightSchedule.of("abc", None, [0.1, 0.2, 0.7], 10).shares == ((ONE, 2 * ONE, 7 * ONE),)


def test_totals_hold_far_beyond_a_period_of_the_phase():
    rare = quotas(WeightSchedule.of("ab", None, [1, 31_999], 32), 4)[0]
    counts = rare.by_lane(10**9)
    assert counts.sum() == 10**9
    assert counts.max() - counts.min() < 40


def test_the_phase_steps_are_those_that_stored_states_rest_on():
    steps = {1: 369816645, 2: 382513348, 7: 1347807675, 8: 497678196, 11: 665617057, 16: 568141845}
    assert {lanes: phase_step(lanes) for lanes in steps} == steps
