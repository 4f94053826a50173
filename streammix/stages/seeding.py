"""Seed users' stages, so that a resume draws the same random numbers again.

A stage with rng=True is handed a generator that follows from its sample's identity (see `Step`). Any other stage may
draw from the global generators of `random`, NumPy and torch, and those are seeded in one of two ways:

- Once for each batch, whose samples then draw in turn. This is the cheap and usual way.
- For each item, from `Item.random_state`. This is for items that a resume may make again, apart from their batch.
"""

import math

from streammix import randomness
from streammix.hashing import derive
from streammix.readers.reader import LaneContext
from streammix.stages.ending import Ending, pads_with_one_sample
from streammix.stages.stage import Pipeline


def seed_for_batch(source_seed: int, batch: int) -> None:
    """Call it within `randomness.borrowed()`."""
    randomness.reseed(derive(source_seed, "stages", batch))


def first_pass_seeded_by_item(pipeline: Pipeline, ending: Ending, lane: LaneContext) -> float:
    """From this pass on, each sample has a seed of its own. Infinite if none has."""
    if not pipeline.draws:
        return math.inf
    if pipeline.draws_by_item:
        return 0
    if pads_with_one_sample(ending, lane):
        return lane.state.assignment.passes.left_out + 1  # a resume makes that sample again, in a later batch
    return math.inf


def rng_seed(lane: LaneContext) -> int:
    """The seed of all generators for stages with rng=True."""
    if lane.state.layout.kind == "private":  # a stream that splits itself numbers its items alike in every lane
        return derive(lane.seed, lane.lane)
    return lane.seed
