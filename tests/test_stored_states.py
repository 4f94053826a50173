"""States of format 1 go on with the batches and the draws that the release which wrote them gave."""

import json

import pytest

from tests.support.recorded import RECORD, following, mixes

pytestmark = pytest.mark.filterwarnings("ignore:This state has only")

STOPS = json.loads(RECORD.read_text())


@pytest.mark.parametrize("name", STOPS)
def test_a_recorded_state_goes_on_with_the_same_batches_and_draws(name):
    make = mixes()[name]
    for stop in STOPS[name]:
        for world_size, batches in stop["following"].items():
            assert following(make, int(world_size), stop["states"]) == batches
