"""Any iterable as a source: share its items among the lanes, start it again for each pass, and resume it.

With `split=True` and 4 lanes, every lane iterates the whole stream, and lane 1 keeps items 1, 5, 9 and so on. With
`split=False` the stream splits itself, as it would among a DataLoader's workers. A resume loads the stream's own
`state_dict` where that proves exact, and otherwise replays the items that were served. A cursor keeps marks of the
pass's first items, by which a replay tells that the order is still the same.
"""

import copy
import logging
import warnings
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import cloudpickle
import msgspec

from streammix import randomness
from streammix.errors import SampleError, StateError, StreamMixError
from streammix.hashing import derive
from streammix.internals.iterables import has_shuffle_buffer
from streammix.internals.pytorch import as_worker
from streammix.order.cursor import Cursor, FillRecord, Place
from streammix.order.source_info import SourceInfo
from streammix.order.work import Window
from streammix.readers.dataset import own_copy
from streammix.readers.foreign import identity, is_stateful, restarted
from streammix.readers.reader import Chunk, Data, LaneContext, Reader
from streammix.storage.faults import describe

_END = object()
_ITEMS_COMPARED = 8
_MARK_BYTES = 4

log = logging.getLogger("streammix")


class StreamData(Data):
    def __init__(self, origin: Any, split: bool, bare: bool = False) -> None:
        self.origin = origin
        self.split = split
        self._bare = bare

    def __repr__(self) -> str:
        return f"Stream({getattr(self.origin, '__name__', type(self.origin).__name__)}, split={self.split})"

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))  # so that a local generator function reaches spawned workers

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(cloudpickle.loads(pickled))

    def info(self, counted: bool, skips: bool) -> SourceInfo:
        return SourceInfo("stream" if self.split else "private", f"a stream with split={self.split}", bare=self._bare)

    def open(self, context: LaneContext, windows: Iterator[Window]) -> Reader:
        return _StreamReader(self, context, windows)


class _Snapshot(NamedTuple):
    """The stream's own state at some point of a window."""

    position: tuple[Place, int]  # the window, and the items that the lane had read of it
    saved: Any  # as a cursor stores it: [items taken from the stream, its state_dict], or None


