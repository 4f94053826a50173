"""The ways in which a case makes batches of its sources "a" and "b", each with what must hold for every batch."""

from collections.abc import Callable
from typing import NamedTuple

from streammix import Schedule
from tests.composition.pipelines import ENDINGS, key_of, length_of

GROUPED = ("group_by", "group_by and skips")
UNGROUPED = tuple(name for name in ENDINGS if name not in GROUPED)


class Batching(NamedTuple):
    options: Callable  # from the weight of "b", where "a" has 1, to the mix's options
    holds: Callable  # of a batch, as lists of samples by source, and that weight. It is None after `set_weights`.
    endings: tuple[str, ...] = UNGROUPED
    by_source: bool = True  # otherwise both sources have the same ending, and are batched together
    running_totals: bool = True  # a rank cannot work out its place from another rank's state
    once: bool = False
    equal_steps: bool = False  # under "once": needs counted sources, and resumes only on the same ranks and workers


def samples_of(batch):
    return batch["a"] + batch["b"]


def counts_for(weight):
    of_b = round(3 * weight)
    return [6 - of_b, of_b]


def is_full(batch, weight):
    return len(samples_of(batch)) == 6


def has_its_counts(batch, weight):
    if weight is None:
        return is_full(batch, weight)
    return [len(batch["a"]), len(batch["b"])] == counts_for(weight)


def has_its_shares(batch, weight):
    if weight is not None and abs(len(batch["a"]) - 6 / (1 + weight)) >= 1:
        return False
    return is_full(batch, weight)


def is_of_one_source(batch, weight):
    return [len(batch["a"]), len(batch["b"])] in ([5, 0], [0, 2])


def fits_the_length(batch, weight):
    samples = samples_of(batch)
    return len(samples) * max(map(length_of, samples)) <= 30


def has_one_key(samples):
    return len({key_of(sample) for sample in samples}) <= 1 and len(samples) <= 6


def is_within_its_counts(batch, weight):
    return len(batch["a"]) <= 3 and len(batch["b"]) <= 2


def weighted(weight, **options):
    return {"weights": [1, weight], **options}


def ramp(weight):
    return {"weights": Schedule({0: [1, weight], 5: [0, 1], 9: [2, 1]}, ramp=True), "batch_size": 6}


def schedule(weight):
    return {"counts": Schedule({0: counts_for(weight), 3: [0, 6], 5: [4, 2], 20: counts_for(weight)})}


BATCHINGS = {
    "counts": Batching(lambda weight: {"counts": counts_for(weight)}, has_its_counts, running_totals=False),
    "weights": Batching(lambda weight: weighted(weight, batch_size=6), has_its_shares, running_totals=False),
    "schedule": Batching(schedule, is_full, running_totals=False),
    "ramp": Batching(ramp, is_full, by_source=False),
    "one source": Batching(
        lambda weight: weighted(weight, counts=[5, 2], one_source=True), is_of_one_source, by_source=False
    ),
    "length": Batching(
        lambda weight: weighted(weight, batch_length=30),
        fits_the_length,
        endings=("sort_by", "sort_by and a filter"),
        by_source=False,
    ),
    "length of one source": Batching(
        lambda weight: weighted(weight, batch_length=30, one_source=True),
        lambda batch, weight: fits_the_length(batch, weight) and not (batch["a"] and batch["b"]),
        endings=("sort_by",),
        by_source=False,
    ),
    "one key": Batching(
        lambda weight: weighted(weight, batch_size=6),
        lambda batch, weight: has_one_key(samples_of(batch)),
        endings=GROUPED,
        by_source=False,
    ),
    "one key in a source": Batching(
        lambda weight: weighted(weight, batch_size=6),
        lambda batch, weight: has_one_key(batch["a"]),
        endings=GROUPED,
        running_totals=False,
    ),
    "once, unpadded": Batching(
        lambda weight: {"counts": [3, 2], "until": "once", "pad": False},
        is_within_its_counts,
        endings=tuple(ENDINGS),
        once=True,
    ),
    "once": Batching(
        lambda weight: {"counts": [3, 2], "until": "once"},
        lambda batch, weight: is_within_its_counts(batch, weight) and bool(samples_of(batch)),
        endings=("none",),
        once=True,
        equal_steps=True,
    ),
    "once, padded": Batching(
        lambda weight: {"counts": [3, 2], "until": "once", "pad": True},
        lambda batch, weight: [len(batch["a"]), len(batch["b"])] == [3, 2],
        endings=("none",),
        once=True,
        equal_steps=True,
    ),
}
