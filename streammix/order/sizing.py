"""Share `buffer` among the sources, and size each one's blocks and windows to fit its part.

With 256 MB and one source of 100 kB images, a lane holds two windows of 128 MB: the one that it serves, and the next.
Each is 32 blocks of 4 MB from all over the source.

The results are written into the state, so the sizes here may be tuned. `open_at_most` and `chunk_for` may not: they
are worked out again at every read, and shape the order of the samples.
"""

from msgspec.structs import replace

from streammix.mixing.weights import WeightSchedule
from streammix.order.layout import BLOCK_STEP, Layout, Slicing, Unit
from streammix.order.source_info import SourceInfo

DEFAULT_BUFFER = "256MB"
LARGEST_BLOCK = 4 << 20
OPEN_SHARDS = 16  # that a window reads front to back at once
MOST_EXPANSION = 8  # that a decompressor's memory is taken to have over its shard's size

_LEAST_FOR_OPEN_SHARDS = 4_000_000  # bytes
_BLOCK_SAMPLES = 32  # an uncounted block reads about two samples past its end
_WINDOW_BLOCKS = 32
_FEWEST_WINDOW_BLOCKS = 12
_MOST_WINDOW_FILES = 256  # of uncounted Parquet
_SECTIONS_FOR_EACH_LANE = 8  # with fewer, lanes could not get even shares of whole ones
_FINE_BLOCKS = 256  # for each lane, where sections are shared
_SIDECARS_SHARE = 1 / 3
_LARGEST_GROUP = 16  # shards
_TAILS_IN_A_SHARE = 128
_SHORTEST_TAIL = 2048
_LONGEST_TAIL = 8 << 20  # a lane with so large a share gets whole samples
_FEW_SAMPLES = 256  # for each lane
_LAZY_WINDOW = 32  # samples, whose small members are fetched side by side
_WINDOW_IN_MEMORY = 4096  # indices of a map-style dataset


def window_budgets(buffer: int, weights: WeightSchedule, sources: dict[str, SourceInfo]) -> dict[str, int]:
    """The bytes of one window of each source, by the rate at which it is served."""
    rates = {name: weights.largest_share(name) * (info.typical + info.added) for name, info in sources.items()}
    total_rate = sum(rates.values()) or 1
    sources_in_use = sum(map(bool, rates.values())) or 1
    budgets = {}
    for name, info in sources.items():
        # A tenth is shared evenly, so that a rare source still gets windows worth shuffling.
        share = 0.9 * rates[name] / total_rate + 0.1 / sources_in_use
        budgets[name] = max(1, int(buffer / 2 * share * _share_beside_sidecars(info)), 2 * info.typical)
    return budgets


def _share_beside_sidecars(info: SourceInfo) -> float:
    """Of a joined source's part of the buffer, what the sidecars that a lane keeps and their rows leave."""
    if not info.added:
        return 1
    return (1 - _SIDECARS_SHARE) * info.typical / (info.typical + info.added)


