import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streammix.hashing import derive
from streammix.order.permutations import block_order, permuted, shuffled

seeds = st.integers(0, 2**64 - 1)


@given(st.integers(1, 20_000), seeds)
def test_a_permutation_holds_each_number_once(size, seed):
    assert np.array_equal(np.sort(permuted(np.arange(size), size, seed)), np.arange(size))


@given(st.integers(1, 9000), st.integers(1, 300), seeds, st.data())
def test_any_stretch_of_a_block_order_agrees_with_the_whole(size, block, seed, data):
    whole = block_order(0, size, size, block, seed)
    start = data.draw(st.integers(0, size - 1))
    stop = data.draw(st.integers(start + 1, size))
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(block_order(start, stop, size, block, seed), whole[start:stop])


def test_neighbours_are_spread_over_a_huge_range():
    values = permuted(np.arange(10_000), 10**12, seed=3)
    assert np.bincount(values // 10**11).min() > 900


def test_orders_never_change():
    """Stored states rest on these."""
    assert (derive(0, "a"), shuffled(6, 1).tolist(), permuted(np.arange(3), 10**9, 1).tolist()) == (
        2242423988935561906,
        [0, 5, 4, 1, 2, 3],
        [847944652, 707738310, 176455561],
    )


@given(st.integers(1, 20_000), st.integers(1, 8), seeds)
def test_a_few_places_hold_what_they_do_among_all(size, few, seed):
    places = np.arange(size)[-few:]
    assert np.array_equal(permuted(places, size, seed), permuted(np.arange(size), size, seed)[places])
