"""Which raw sample each of a pool's items came from, so that a resume can tell whether it has made the same ones.

An *origin* counts the raw samples before an item's own, from the pool's cursor on. With the origins [0, 1, 1, 4],
sample 1 gave two items, and samples 2 and 3 gave none. They are stored as the steps [1, 1, 0, 3].
"""

import logging
import zlib

import numpy as np

from streammix.checkpoint.packed import damaged
from streammix.errors import StateError
from streammix.integers import Numbers
from streammix.readers.reader import LaneContext
from streammix.stages.items import Item
from streammix.stages.source import Source

log = logging.getLogger("streammix")

_ONE_FOR_ONE = b"\0"  # every step is 1. Otherwise the first byte is the width of a step


def origin_of(item: Item) -> int:
    """Counted from where the item's reader began."""
    return item.window.samples_before + item.number


def pack_origins(origins: Numbers) -> bytes:
    steps = np.diff(origins, prepend=-1)
    if (steps == 1).all():
        return _ONE_FOR_ONE
    width = np.min_scalar_type(steps.max()).itemsize
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)  # looking for longer repeats would slow every batch
    return bytes([width]) + deflater.compress(steps.astype(f"<u{width}").tobytes()) + deflater.flush()


def unpack_origins(packed: bytes, size: int) -> Numbers:
    """The first `size` of them."""
    if packed == _ONE_FOR_ONE or not size:
        return np.arange(size)
    width = packed[0]
    if width not in (1, 2, 4, 8):
        raise damaged()
    try:
        plain = zlib.decompressobj().decompress(packed[1:], size * width)
    except zlib.error:
        raise damaged() from None
    if len(plain) != size * width:
        raise damaged()
    return np.cumsum(np.frombuffer(plain, f"<u{width}"), dtype=np.int64) - 1


def note_other_items(source: Source, lane: LaneContext) -> None:
    """Raise, unless the mix may go on. The caller then lets go of the items."""
    pooling = source.pipeline.pool
    assert pooling
    what = f"the stages before {pooling.rule} give other items than when the state was saved"
    if lane.on_change == "raise":
        raise StateError(
            f"{what}, so it does not tell which of the pool's are served. Restore the stages, or pass "
            'Mix(on_change="continue") to drop what the pool held.'
        )
    log.warning("%s: %s, so what lane %d's pool held is dropped.", lane.name, what, lane.lane)