def limited_by_files(info: SourceInfo, budget: int, block: int = 0) -> int:
    """The budget of a window, cut down where thousands of tiny Parquet files would fit it.

    However small it is, a file takes a millisecond or two to open and decode, and no sample is served before its whole
    window is read. If the layout has its `block` already, a window still gets enough of those to shuffle well.
    """
    if not info.section or info.shards <= _MOST_WINDOW_FILES:
        return budget
    stored_bytes = max(_MOST_WINDOW_FILES * info.size // info.shards, _FEWEST_WINDOW_BLOCKS * block)
    return min(budget, max(int(stored_bytes * info.density), 2 * info.typical))


def layout_for(info: SourceInfo, budget: int, lanes: int, recut: bool = False) -> Layout:
    """`recut` says that samples give any number of items, so that lanes should get equal bytes, not equal samples."""
    if not info.typical:
        layout = Layout(info.kind, max(1, info.samples))
    elif info.whole:
        layout = _front_to_back(info, budget)
    elif info.kind == "counted":
        layout = _blocks_of_samples(info, budget, lanes)
    else:
        layout = _blocks_of_bytes(info, budget, lanes)

    if recut and not info.lazy:  # a lazy file's bytes tell nothing of what is taken from it
        layout = _for_many_items(info, layout, lanes)
    if info.sidecar:
        layout = replace(layout, group=_join_group(info, budget))
    return layout


def _front_to_back(info: SourceInfo, budget: int) -> Layout:
    units = info.samples if info.kind == "counted" else info.shards
    decoder_memory = MOST_EXPANSION * info.size // info.shards
    limits_open_shards = bool(info.sections) or open_at_most(budget, decoder_memory) < OPEN_SHARDS
    return Layout(info.kind, units, 0, info.typical, limits_open_shards)


def _blocks_of_samples(info: SourceInfo, budget: int, lanes: int) -> Layout:
    if info.lazy:  # neighbours are no cheaper to read, so the pass permutes single samples
        return Layout(info.kind, info.samples, 1, info.typical)
    memory = info.samples * info.typical if info.sections else info.size
    block_bytes = _block_that_shuffles_well(budget, memory, lanes)
    return Layout(info.kind, info.samples, max(1, block_bytes // info.typical), info.typical)


def _blocks_of_bytes(info: SourceInfo, budget: int, lanes: int) -> Layout:
    window_bytes = info.stored_bytes(budget)
    sample_bytes = info.stored_bytes(info.typical)
    wanted = max(_block_that_shuffles_well(window_bytes, info.size, lanes), _BLOCK_SAMPLES * sample_bytes)
    largest = min(window_bytes, max(window_bytes // _FEWEST_WINDOW_BLOCKS, 4 * sample_bytes), info.size // lanes)
    size = min(wanted, largest)

    if info.section:
        lanes_take_whole_sections = info.size >= lanes * _SECTIONS_FOR_EACH_LANE * info.section
        if lanes_take_whole_sections:
            size = min(size, info.size // (lanes * _SECTIONS_FOR_EACH_LANE))
            size = max(size, info.section + BLOCK_STEP)
        else:
            size = info.size // (lanes * _FINE_BLOCKS)

    block = max(1, size // BLOCK_STEP) * BLOCK_STEP
    return Layout(info.kind, -(-info.size // block), block, info.typical, bool(info.section))


def _block_that_shuffles_well(window_bytes: int, source_bytes: int, lanes: int) -> int:
    """A window has many blocks, and so has each lane's share of a pass."""
    return min(LARGEST_BLOCK, window_bytes // _WINDOW_BLOCKS, source_bytes // (lanes * _WINDOW_BLOCKS))


def _for_many_items(info: SourceInfo, layout: Layout, lanes: int) -> Layout:
    if _is_read_from_start(info):
        # A lane reads its slices from a shard's or a row group's start, which is worth it where it gets few samples.
        is_worth_slicing = info.kind == "counted" and lanes > 1 and info.samples < lanes * _FEW_SAMPLES
    else:
        # Without an index, each block within a long sample must read all of it to learn whether it is cut.
        is_worth_slicing = info.kind == "counted" or _tail(info, lanes) < max(_LONGEST_TAIL, 4 * _sample_bytes(info))
    if is_worth_slicing:
        return sliced(info, layout, lanes)
    return layout


def sliced(info: SourceInfo, layout: Layout, lanes: int) -> Layout:
    """Equal bytes for all lanes, in place of the layout's samples or blocks."""
    counted = info.kind == "counted"
    sample_bytes = _sample_bytes(info)
    tail = _tail(info, lanes)
    if _is_read_from_start(info):
        together_bytes = info.size
    else:
        together_bytes = layout.block * sample_bytes if counted else layout.block
        samples_are_often_cut = 4 * sample_bytes > tail
        if samples_are_often_cut:
            together_bytes = max(together_bytes, _BLOCK_SAMPLES * sample_bytes)

    merges = not (_is_read_from_start(info) or info.sidecar)
    slicing = Slicing(max(1, together_bytes // BLOCK_STEP), tail, counted, merges)
    units = -(-info.size // BLOCK_STEP)
    return Layout("uncounted", units, BLOCK_STEP, info.typical, layout.limits_open_shards, slicing=slicing)


def _is_read_from_start(info: SourceInfo) -> bool:
    return bool(info.whole or info.section)


def _sample_bytes(info: SourceInfo) -> int:
    if info.kind == "counted":
        return info.size // info.samples
    return info.stored_bytes(info.typical)


def _tail(info: SourceInfo, lanes: int) -> int:
    return max(_SHORTEST_TAIL, info.size // (lanes * _TAILS_IN_A_SHARE))


def _join_group(info: SourceInfo, budget: int) -> int:
    """A lane holds two windows, and the sidecars of two groups of shards."""
    fitting = int(budget / _share_beside_sidecars(info) * _SIDECARS_SHARE) // info.sidecar
    if fitting and 2 * fitting >= info.shards:
        return info.shards
    return max(1, min(_LARGEST_GROUP, fitting))


def window_for(info: SourceInfo, layout: Layout, budget: int) -> int:
    """The most units in a window."""
    if not layout.typical:
        return _WINDOW_IN_MEMORY
    match layout.unit:
        case Unit.SAMPLE if info.lazy:
            return max(1, min(_LAZY_WINDOW, budget // layout.typical))
        case Unit.SHARD if info.lazy:
            return OPEN_SHARDS
        case Unit.SAMPLE:
            return max(1, budget // layout.typical)
        case Unit.SAMPLE_OF_SECTION:
            in_open_sections = OPEN_SHARDS * layout.units // (info.sections or info.shards)
            return max(1, budget // layout.typical, in_open_sections)
        case Unit.SHARD:
            return max(OPEN_SHARDS, info.stored_bytes(budget) * info.shards // info.size)
        case Unit.SHARD_SHARE:
            return layout.units * window_for(info, replace(layout, block=0, shares_shards=False), budget) // info.shards
        case Unit.SLICE if layout.data_kind == "counted":
            return max(1, budget * layout.units // (info.samples * info.typical))
        case _:
            return max(1, info.stored_bytes(budget) // layout.block, kept_together(layout, info.section))


def kept_together(layout: Layout, section: int) -> int:
    """The number of blocks that hold as many sections as a lane reads at once."""
    return -(-OPEN_SHARDS * section // layout.block)


def open_at_most(budget: int, memory: int) -> int:
    """How many shards that each take this much memory a lane may have open."""
    fitting = max(budget, _LEAST_FOR_OPEN_SHARDS) // max(1, memory)
    return max(1, min(OPEN_SHARDS, fitting))


def chunk_for(budget: int) -> int:
    """The bytes that a shard which is read front to back takes in at a time."""
    return max(16 << 10, min(2 << 20, budget // (8 * OPEN_SHARDS)))
