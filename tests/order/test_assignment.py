"""Assignments and their changes, simulated with no files: a sample is (pass, unit, number within the unit)."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from streammix import Schedule
from streammix.checkpoint.complete import complete
from streammix.checkpoint.resume import resume
from streammix.checkpoint.start import first_state
from streammix.checkpoint.stored import load, save
from streammix.mixing.quota import Quota
from streammix.mixing.weights import WeightSchedule
from streammix.order.cursor import Cursor
from streammix.order.source_info import SourceInfo
from streammix.order.window_schedule import WindowSchedule
from streammix.plan import MixPlan, Topology


def unit_size(layout, unit):
    return 1 if layout.kind == "counted" else (unit * 7 + 3) % 5


def serve(source, lane):
    start = source.cursors[lane]
    schedule = WindowSchedule(source.layout, source.assignment, lane_backlog=source.lane_backlogs.get(lane))
    for window in schedule.windows_from(lane, Cursor(start.place)):
        place, work = window.place, window.work
        units = range(work.start, work.stop)
        samples = [(work.pass_number, unit, n) for unit in units for n in range(unit_size(source.layout, unit))]
        for served, sample in enumerate(samples[work.first : work.last : work.step], 1):
            if place != start.place or served > start.served:
                yield sample, Cursor(place, served)


def run(plan, saved, world_size, workers, steps):
    """Returns the samples of "a" in each step, and every rank's state."""
    by_step, states = defaultdict(list), []
    for rank in range(world_size):
        topology = Topology(rank, world_size, workers)
        state = complete(plan, resume(plan, load(saved), topology), rank) if saved else first_state(plan, topology)
        source = state.sources["a"]
        quota, lanes = (
            Quota(source.assignment.counts.spans, state.lanes),
            {lane: serve(source, lane) for lane in source.cursors},
        )
        for step in range(steps):
            batch = state.batch + step * world_size + rank
            for _ in range(quota.count(batch)):
                sample, source.cursors[batch % state.lanes] = next(lanes[batch % state.lanes])
                by_step[step].append(sample)
        state.sources["b"].cursors.clear()  # computable, so it needs none
        state = replace(state, step=state.step + steps, batch=state.batch + steps * world_size)
        states.append(save(state))
    return [by_step[step] for step in range(steps)], states


def plan_for(info, amounts):
    sources = {"a": info, "b": SourceInfo("counted", "b", True, 50)}
    return MixPlan(sources, WeightSchedule.of("ab", None, amounts, 8), 0, 40_000, None, 10, "longest")


amounts = st.sampled_from([[1, 1], [7, 1], [1, 2], [1, 30], Schedule({0: [1, 1], 3: [0, 1], 6: [3, 1]})])
legs = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 9), amounts), min_size=1, max_size=5)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.integers(1, 200), legs, st.booleans())
def test_a_computable_source_is_fair_at_every_step_of_any_history(size, legs, only_rank_zero):
    info = SourceInfo("counted", "a", True, size, 1, size * 1024, 1024)
    times, states = Counter(dict.fromkeys(range(size), 0)), None
    for world_size, workers, steps, weights in legs:
        served, states = run(plan_for(info, weights), states, world_size, workers, steps)
        states = states[:1] if only_rank_zero else states
        for samples in served:
            times.update(unit for _, unit, _ in samples)
            assert max(times.values()) - min(times.values()) <= 1


@pytest.mark.slow
@settings(max_examples=60)
@given(st.integers(1, 60), st.booleans(), legs)
def test_an_uncounted_source_neither_repeats_nor_skips_in_any_history(shards, whole, legs):
    info = SourceInfo("uncounted", "a", False, 0, shards, shards * 2048, 1024, whole)
    served, states = [], None
    for world_size, workers, steps, weights in legs:
        samples, states = run(plan_for(info, weights), states, world_size, workers, steps)
        served += [sample for step in samples for sample in step]
    opened = max((sample[0] for sample in served), default=0)
    # One lane serves what is left in the order of the passes, so it completes each before it opens the next.
    plan = plan_for(info, [1, 9])
    last = complete(plan, resume(plan, load(states), Topology()), 0).sources["a"]
    for sample, _ in serve(last, 0):
        if sample[0] > opened:
            break
        served.append(sample)
    layout = last.layout
    one_pass = [(unit, number) for unit in range(layout.units) for number in range(unit_size(layout, unit))]
    assert sorted(served) == [(number, *sample) for number in range(opened + 1) for sample in one_pass]
