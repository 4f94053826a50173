"""Note what each fill of an uncounted window held, and make such a fill again when one of its shards is gone.

A *piece* is what a window reads in one go: a block, a row group, or a compressed shard. Before it is shuffled, a fill
is a series of *runs*, such as 40 samples of one piece and then 38 of another. Its order follows from its size alone. So
if the first piece is gone, 40 holes take its place, and every other sample keeps its position.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from streammix.catalog.shardset import ShardSet
from streammix.checkpoint.packed import pack, unpack
from streammix.errors import StateError
from streammix.formats.protocol import BlockResult, Offsets, Parsed
from streammix.integers import Count
from streammix.order.cursor import FillRecord, WindowKey
from streammix.readers.sample_buffer import BlockSamples, count_of
from streammix.storage.files import printable

PieceName = tuple[Count, Count]  # its shard, and its number among the window's pieces of that shard
Run = tuple[PieceName, Count]

_LARGEST_RECORD = 2 << 20  # bytes


class Piece(NamedTuple):
    name: PieceName
    result: BlockResult

    @property
    def is_unread(self) -> bool:
        return isinstance(self.result, Iterator)


def pieces_of(results: Iterable[tuple[int, Iterable[BlockResult]]]) -> list[Piece]:
    """From a window's results, each list of them with its shard."""
    pieces = []
    numbers = Counter[int]()
    for shard, of_shard in results:
        for result in of_shard:
            pieces.append(Piece((shard, numbers[shard]), result))
            numbers[shard] += 1
    return pieces


class UnshuffledFill(NamedTuple):
    samples: list[BlockSamples]
    problems: list[str]
    runs: list[Run]  # also those of holes, which have no samples

    def add(self, name: PieceName, result: Parsed | Offsets) -> int:
        """Returns the bytes that were added."""
        samples: BlockSamples
        if isinstance(result, Offsets):
            samples = result
            size = result.size
        elif result.entries:
            samples = result.samples()
            size = result.ends[-1] - result.starts[0]
            self.problems.extend(result.problems())
        else:
            return 0
        self.samples.append(samples)
        if count_of(samples):
            self.runs.append((name, count_of(samples)))
        return size


def _packed(earlier: Iterable[Run], runs: list[Run]) -> bytes:
    """By column, which compresses best."""
    columns = []
    for part in (sorted(earlier), runs):
        columns.append([shard for (shard, _), _ in part])
        columns.append([number for (_, number), _ in part])
        columns.append([size for _, size in part])
    return pack(columns)


def _unpacked(record: FillRecord) -> tuple[list[Run], list[Run]]:
    """What each piece gave to the window's earlier fills, and the runs of this one."""
    columns = unpack(record.contents, list[list[Count]], 6, _LARGEST_RECORD)
    return _runs_in(*columns[:3]), _runs_in(*columns[3:])


def _runs_in(shards: list[Count], numbers: list[Count], sizes: list[Count]) -> list[Run]:
    return [((shard, number), size) for shard, number, size in zip(shards, numbers, sizes, strict=False)]


class WindowFills:
    """Records the fills of one window in turn, and holds them against the records that the state has.

    Args:
        known: the state's records, of any window.
    """

    def __init__(self, shards: ShardSet, window: WindowKey, known: Iterable[FillRecord]) -> None:
        self._shards = shards
        self._window = window
        self._to_rebuild = [record for record in shards.fills_to_rebuild if record.window == window]
        self._given = Counter[PieceName]()  # by each piece, to the fills so far
        self._passed = 0
        if self._to_rebuild:
            self._given.update(dict(_unpacked(self._to_rebuild[0])[0]))
            self._passed = self._to_rebuild[0].passed
        expected = [record for record in known if record.window == window and record.passed >= self._passed]
        self._expected = sorted(expected, key=lambda record: record.passed)

    def rebuilt(self, pieces: list[Piece]) -> Iterator[tuple[UnshuffledFill, bool]]:
        """The fills that were in use when a hole came into the window. Each comes with whether it is the last.

        `pieces` is left with what follows them.
        """
        if not self._to_rebuild:
            return
        places = {piece.name: place for place, piece in enumerate(pieces)}

        def take(name: PieceName, count: int, fill: UnshuffledFill | None) -> None:
            if name not in places:
                raise self._changed([name])
            chunks = _as_chunks(pieces[places[name]].result)
            pieces[places[name]] = Piece(name, chunks)
            if not _take(name, chunks, count, fill):
                raise self._changed([name])

        for name, count in self._given.items():
            if name[0] not in self._shards.holes:
                take(name, count, None)
        for record in self._to_rebuild:
            fill = UnshuffledFill([], [], [])
            for name, count in _unpacked(record)[1]:
                if name[0] in self._shards.holes:
                    fill.runs.append((name, count))
                else:
                    take(name, count, fill)
            yield fill, record.ends_window

    def record(self, runs: list[Run], ends_window: bool) -> FillRecord:
        """Of the next fill."""
        size = sum(count for _, count in runs)
        record = FillRecord(self._window, self._passed, size, _packed(self._given.items(), runs), ends_window)
        while self._expected and self._expected[0].passed < record.end:
            expected = self._expected.pop(0)
            if expected.size and (expected.passed, _unpacked(expected)[1]) != (record.passed, runs):
                raise self._differs_from(expected, runs)
        for name, count in runs:
            self._given[name] += count
        self._passed += size
        return record

    def check_end(self) -> None:
        for expected in self._expected:
            if expected.size:
                raise self._differs_from(expected, [])

    def _differs_from(self, expected: FillRecord, runs: list[Run]) -> StateError:
        """The pieces that gave fewer samples than they did are the likely ones. Others only fill up for them."""
        earlier, expected_runs = _unpacked(expected)
        then = _totals([*earlier, *expected_runs])
        now = self._given + _totals(runs)
        return self._changed(list(then - now) or list(now - then) or list(now))

    def _changed(self, names: Sequence[PieceName]) -> StateError:
        files = self._shards.files
        shown = ", ".join(sorted({printable(files[shard].shown) for shard, _ in names if shard < len(files)})[:5])
        return StateError(
            f"{shown} gave other samples when the state was saved, though the size is the same. So the state does not "
            "tell which of the samples that were shuffled with those are served. Restore what was damaged or "
            'rewritten, or remove or rename it and pass Mix(on_change="continue").'
        )


def _totals(runs: Iterable[Run]) -> Counter[PieceName]:
    totals = Counter[PieceName]()
    for name, count in runs:
        totals[name] += count
    return totals


def _as_chunks(result: BlockResult) -> Iterator[Parsed]:
    if isinstance(result, Iterator):
        return result
    return iter([result])  # type: ignore[list-item]  # the caller takes `Offsets` out at once


def _take(name: PieceName, chunks: Iterator[Parsed], count: int, fill: UnshuffledFill | None) -> bool:
    """Move so many samples into the fill, or pass them over. Returns whether a chunk ends just there."""
    while count > 0:
        chunk = next(chunks, None)
        if chunk is None:
            return False
        target = fill or UnshuffledFill([], [], [])
        runs_before = len(target.runs)
        target.add(name, chunk)
        count -= sum(size for _, size in target.runs[runs_before:])
    return count == 0