class _StreamReader(Reader):
    def __init__(self, data: StreamData, context: LaneContext, windows: Iterator[Window]) -> None:
        self._origin = data.origin
        self._split = data.split
        self._context = context
        self._lanes = context.state.assignment.lanes
        self._windows = windows
        self._window: Window | None = None
        self._iterable: Any = None
        self._items: Iterator[Any] | None = None  # None between windows
        self._pass_number = 0
        self._seed = 0
        self._read = 0  # this lane's items of this window
        self._taken = 0  # items of this pass, those of other lanes too
        self._generators: randomness.Snapshot | None = None
        self._snapshots: deque[_Snapshot] = deque()
        known = sorted(context.known_fills, key=lambda record: record.size)
        self._known_starts = {record.window: record for record in known}
        self._start: FillRecord | None = None  # the marks of this pass's first items

    def close(self) -> None:
        self._items = self._iterable = None

    def read(self, most: int) -> Chunk | None:
        if self._items is None or self._window is None:
            window = next(self._windows, None)
            if window is None:
                return None
            self._begin(window)
            return Chunk(window, [], [])

        work = self._window.work
        if work.first + self._read * work.step < _ITEMS_COMPARED:
            most = 1  # so that an item's cursor has the same marks, however far the stages read ahead
        samples: list[Any] = []
        numbers: list[int] = []
        with self._running():
            while len(samples) < most:
                number = work.first + self._read * work.step
                if work.last is not None and number >= work.last:
                    self._items = None
                    break
                item = next(islice(self._items, number - self._taken, None), _END)
                if item is _END:
                    if number == 0:
                        raise self._empty()
                    self._items = None
                    break
                self._taken = number + 1
                self._read += 1
                samples.append(own_copy(item))
                numbers.append(number)
            if self._items is not None and is_stateful(self._iterable):
                saved = [self._taken, copy.deepcopy(self._iterable.state_dict())]
                self._snapshots.append(_Snapshot((self._window.place, self._read), saved))
        return Chunk(self._window, samples, numbers, fill=self._start)

    def saved(self, window: Window, served: int) -> Any:
        """The last state up to there. One that JSON cannot hold unchanged is left out, and the stream is replayed."""
        while len(self._snapshots) > 1 and self._snapshots[1].position <= (window.place, served):
            self._snapshots.popleft()
        saved = self._snapshots[0].saved
        has_state = saved and saved[1] is not None
        if has_state and _survives_json(saved):
            return saved
        return None

    def _empty(self) -> SampleError:
        fix = "It must start afresh each time that it is iterated or called."
        if not self._split and self._lanes > 1:
            fix = "With split=False every worker needs a share of its own. Use fewer workers, or split=True."
        return SampleError(f"the stream gave lane {self._context.lane} no item in pass {self._pass_number}. {fix}")

    def _begin(self, window: Window) -> None:
        self._window = window
        self._pass_number = window.work.pass_number
        self._read = 0
        self._taken = 0
        # Lanes that share one stream's items must see it shuffle alike. Lanes of one that splits itself must not.
        lane = "" if self._split else self._context.lane
        self._seed = derive(self._context.seed, "stream", self._pass_number, lane)

        saved = self._saved_state(window)
        self._start = self._known_starts.get(window.work.key)
        is_first_window = self._iterable is None
        if is_first_window or self._start:
            replays = saved is None and (window.work.first > 0 or self._start is not None)
            if not self._has_the_same_order(replays):
                self._give_up_pass()
                return

        taken, state = saved or (0, None)
        with self._running(afresh=True):
            self._iterable = self._restarted(state)
            self._items = iter(self._iterable)
            marks = self._start.contents[: _MARK_BYTES * taken] if self._start else b""
            if len(marks) == _MARK_BYTES * taken:
                self._items = chain(self._marking(self._items, window, marks), self._items)
            self._taken = taken
        self._snapshots.append(_Snapshot((window.place, 0), saved))

    def _saved_state(self, window: Window) -> Any:
        """What the loaded cursor kept of the stream, if that is of this window and can be trusted."""
        cursor = self._context.state.cursors.get(self._context.lane, Cursor())
        if window.place != cursor.place or cursor.stream_state is None:
            return None
        if self._state_is_exact():
            return cursor.stream_state
        warnings.warn(
            f"{self._context.name}: the stream's state_dict does not go on where it stood (a shuffle buffer is often "
            f"left out of it), so its first {window.work.first:,} items are replayed instead.",
            stacklevel=3,
        )
        return None

    def _marking(self, items: Iterator[Any], window: Window, marks: bytes) -> Iterator[Any]:
        """The pass's first items, from those on that have no mark yet."""
        for item in islice(items, _ITEMS_COMPARED - len(marks) // _MARK_BYTES):
            marks += _mark(identity(item))
            self._start = FillRecord(window.work.key, 0, len(marks) // _MARK_BYTES, marks)
            yield item

    def _has_the_same_order(self, replays: bool) -> bool:
        """Sharing a stream's items and replaying them both need the same order from every start."""
        is_shared = self._split and self._lanes > 1
        if not (is_shared or replays):
            return True
        first_items = self._first_items()
        starts_alike = first_items == self._first_items()
        if is_shared and not starts_alike:
            raise SampleError(
                "it gives another order each time it starts, so split=True would repeat some items and miss "
                "others. Seed its shuffling, or let it split itself and pass split=False."
            )
        if replays and self._start is not None:
            return starts_alike and b"".join(map(_mark, first_items)).startswith(self._start.contents)
        return starts_alike

    def _give_up_pass(self) -> None:
        what = "the stream gives another order than when the state was saved"
        remedy = "Seed its shuffling, and sort what it lists"
        is_only_pass = self._context.state.assignment.passes.rounds is not None
        if is_only_pass:
            raise StateError(f"{what}, so its one pass cannot go on, whatever on_change says. {remedy}.")
        if self._context.on_change == "raise":
            raise StateError(
                f"{what}, so the rest of its pass would repeat some items and miss others. {remedy}, or pass "
                'Mix(on_change="continue") to begin a fresh pass.'
            )
        log.warning("%s: %s, so lane %d begins a fresh pass.", self._context.name, what, self._context.lane)

    def _restarted(self, state: Any = None) -> Any:
        seed = derive(self._context.seed, "pipeline", self._pass_number)
        iterable = restarted(self._origin, self._pass_number, seed, self._split)
        if state is not None:
            iterable.load_state_dict(copy.deepcopy(state))
        return iterable

    def _first_items(self) -> list[Any]:
        with self._running(afresh=True):
            return _next_few(iter(self._restarted()))

    def _state_is_exact(self) -> bool:
        """As far as the pass's first items tell. A stream that reads ahead of its state would silently lose items."""
        with self._running(afresh=True):
            iterable = self._restarted()
            if not is_stateful(iterable) or has_shuffle_buffer(iterable):
                return False
            items = iter(iterable)
            next(items, None)
            state = copy.deepcopy(iterable.state_dict())
            following = _next_few(items)
        with self._running(afresh=True):
            return _next_few(iter(self._restarted(state))) == following

    @contextmanager
    def _running(self, afresh: bool = False) -> Iterator[None]:
        """Run the stream's code with random generators of its own. If we split it, it must see no workers."""
        place = None
        if not self._split:
            place = self._context.lane, self._lanes
        with randomness.borrowed(), as_worker(place, self._seed):
            if afresh:
                randomness.reseed(self._seed)
            elif self._generators:
                randomness.restore(self._generators)
            try:
                yield
            except (StreamMixError, MemoryError):
                raise
            except Exception as error:
                where = f"after {self._taken:,} item(s) of pass {self._pass_number}"
                raise SampleError(f"the stream failed {where} ({describe(error)}).") from error
            self._generators = randomness.snapshot()


def _survives_json(value: Any) -> bool:
    with suppress(TypeError, ValueError, msgspec.MsgspecError):
        return bool(msgspec.json.decode(msgspec.json.encode(value)) == value)
    return False


def _mark(item_identity: Any) -> bytes:
    return zlib.crc32(ascii(item_identity).encode()).to_bytes(_MARK_BYTES, "little")


def _next_few(items: Iterator[Any]) -> list[Any]:
    return [identity(item) for item in islice(items, _ITEMS_COMPARED)]
