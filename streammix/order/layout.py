"""How a source is cut into *units*: the things that a pass puts in order, and that lanes are given.

A layout is stored in the state, and stays the same for a whole run, resumes included.
"""

import math
from enum import Enum, auto

import msgspec

from streammix.integers import Count, Positive
from streammix.order.source_info import Kind

BLOCK_STEP = 512  # bytes. In every format a block may start at any multiple, and stored layouts rest on it


class Unit(Enum):
    SAMPLE = auto()  # counted. A pass permutes blocks of `block` samples.
    SAMPLE_OF_SECTION = auto()  # counted, but read front to back. A pass permutes whole shards or row groups.
    BLOCK = auto()  # uncounted: `block` bytes of the shards laid end to end
    SHARD = auto()  # uncounted, and read front to back
    SHARD_SHARE = auto()  # the same, but `block` bytes: a pass permutes whole shards, and a border splits one's samples
    SLICE = auto()  # `BLOCK_STEP` bytes, for samples that give many items. A border may cut a sample's items.
    STREAM = auto()  # all of an iterable


class Slicing(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """The settings of `Unit.SLICE`."""

    together: Positive  # units that a pass keeps together
    tail: Positive  # bytes; a sample that reaches less far past a border is not cut
    counted: bool  # it is read by its index
    merges: bool = False  # a window serves all that it has of a long sample as one piece


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Kind
    units: Positive
    block: Count = 1  # see `Unit`; 0 where shards are read front to back
    typical: Count = 0  # bytes of memory for each sample
    limits_open_shards: bool = False  # their decoders' memory counts against a window's
    group: Count = 0  # if joined: the shards that a pass stays with at a time
    slicing: Slicing | None = None
    shares_shards: bool = False

    @property
    def unit(self) -> Unit:
        if self.slicing:
            return Unit.SLICE
        if self.shares_shards:
            return Unit.SHARD_SHARE
        if self.kind == "counted":
            return Unit.SAMPLE if self.block else Unit.SAMPLE_OF_SECTION
        if self.kind == "uncounted":
            return Unit.BLOCK if self.block else Unit.SHARD
        return Unit.STREAM

    @property
    def is_counted(self) -> bool:
        """Whether a unit is a sample."""
        return self.kind == "counted"

    @property
    def data_kind(self) -> Kind:
        """That of the `SourceInfo` that it was made for. Slices are bytes, even where the source has an index."""
        if self.slicing and self.slicing.counted:
            return "counted"
        return self.kind

    @property
    def samples(self) -> float:
        """Roughly; infinite where it cannot be told."""
        if self.is_counted:
            return self.units
        if self.unit in (Unit.BLOCK, Unit.SLICE):
            return self.units * self.block / max(1, self.typical)
        return math.inf
