"""The step by which the rounding of shares moves on from batch to batch.

It is the first multiple of `GOLDEN` that spreads evenly over all batches, and also over every `lanes`th. About one in
700,000 does, so they are sifted with NumPy. Stored states rest on the result.
"""

from functools import cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

ONE = 2**31 - 1  # shares are multiples of 1 / ONE; a prime, so that every lane meets every phase
GOLDEN = 1327217885

_LARGEST_QUOTIENT = 5
_TRIED_AT_ONCE = 1 << 15
_SIEVE_SHIFT = 15  # the sieve judges a step by its top 16 bits
# This search takes 108 million tries. For every other number of lanes up to 2**20 it takes under 10 million.
_KNOWN_STEPS = {7: 1347807675}

_Steps = NDArray[np.uint32]


@cache
def phase_step(lanes: int) -> int:
    if lanes in _KNOWN_STEPS:
        return _KNOWN_STEPS[lanes]
    lane_golden, sieve = GOLDEN * lanes % ONE, _sieve()
    tries = np.arange(_TRIED_AT_ONCE, dtype=np.uint64)
    first_steps = (tries * GOLDEN % ONE).astype(np.uint32)
    first_lane_steps = (tries * lane_golden % ONE).astype(np.uint32)
    for first in count(1, _TRIED_AT_ONCE):
        steps = _shifted(first_steps, first * GOLDEN % ONE)
        lane_steps = _shifted(first_lane_steps, first * lane_golden % ONE)
        hopeful = np.flatnonzero(sieve.take(steps >> _SIEVE_SHIFT) & sieve.take(lane_steps >> _SIEVE_SHIFT))
        hopeful = hopeful[_spreading_evenly(steps[hopeful])]
        for place in hopeful.tolist():
            if _spreads_evenly(int(lane_steps[place])):
                return int(steps[place])
    raise AssertionError("the search has no end")


def _shifted(steps: _Steps, by: int) -> _Steps:
    """`(steps + by) % ONE` without a division: a difference below 0 wraps round, and so is the larger."""
    sums: _Steps = steps + np.uint32(by)
    np.minimum(sums, sums - np.uint32(ONE), out=sums)
    return sums


def _spreads_evenly(step: int) -> bool:
    """Whether the continued fraction of step / ONE has only small quotients, as the golden ratio's has."""
    modulus = ONE
    while step and modulus // step <= _LARGEST_QUOTIENT:
        modulus, step = step, modulus % step
    return modulus == 1


def _spreading_evenly(steps: _Steps) -> list[int]:
    """The places of the steps for which `_spreads_evenly` holds, in order."""
    places, moduli, found = np.arange(len(steps)), np.full_like(steps, ONE), []
    while len(places):
        found += places[moduli == 1].tolist()
        going_on = np.flatnonzero(moduli // (_LARGEST_QUOTIENT + 1) < steps)
        places, moduli, steps = places[going_on], steps[going_on], moduli[going_on] % steps[going_on]
    return sorted(found)


@cache
def _sieve() -> NDArray[np.bool_]:
    """By top bits: False if no step that has them spreads evenly.

    While the lowest and the highest such step have equal quotients, all those between have them too.
    """
    lowest = np.arange((ONE >> _SIEVE_SHIFT) + 1, dtype=np.int64) << _SIEVE_SHIFT
    steps = np.stack([lowest, lowest + (1 << _SIEVE_SHIFT) - 1])
    places, moduli, sieve = np.arange(len(lowest)), np.full_like(steps, ONE), np.ones(len(lowest), bool)
    while len(places):
        quotients, rests = np.divmod(moduli, np.maximum(steps, 1))
        too_large = (quotients > _LARGEST_QUOTIENT).all(axis=0)
        sieve[places[too_large]] = False
        going_on = (quotients[0] == quotients[1]) & ~too_large & rests.all(axis=0)
        places, moduli, steps = places[going_on], steps[:, going_on], rests[:, going_on]
    return sieve
