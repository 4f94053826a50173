"""What a mix's counts, weights and batch sizes mean together.

For two sources:

    counts=[6, 2]                                     every batch has 6 + 2 samples
    weights=[3, 1], batch_size=8                      the same
    weights=[3, 1], batch_length=4096                 3/4 and 1/4 of the length; the lengths decide the counts
    weights=[3, 1], counts=[8, 32], one_source=True   3/4 of the batches are 8 of the first, the others 32 of the second
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from streammix.errors import ConfigError
from streammix.mixing.quota import ONE
from streammix.mixing.weights import Amounts, Schedule, Terms, WeightSchedule
from streammix.settings import whole_number

_Given = Amounts | Schedule | None


class BatchShares(NamedTuple):
    terms: Terms  # how new weights must be given during the run
    weight_schedule: WeightSchedule
    sizes: tuple[int, ...] = ()  # as in `MixPlan`


def batch_shares(
    names: Sequence[str],
    counts: _Given,
    weights: _Given,
    batch_size: int | None,
    batch_length: float | None,
    one_source: bool,
) -> BatchShares:
    if not isinstance(one_source, bool):
        raise ConfigError(f"one_source must be True or False, but is {one_source!r}.")
    if batch_length is None and not one_source:
        weight_schedule = WeightSchedule.of(names, counts, weights, batch_size)
        what = "weight" if counts is None else "count"
        return BatchShares(Terms(what, batch_size), weight_schedule)

    # From here on the weights are shares of the steps or of the length, and add up to 1.
    if batch_length is not None:
        _check_batch_length(batch_length)
    if weights is None:
        weights = _weights_of_a_lone_source(names, one_source)
    if counts is not None:
        _check_counts_are_batch_sizes(counts, batch_size, one_source)
    elif batch_size is None and batch_length is None:
        raise ConfigError("one_source=True needs batch_size=, or each source's own batch size in counts=.")
    sizes = _batch_sizes(names, counts, batch_size)
    return BatchShares(Terms("weight", 1), WeightSchedule.of(names, None, weights, 1), sizes)


def batches_in(global_batch_size: int, shares: BatchShares) -> int:
    sizes = sorted(set(shares.sizes) or {sum(entry) // ONE for entry in shares.weight_schedule.shares})
    if len(sizes) > 1:
        raise ConfigError(
            f"global_batch_size needs batches of one size, but the counts make batches of {sizes}. Change the counts, "
            "or give weights= with batch_size=."
        )
    batches, rest = divmod(global_batch_size, sizes[0])
    if rest:
        raise ConfigError(
            f"global_batch_size={global_batch_size} cannot be made of whole batches of {sizes[0]}. Use a multiple of "
            "that size times the number of ranks."
        )
    return batches


def _check_batch_length(batch_length: Any) -> None:
    is_number = isinstance(batch_length, Real) and not isinstance(batch_length, bool)
    if not (is_number and 0 < batch_length < 2**31):
        raise ConfigError(f"batch_length must be a number above 0 and below 2**31, but is {batch_length!r}.")


def _weights_of_a_lone_source(names: Sequence[str], one_source: bool) -> Amounts:
    if len(names) == 1:
        return [1]
    if one_source:
        raise ConfigError("one_source=True needs weights=, each source's share of the steps.")
    raise ConfigError("batch_length needs weights=, each source's share of the length.")


def _check_counts_are_batch_sizes(counts: _Given, batch_size: int | None, one_source: bool) -> None:
    if not one_source:
        raise ConfigError("With batch_length the lengths decide the counts. Leave counts out; batch_size= caps them.")
    if batch_size is not None or isinstance(counts, Schedule):
        raise ConfigError(
            "With one_source=True, give batch_size or each source's batch size in counts, and no Schedule of them."
        )


def _batch_sizes(names: Sequence[str], counts: _Given, batch_size: int | None) -> tuple[int, ...]:
    """The most samples that each source gives to a batch. Empty if only `batch_length` limits them."""
    if counts is None:
        if batch_size is None:
            return ()
        counts = [whole_number("batch_size", batch_size, 1)] * len(names)
    sizes = tuple(share // ONE for share in WeightSchedule.of(names, counts).shares[0])
    if not all(sizes):
        raise ConfigError("With one_source=True, counts are batch sizes, so none may be 0. Give it weight 0 instead.")
    return sizes
