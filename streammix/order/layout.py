"""Cut a source into blocks and windows that fit its share of the buffer."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from streammix.mixing.weights import WeightSchedule

Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**60)]

# counted: its units are samples. uncounted: blocks, or whole shards. stream: one unit, dealt out by stride.
# private: one unit, which every lane reads in full because it splits itself.
Kind = Literal["counted", "uncounted", "stream", "private"]

DEFAULT_BUFFER = "256MB"
COUNTED_FREELY = 256_000_000  # bytes of a mix's smallest sources
LARGEST_SCAN = 20_000_000_000  # that a mix makes unasked
OPEN_SHARDS = 16  # that a window reads front to back at once
BLOCK_STEP = 512  # bytes. In every format a block may start at any multiple, and stored layouts rest on it
_LEAST_FOR_OPEN_SHARDS = 4_000_000  # bytes
MOST_EXPANSION = 8  # that a decompressor's memory is taken to have over its shard's size
LARGEST_BLOCK = 4 << 20
_BLOCK_SAMPLES = 32  # an uncounted block reads about two samples past its end
_WINDOW_BLOCKS = 32
_FEWEST_WINDOW_BLOCKS = 12
_SECTIONS_FOR_EACH_LANE = 8  # with fewer, lanes could not get even shares of whole ones
_FINE_BLOCKS = 256  # for each lane, where sections are shared
_SIDECARS_SHARE = 1 / 3
_GROUP = 16  # shards
_TAILS_IN_A_SHARE, _SHORTEST_TAIL = 128, 2048
_FEW_SAMPLES = 256  # for each lane
_WINDOW_IN_MEMORY = 4096  # indices of a map-style dataset


class SourceInfo(msgspec.Struct, frozen=True):
    """All that planning needs to know of a source."""

    kind: Kind
    fingerprint: str  # equal for the same data, wherever it lies
    computable: bool = False  # counted, and no stage is known to change the number of samples
    samples: Count = 0  # if counted; else a believed number, if any, on which only the epoch's length rests
    shards: Count = 0
    size: Count = 0  # bytes, with each shard rounded up to BLOCK_STEP
    typical: Count = 0  # bytes of memory for each sample; 0 for a source that takes no buffer
    whole: bool = False  # its shards are read front to back
    bare: bool = False  # an iterable that may or may not split itself
    # The service's id holds these facts as JSON, in which what is unset does not show.
    density: float | UnsetType = UNSET  # bytes of memory for each stored byte, if not 1
    section: Count | UnsetType = UNSET  # if uncounted: the stored bytes of a part that is read from its start
    sections: Count | UnsetType = UNSET  # if counted: the number of those, if not that of the shards
    added: Count | UnsetType = UNSET  # if joined: bytes of memory that the sidecars add to each sample
    sidecar: Count | UnsetType = UNSET  # and that the sidecars of one shard take


class Slicing(msgspec.Struct, frozen=True, array_like=True):
    """Of a source that is shared by bytes: its units are `BLOCK_STEP` bytes each, and samples may be cut."""

    together: Positive  # units that a pass keeps together
    tail: Positive  # bytes; a sample that reaches less far past a border is not cut
    counted: bool  # it is read by its index


class Layout(msgspec.Struct, frozen=True):
    """How a source is cut into units. It is fixed for a whole run, resumes included."""

    kind: Kind
    units: Positive
    block: Count = 1  # samples if counted, else bytes; 0 for whole shards
    typical: Count = 0
    thrifty: bool | UnsetType = UNSET  # open shards count against the budget. In older states they do not
    group: Positive | UnsetType = UNSET  # if joined: the shards that a pass stays with at a time
    slicing: Slicing | UnsetType = UNSET

    @property
    def format(self) -> int:
        return 2 if self.thrifty or self.group or self.slicing else 1

    @property
    def data_kind(self) -> Kind:
        """That of the facts that it was made for."""
        return "counted" if self.slicing and self.slicing.counted else self.kind

    @property
    def samples(self) -> float:
        """Roughly; infinite where it cannot be told."""
        if self.kind == "uncounted" and self.block:
            return self.units * self.block / max(1, self.typical)
        return self.units if self.kind == "counted" else math.inf


def counted_sources(shards: Mapping[str, tuple[int, object]], needs_length: bool) -> set[str]:
    """Which sources to count, given each one's bytes and `index=`. What is cached has no say, or ranks would differ."""
    counted, room = {name for name, (_, index) in shards.items() if index or needs_length}, COUNTED_FREELY
    for size, name in sorted((size, name) for name, (size, index) in shards.items() if index is None):
        if (room := room - size) >= 0:
            counted.add(name)
    return counted


def budgets(buffer: int, weight_schedule: WeightSchedule, sources: dict[str, SourceInfo]) -> dict[str, int]:
    """The bytes of one window of each source. A lane holds two: the one it serves, and the next."""
    rates = {
        name: weight_schedule.largest_share(name) * (info.typical + (info.added or 0)) for name, info in sources.items()
    }
    total, users = sum(rates.values()) or 1, sum(map(bool, rates.values())) or 1
    # A tenth is shared evenly, so that a rare source still gets windows worth shuffling.
    shares = {name: 0.9 * rate / total + 0.1 / users for name, rate in rates.items()}
    return {
        name: max(1, int(buffer / 2 * shares[name] * _own_share(info)), 2 * info.typical)
        for name, info in sources.items()
    }


