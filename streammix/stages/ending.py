"""What happens where a source's pass ends."""

from typing import Literal

from streammix.readers.reader import LaneContext

# "endless": the next pass follows.
# "marked":  samples are repeated to fill the last batches, and `__pad__` tells which.
# "whole":   the source ends, and a last row of tokens is padded to its length.
# "trimmed": the source ends, and an incomplete last row is left out.
Ending = Literal["endless", "marked", "whole", "trimmed"]


def pads_with_one_sample(ending: Ending, lane: LaneContext) -> bool:
    """Whether all repeats are copies of the next pass's first sample, and not that pass's samples in turn."""
    return ending == "marked" and lane.state.assignment.passes.pads_with_one_sample
