"""Permutations. They rest on integer arithmetic alone, so no library's version can change an order."""

import numpy as np
from numpy.typing import NDArray

from streammix.hashing import derive
from streammix.integers import Numbers

_SORTED_UP_TO = 4096  # a Feistel network mixes few bits poorly
_ROUNDS = 6
_FEW = 8  # places, which Python's integers permute sooner than NumPy's
_ALL_BITS = 2**64 - 1


def _scramble(values: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """SplitMix64's output function, a bijection."""
    values = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _scramble_one(value: int, seed: int) -> int:
    value = (value * 0x9E3779B97F4A7C15 + seed) & _ALL_BITS
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _ALL_BITS
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _ALL_BITS
    return value ^ value >> 31


def noise(size: int, seed: int) -> NDArray[np.float64]:
    """Random numbers from 0 to 1. A longer array begins with the same ones."""
    return _scramble(np.arange(size, dtype=np.uint64), seed).astype(np.float64) / 2.0**64


def shuffled(size: int, seed: int) -> Numbers:
    """The numbers below `size` in random order."""
    return np.argsort(_scramble(np.arange(size, dtype=np.uint64), seed))


def permuted(places: Numbers, size: int, seed: int) -> Numbers:
    """What stands at `places` in a random order of the numbers below `size`. Time and memory ignore `size`.

    >>> sorted(permuted(np.arange(5000), 5000, seed=1).tolist()) == list(range(5000))
    True
    """
    if size <= _SORTED_UP_TO and len(places) == 1:
        return np.argpartition(_scramble(np.arange(size, dtype=np.uint64), seed), places)[places]
    if size <= _SORTED_UP_TO:
        return shuffled(size, seed)[places]
    bits = ((size - 1).bit_length() + 1) // 2  # in each half of a number
    keys = [derive(seed, number) for number in range(_ROUNDS)]
    if len(places) <= _FEW:
        return np.array([_permuted_one(place, size, bits, keys) for place in places.tolist()], np.int64)
    half, mask = np.uint64(bits), np.uint64((1 << bits) - 1)
    values = places.astype(np.uint64)
    outside = np.arange(len(values))
    # The network permutes a power of four. Values that land outside go through it again.
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            left, right = right, left ^ (_scramble(right, key) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _permuted_one(value: int, size: int, half: int, keys: list[int]) -> int:
    while True:
        left, right = divmod(value, 1 << half)
        for key in keys:
            left, right = right, left ^ _scramble_one(right, key) % (1 << half)
        value = left << half | right
        if value < size:
            return value


def block_order(start: int, stop: int, size: int, block: int, seed: int) -> Numbers:
    """Places `start` to `stop` of an order that permutes blocks of `block` numbers and keeps each block in order.

    For 8 numbers in blocks of 3 that may be `3 4 5, 6 7, 0 1 2`. The seed also chooses where the short block goes.
    """
    places = np.arange(start, stop)
    if block == 1:
        return permuted(places, size, seed)
    full_blocks, short_size = divmod(size, block)
    short_start = seed % (full_blocks + 1) * block
    in_full_block = (places < short_start) | (places >= short_start + short_size)

    numbers = places - short_start + full_blocks * block  # right for the short block; the others are replaced
    without_short = np.where(places < short_start, places, places - short_size)
    slots, within = np.divmod(without_short[in_full_block], block)
    if len(slots):
        blocks = permuted(np.arange(slots[0], slots[-1] + 1), full_blocks, seed)
        numbers[in_full_block] = blocks[slots - slots[0]] * block + within
    return numbers


def places_in_block_order(start: int, stop: int, size: int, block: int, seed: int) -> Numbers:
    """The inverse of `block_order`: where it puts the numbers from `start` to `stop`.

    >>> places_in_block_order(0, 20_000, 20_000, 3, seed=1)[block_order(70, 74, 20_000, 3, seed=1)].tolist()
    [70, 71, 72, 73]
    """
    full_blocks, short_size = divmod(size, block)
    short_start = seed % (full_blocks + 1) * block
    blocks = np.arange(start // block, -(-stop // block))
    is_full = blocks < full_blocks
    block_starts = np.full(len(blocks), short_start)
    without_short = _places_in_permuted(blocks[is_full], full_blocks, seed) * block
    block_starts[is_full] = np.where(without_short < short_start, without_short, without_short + short_size)
    numbers = np.arange(start, stop)
    return np.asarray(block_starts[numbers // block - start // block] + numbers % block)


def _places_in_permuted(numbers: Numbers, size: int, seed: int) -> Numbers:
    if size <= _SORTED_UP_TO:
        return np.argsort(shuffled(size, seed))[numbers]
    bits = ((size - 1).bit_length() + 1) // 2
    half, mask = np.uint64(bits), np.uint64((1 << bits) - 1)
    values = numbers.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for number in reversed(range(_ROUNDS)):
            left, right = right ^ (_scramble(left, derive(seed, number)) & mask), left
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)