def _own_share(info: SourceInfo) -> float:
    """Of a joined source's part of the buffer, what is left beside the sidecars that a lane keeps and their rows."""
    return (1 - _SIDECARS_SHARE) * info.typical / (info.typical + info.added) if info.added else 1


def layout_for(info: SourceInfo, budget: int, lanes: int, recut: bool = False) -> Layout:
    """`recut` says that samples give any number of items, so that lanes should get equal bytes, not equal samples."""
    layout = _cut(info, budget, lanes)
    layout = _sliced(info, layout, lanes) if recut else layout
    if not info.sidecar:
        return layout
    # A lane holds two windows, and the sidecars of two groups.
    fitting = int(budget / _own_share(info) * _SIDECARS_SHARE) // info.sidecar
    return replace(
        layout, group=info.shards if 2 * fitting >= info.shards and fitting else max(1, min(_GROUP, fitting))
    )


def _cut(info: SourceInfo, budget: int, lanes: int) -> Layout:
    typical, counted = info.typical, info.kind == "counted"
    if not typical:
        return Layout(info.kind, max(1, info.samples))
    if info.whole:
        thrifty = info.sections or open_at_most(budget, MOST_EXPANSION * info.size // info.shards) < OPEN_SHARDS
        return Layout(info.kind, info.samples if counted else info.shards, 0, typical, bool(thrifty) or UNSET)
    if counted:
        size = info.samples * typical if info.sections else info.size
        size = min(LARGEST_BLOCK, budget // _WINDOW_BLOCKS, size // (lanes * _WINDOW_BLOCKS))
        return Layout(info.kind, info.samples, max(1, size // typical), typical)
    budget, stored = _stored(info, budget), _stored(info, typical)
    size = min(LARGEST_BLOCK, budget // _WINDOW_BLOCKS, info.size // (lanes * _WINDOW_BLOCKS))
    fits = min(budget, max(budget // _FEWEST_WINDOW_BLOCKS, 4 * stored), info.size // lanes)
    size = min(max(size, _BLOCK_SAMPLES * stored), fits)
    if info.section and info.size >= lanes * _SECTIONS_FOR_EACH_LANE * info.section:
        size = max(min(size, info.size // (lanes * _SECTIONS_FOR_EACH_LANE)), info.section + BLOCK_STEP)
    elif info.section:
        size = info.size // (lanes * _FINE_BLOCKS)
    block = max(1, size // BLOCK_STEP) * BLOCK_STEP
    return Layout(info.kind, -(-info.size // block), block, typical, bool(info.section) or UNSET)


def _sliced(info: SourceInfo, layout: Layout, lanes: int) -> Layout:
    counted, units = info.kind == "counted", -(-info.size // BLOCK_STEP)
    stored = info.size // info.samples if counted else _stored(info, info.typical)
    tail = max(_SHORTEST_TAIL, info.size // (lanes * _TAILS_IN_A_SHARE))
    if info.whole or info.section or info.sections:
        # A lane reads these from their start, which is worth it only where it gets few samples.
        if not (counted and lanes > 1 and info.samples < lanes * _FEW_SAMPLES):
            return layout
        together = info.size
    else:
        together = max(layout.block * (stored if counted else 1), _BLOCK_SAMPLES * stored * (4 * stored > tail))
    slicing = Slicing(max(1, together // BLOCK_STEP), tail, counted)
    return Layout("uncounted", units, BLOCK_STEP, info.typical, layout.thrifty, slicing=slicing)


def window_for(info: SourceInfo, layout: Layout, budget: int) -> int:
    """The most units in a window."""
    if not layout.typical:
        return _WINDOW_IN_MEMORY
    if layout.slicing and layout.slicing.counted:
        return max(1, budget * layout.units // (info.samples * info.typical))
    if layout.kind == "counted":
        across = 0 if layout.block else OPEN_SHARDS * layout.units // (info.sections or info.shards)
        return max(1, budget // layout.typical, across)
    budget = _stored(info, budget)
    if not layout.block:
        return max(OPEN_SHARDS, budget * info.shards // info.size)
    return max(1, budget // layout.block, kept_together(layout, info.section or 0))


def kept_together(layout: Layout, section: int) -> int:
    """The number of blocks that hold as many sections as a lane reads at once."""
    return -(-OPEN_SHARDS * section // layout.block)


def _stored(info: SourceInfo, memory: int) -> int:
    return max(1, int(memory / info.density)) if info.density else memory


def open_at_most(budget: int, memory: int) -> int:
    """How many shards that each take this much memory a lane may have open."""
    return max(1, min(OPEN_SHARDS, max(budget, _LEAST_FOR_OPEN_SHARDS) // max(1, memory)))


def chunk_for(budget: int) -> int:
    """What a shard that is read front to back takes in at a time. It shapes the loads, so states rest on it."""
    return max(16 << 10, min(2 << 20, budget // (8 * OPEN_SHARDS)))
