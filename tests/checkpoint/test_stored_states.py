"""Stored states go on with the batches and the draws that the release which wrote them gave."""

import json

import pytest

from tests.support.recorded import MIXES, RECORDS, following

STOPS = {version: json.loads(path.read_text()) for version, path in RECORDS.items()}


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in STOPS for name in STOPS[version]])
def test_a_recorded_state_goes_on_with_the_same_batches_and_draws(version, name):
    make = MIXES[version]()[name]
    assert max(state["format"] for stop in STOPS[version][name] for state in stop["states"]) == version
    for stop in STOPS[version][name]:
        world_size = len(stop["states"])
        assert following(make, world_size, stop["states"]) == stop["following"][str(world_size)]
