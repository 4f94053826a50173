"""States stay small on many lanes, after many changes of lanes, and under long schedules."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streammix import Loader, Mix, Schedule, Shards
from streammix.mixing.quota import ONE, CountSpan, Quota
from streammix.order.assignment import Assignment, Counts, Memory
from streammix.order.layout import Layout
from streammix.order.rounds import shares_ahead
from streammix.order.window_schedule import WindowSchedule
from streammix.order.work import WorkRange
from tests.support.runs import run_ranks, stored, take
from tests.support.shards import write_source
from tests.support.states import opened


def size_of(state):
    return len(json.dumps(state))


def after(make, world_size, steps, state=None):
    """Rank 0's state."""
    with Loader(make(rank=0, world_size=world_size)) as loader:
        if state:
            loader.load_state_dict(state)
        take(loader, steps)
        return stored(loader.state_dict())


@pytest.mark.slow
def test_three_changes_of_8192_lanes_leave_a_state_under_four_times_its_size():
    def mix(**ranks):
        return Mix([range(10**9)], [32], steps_per_epoch=10**6, **ranks)

    first = state = after(mix, 8192, 3)
    for world_size in (8184, 8192, 4000):
        state = after(mix, world_size, 3, state)
    assert size_of(state) <= 4 * size_of(first)


def test_earlier_lanes_are_forgotten_once_their_passes_are_over():
    def mix(**ranks):
        return Mix([range(100_000)], [10], steps_per_epoch=7, **ranks)

    changed = after(mix, 300, 2, after(mix, 400, 2))
    assert "history" in opened(changed)["sources"]["0"]["assignment"]["backlog"]
    assert "history" not in opened(after(mix, 300, 40, changed))["sources"]["0"]["assignment"]["backlog"]


@pytest.mark.slow
def test_a_filtered_source_keeps_a_few_bytes_for_each_earlier_lane(tmp_path):
    write_source(tmp_path, [2000, 2000], payload=(2, 4))
    source = Shards(tmp_path, index=False).select(lambda one: int(one["__key__"][-3:]) % 7)

    def mix(**ranks):
        return Mix([source], [5], steps_per_epoch=9, collate_fn=list, **ranks)

    states = run_ranks(mix, 128, 2)[1]
    assert size_of(after(mix, 120, 1, states)) < 2 * size_of(states[0]) + 32 * 128


@pytest.mark.slow
def test_a_schedule_of_2000_entries_stays_out_of_the_state_and_resumes():
    def mix(weights=None, **ranks):
        weights = weights or Schedule({3 * entry: [1 + entry % 5, 2] for entry in range(2000)})
        return Mix([range(500), range(500, 900)], weights=weights, batch_size=7, steps_per_epoch=50, **ranks)

    with Loader(mix()) as unbroken, Loader(mix()) as resumed:
        take(unbroken, 700)
        state = stored(unbroken.state_dict())
        resumed.load_state_dict(state)
        assert repr(take(resumed, 99)) == repr(take(unbroken, 99))
    fixed = after(lambda **ranks: mix([1, 2], **ranks), 1, 1)
    assert max(size_of(state), size_of(after(mix, 3, 5, state))) < size_of(fixed) + 10_000


@pytest.mark.slow
@settings(max_examples=30)
@given(st.integers(64, 300), st.integers(1, 3000), st.integers(ONE // 50, 9 * ONE), st.integers(0, 5), st.data())
def test_looking_ahead_finds_the_shares_that_cutting_whole_rounds_does(lanes, size, share, first, data):
    lane, spans = data.draw(st.integers(0, lanes - 1)), (CountSpan(0, ONE // 3, ONE // 3 + share),)
    window_schedule = WindowSchedule(Layout("counted", size), Assignment(lanes, Memory(1, 4096), Counts(spans)))
    if ahead := shares_ahead(Quota(spans, lanes), lanes, lane, first * size, WorkRange(first, 0, size)):
        passes = range(first, first + min(ahead[1], 100))
        found = [work for work in ahead[0] if work.pass_number in passes]
        assert found == [work for number in passes for work in window_schedule.round(number).share(lane)]
