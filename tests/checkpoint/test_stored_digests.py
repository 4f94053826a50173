"""Digests that stored states hold. Other values would make those states resume differently."""

import pytest

from streammix import Mix, Schedule
from streammix.mix import lane_factory_of


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({"weights": Schedule({0: [3, 1], 50: [1, 3]}, ramp=True)}, "712c834504a8"),
        ({"weights": [3, 1], "one_source": True}, "fbcecfaea9a5"),
    ],
)
def test_the_digest_of_a_mixs_weights_never_changes(options, stored):
    mix = Mix({"a": range(9), "b": range(9)}, batch_size=4, steps_per_epoch=5, **options)
    assert lane_factory_of(mix).plan.live_weights(0, 0).mix_digest == stored
