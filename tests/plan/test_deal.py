"""Dealing and re-dealing, simulated with no files: a sample is (pass, unit, number within the unit)."""

from collections import Counter, defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from streammix import Schedule
from streammix.plan.blueprint import Blueprint, Topology
from streammix.plan.deal import Cursor
from streammix.plan.itinerary import Itinerary
from streammix.plan.layout import Facts
from streammix.plan.quota import Quota
from streammix.plan.recipe import Recipe
from streammix.plan.resuming import resume, stored
from streammix.plan.state import load_state, seal


def unit_size(layout, unit):
    return 1 if layout.kind == "counted" else (unit * 7 + 3) % 5


def serve(source, lane):
    start = source.cursors[lane]
    for place, piece in Itinerary(source.layout, source.deal, share=source.shares.get(lane)).windows(lane, start.place):
        units = range(piece.start, piece.stop)
        samples = [(piece.pass_number, unit, n) for unit in units for n in range(unit_size(source.layout, unit))]
        for served, sample in enumerate(samples[piece.first : piece.last : piece.step], 1):
            if place != start.place or served > start.served:
                yield sample, Cursor(place, served)


def run(blueprint, saved, world_size, workers, steps):
    """Returns the samples of "a" in each step, and every rank's state."""
    by_step, states = defaultdict(list), []
    for rank in range(world_size):
        topology = Topology(rank, world_size, workers)
        state = resume(blueprint, load_state(saved), topology) if saved else blueprint.start(topology)
        source = state.sources["a"]
        quota, lanes = Quota(source.deal.spans, state.lanes), {lane: serve(source, lane) for lane in source.cursors}
        for step in range(steps):
            batch = state.batch + step * world_size + rank
            for _ in range(quota.count(batch)):
                sample, source.cursors[batch % state.lanes] = next(lanes[batch % state.lanes])
                by_step[step].append(sample)
        state.sources["b"].cursors.clear()  # computable, so it needs none
        state = replace(state, step=state.step + steps, batch=state.batch + steps * world_size)
        states.append(seal(stored(blueprint, state)))
    return [by_step[step] for step in range(steps)], states


def blueprint_for(facts, amounts):
    sources = {"a": facts, "b": Facts("counted", "b", True, 50)}
    return Blueprint(sources, Recipe.of("ab", None, amounts, 8), 0, 40_000, None, 10, "longest")


amounts = st.sampled_from([[1, 1], [7, 1], [1, 2], [1, 30], Schedule({0: [1, 1], 3: [0, 1], 6: [3, 1]})])
legs = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 9), amounts), min_size=1, max_size=5)


@settings(max_examples=60)
@given(st.integers(1, 200), legs, st.booleans())
def test_a_computable_source_is_fair_at_every_step_of_any_history(size, legs, only_rank_zero):
    facts = Facts("counted", "a", True, size, 1, size * 1024, 1024)
    times, states = Counter(dict.fromkeys(range(size), 0)), None
    for world_size, workers, steps, weights in legs:
        served, states = run(blueprint_for(facts, weights), states, world_size, workers, steps)
        states = states[:1] if only_rank_zero else states
        for samples in served:
            times.update(unit for _, unit, _ in samples)
            assert max(times.values()) - min(times.values()) <= 1


@settings(max_examples=60)
@given(st.integers(1, 60), st.booleans(), legs)
def test_an_uncounted_source_neither_repeats_nor_skips_in_any_history(shards, whole, legs):
    facts = Facts("uncounted", "a", False, 0, shards, shards * 2048, 1024, whole)
    served, states = [], None
    for world_size, workers, steps, weights in legs:
        samples, states = run(blueprint_for(facts, weights), states, world_size, workers, steps)
        served += [sample for step in samples for sample in step]
    opened = max((sample[0] for sample in served), default=0)
    # One lane serves what is left in the order of the passes, so it completes each before it opens the next.
    last = resume(blueprint_for(facts, [1, 9]), load_state(states), Topology()).sources["a"]
    for sample, _ in serve(last, 0):
        if sample[0] > opened:
            break
        served.append(sample)
    layout = last.layout
    one_pass = [(unit, number) for unit in range(layout.units) for number in range(unit_size(layout, unit))]
    assert sorted(served) == [(number, *sample) for number in range(opened + 1) for sample in one_pass]
