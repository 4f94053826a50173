"""Predict how much of a source a pass's worth of steps leaves unseen, and choose a layout that keeps that small.

The lanes of an uncounted source take equal bytes, but all serve samples at the same rate. A lane that was given more
samples than the mean is not through when the others have begun again. If each lane has 100 blocks, whose numbers of
samples vary by 50%, the lanes' totals vary by 5%, and the mean excess is 0.4 of that: 2% are unseen.

Layouts are written into the state, so all of this may be tuned.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from streammix.order.layout import BLOCK_STEP, Layout, Unit
from streammix.order.sizing import kept_together, sliced
from streammix.order.source_info import SourceInfo, Unevenness

AIM = 0.01  # a layout that leaves more unseen gives way to a fairer one
WORTH_COUNTING = 0.0175  # a little under 2%, since a single pass may do worse than the prediction
MOST_UNSEEN = 0.05
USUAL_LANES = 64  # for which a mix decides what to count, before it knows its own

_MEAN_EXCESS = 1 / math.sqrt(2 * math.pi)  # of a normal distribution, in standard deviations
_HALVINGS = 3  # of a block
_FEWEST_BLOCK_SAMPLES = 12  # a block reads about two past its end
_HARDLY_FAIRER = 1.1


def fairest(info: SourceInfo, layout: Layout, lanes: int) -> Layout:
    """`layout`, or else the cheapest to read of those that are fair enough."""
    if unseen_share(info, layout, lanes) <= AIM:
        return layout
    shares = {one: unseen_share(info, one, lanes) for one in (layout, *_fairer_layouts(info, layout, lanes))}
    good_enough = max(AIM, _HARDLY_FAIRER * min(shares.values()))
    return next(one for one, share in shares.items() if share <= good_enough)


def _fairer_layouts(info: SourceInfo, layout: Layout, lanes: int) -> Iterator[Layout]:
    if layout.unit is Unit.SAMPLE_OF_SECTION:
        yield replace(sliced(info, layout, lanes), group=layout.group)
    elif layout.unit is Unit.SHARD:
        yield replace(layout, units=info.size // BLOCK_STEP, block=BLOCK_STEP, shares_shards=True)
    elif layout.unit is Unit.BLOCK and not info.section:
        smallest = min(layout.block, _FEWEST_BLOCK_SAMPLES * info.stored_bytes(info.typical))
        for halvings in range(_HALVINGS + 1):
            # Every lane gets the same number of blocks.
            lane_blocks = -(-info.size // (lanes * max(smallest, layout.block >> halvings)))
            block = -(-info.size // (lanes * lane_blocks * BLOCK_STEP)) * BLOCK_STEP
            yield replace(layout, units=-(-info.size // block), block=block)


def unseen_share(info: SourceInfo, layout: Layout, lanes: int) -> float:
    """Of the samples, or of the bytes where each sample gives many items. 0 for a source that was not surveyed."""
    uneven = info.unevenness
    if uneven is None or lanes == 1:
        return 0
    lane_bytes = info.size / lanes
    left_over = 0.0
    match layout.unit:
        case Unit.SAMPLE_OF_SECTION:
            variance = uneven.sample_size**2 / max(1, (info.sections or info.shards) / lanes)
        case Unit.SHARD:
            variance = uneven.shard_samples**2 / max(1, layout.units / lanes)
            left_over = _unseen_by_rounding(layout.units, lanes)
        case Unit.SHARD_SHARE:
            shard_bytes = max(info.size / info.shards, uneven.whole_bytes / (1 + uneven.density**2))
            variance = _by_density(uneven, min(1, shard_bytes / lane_bytes)) + (uneven.mean_bytes / lane_bytes) ** 2 / 3
        case Unit.BLOCK:
            variance = _variance_of_blocks(info, uneven, layout, lane_bytes)
            left_over = _unseen_by_rounding(layout.units, lanes)
        case Unit.SLICE if not info.whole:
            variance = uneven.whole_bytes / lane_bytes
        case _:
            return 0
    others = 1 - 1 / lanes  # a lane's excess raises the mean too
    return min(others, math.hypot(left_over, _MEAN_EXCESS * math.sqrt(variance * others)))


def _variance_of_blocks(info: SourceInfo, uneven: Unevenness, layout: Layout, lane_bytes: float) -> float:
    """The variance of a lane's samples over their mean squared."""
    together: float = layout.block
    if layout.block < info.section:
        together = min(lane_bytes, layout.block * kept_together(layout, info.section))
        by_borders = 0.0
    elif info.section:  # a border moves to the edge of a row group
        by_borders = info.section / 24
    else:  # or to that of a sample
        by_borders = uneven.mean_bytes**2 / (6 * layout.block)
    return _by_density(uneven, together / lane_bytes) + (uneven.scatter + uneven.whole_bytes + by_borders) / lane_bytes


def _by_density(uneven: Unevenness, share_together: float) -> float:
    """Its part in that variance. However dense one small shard is, no more samples stay unseen than it holds."""
    return min(uneven.density**2 * share_together, (uneven.displaced / _MEAN_EXCESS) ** 2)


def _unseen_by_rounding(units: int, lanes: int) -> float:
    """With 10 units on 4 lanes, two lanes get 3 and are half a unit short: 10%. Lanes that share a unit are alike."""
    ratio = max(units / lanes, lanes / units)
    with_one_more = ratio % 1
    return with_one_more * (1 - with_one_more) / ratio
