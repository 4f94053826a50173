"""Stored states go on with the batches and the draws that the release which wrote them gave."""

import json
from collections import Counter

import pytest
from msgspec.structs import replace

from streammix.checkpoint.listing import unpack_tables
from streammix.checkpoint.stored import load, save
from streammix.errors import StateError
from tests.support.recorded import MIXES, RECORDS, following
from tests.support.runs import keys_of, run_ranks

STOPS = {version: json.loads(path.read_text()) for version, path in RECORDS.items()}


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in STOPS for name in STOPS[version]])
def test_a_recorded_state_goes_on_with_the_same_batches_and_draws(version, name):
    make = MIXES[version]()[name]
    assert max(state["format"] for stop in STOPS[version][name] for state in stop["states"]) == version
    for stop in STOPS[version][name]:
        world_size = len(stop["states"])
        assert following(make, world_size, stop["states"]) == stop["following"][str(world_size)]


def test_format_3_has_tables_and_a_state_from_within_a_changed_pass():
    state = load(STOPS[3]["changed"][0]["states"])
    assert state.tables.keys() == state.sources.keys()
    assert all(source.has_frozen_work for source in state.sources.values())
    assert unpack_tables(state.tables["uncounted"]).frozen[1].fills


def batches_before(make, states):
    """Those of a run that has never changed its lanes."""
    state = load(states)
    sources = {name: replace(source, cursors={}) for name, source in state.sources.items()}
    start = replace(state.at_step(0, 0), sources=sources)
    return run_ranks(make, state.world_size, state.step, state=save(start))[0]


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "raw"),
        (1, "in stored order"),
        (1, "compressed"),
        (1, "scheduled"),
        (2, "ramp"),
        (3, "raw"),
    ],
)
def test_a_recorded_state_repeats_and_skips_nothing_on_other_ranks(version, name):
    make, states = MIXES[version]()[name], STOPS[version][name][0]["states"]
    batches = batches_before(make, states)
    for world_size, steps in (3, 2), (1, 150):  # one lane finishes the open passes in order
        more, states = run_ranks(make, world_size, steps, state=states)
        batches += more
    for source in "counted", "uncounted":
        keys = keys_of(batches, source)
        assert set(Counter(keys[: 3 * len(set(keys))]).values()) == {3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "name"), [(1, "packed"), (2, "cut"), (2, "shuffled"), (2, "whole"), (2, "steered")]
)
def test_a_recorded_state_goes_to_other_ranks_as_its_upgraded_form_does(version, name):
    make = MIXES[version]()[name]
    for stop in STOPS[version][name]:
        upgraded = run_ranks(make, len(stop["states"]), 0, state=stop["states"])[1]
        assert following(make, 3, stop["states"]) == following(make, 3, upgraded)


def test_the_ranks_states_of_format_2_load_as_dcp_has_merged_them():
    make, [stop, _] = MIXES[2]()["sorted"], STOPS[2]["sorted"]
    first, second = stop["states"]
    sources = {
        name: source | {"cursors": source["cursors"] | second["sources"][name]["cursors"]}
        for name, source in first["sources"].items()
    }
    assert following(make, 2, second | {"sources": sources}) == stop["following"]["2"]
    with pytest.raises(StateError, match="checksum"):
        following(make, 2, second | {"sources": sources, "step": 4})
