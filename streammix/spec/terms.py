"""What a mix's counts, weights and sizes mean together."""

from numbers import Real
from typing import Any

from streammix.errors import ConfigError
from streammix.mixing.quota import ONE
from streammix.mixing.weights import Schedule, Terms, WeightSchedule
from streammix.settings import whole_number


def terms_and_weight_schedule(
    names: list[str], counts: Any, weights: Any, batch_size: int | None, batch_length: Any, one_source: Any
) -> tuple[Terms, WeightSchedule, tuple[int, ...]]:
    """From the public arguments. The last are the blueprint's `sizes`."""
    if not isinstance(one_source, bool):
        raise ConfigError(f"one_source must be True or False, but is {one_source!r}.")
    if batch_length is None and not one_source:
        weight_schedule = WeightSchedule.of(names, counts, weights, batch_size)
        return Terms("weight" if counts is None else "count", batch_size), weight_schedule, ()
    option, of = ("one_source=True", "the steps") if one_source else ("batch_length", "the length")
    is_number = isinstance(batch_length, Real) and not isinstance(batch_length, bool)
    if batch_length is not None and not (is_number and 0 < batch_length < 2**31):
        raise ConfigError(f"batch_length must be a number above 0 and below 2**31, but is {batch_length!r}.")
    if weights is None and len(names) > 1:
        raise ConfigError(f"{option} needs weights=, each source's share of {of}.")
    if counts is not None and (not one_source or batch_size is not None or isinstance(counts, Schedule)):
        raise ConfigError(
            "With one_source=True, give batch_size or each source's batch size in counts, and no Schedule of them."
            if one_source
            else "With batch_length the lengths decide the counts. Leave counts out; batch_size= caps them."
        )
    if counts is None and batch_size is None and batch_length is None:
        raise ConfigError("one_source=True needs batch_size=, or each source's own batch size in counts=.")
    sizes: tuple[int, ...] = ()
    if counts is not None or batch_size is not None:
        each = [whole_number("batch_size", batch_size, 1)] * len(names) if counts is None else counts
        sizes = tuple(share // ONE for share in WeightSchedule.of(names, each).shares[0])
        if not all(sizes):
            raise ConfigError(
                "With one_source=True, counts are batch sizes, so none may be 0. Give it weight 0 instead."
            )
    return Terms("weight", 1), WeightSchedule.of(names, None, [1] if weights is None else weights, 1), sizes
