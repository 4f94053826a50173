"""Read a foreign iterable: deal its items out, start it again for each pass, and resume it."""

import copy
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import cloudpickle
import msgspec

from streammix import randomness
from streammix.errors import SampleError, StreamMixError
from streammix.hashing import derive
from streammix.internals.iterables import has_shuffle_buffer
from streammix.internals.pytorch import as_worker
from streammix.order.cursor import Cursor, Place
from streammix.order.source_info import SourceInfo
from streammix.order.work import Window
from streammix.readers.dataset import own_copy
from streammix.readers.foreign import identity, is_stateful, restarted
from streammix.readers.reader import Chunk, Data, LaneContext, Reader
from streammix.storage.faults import describe

_END = object()
_ITEMS_COMPARED = 8


class StreamData(Data):
    def __init__(self, origin: Any, split: bool, bare: bool = False) -> None:
        self.origin, self.split, self._bare = origin, split, bare

    def __repr__(self) -> str:
        return f"Stream({getattr(self.origin, '__name__', type(self.origin).__name__)}, split={self.split})"

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))  # so that a local generator function reaches spawned workers

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(cloudpickle.loads(pickled))

    def info(self, counted: bool, skips: bool) -> SourceInfo:
        return SourceInfo("stream" if self.split else "private", f"a stream with split={self.split}", bare=self._bare)

    def open(self, lane_context: LaneContext, windows: Iterator[Window]) -> Reader:
        return _StreamReader(self, lane_context, windows)


class _StreamReader(Reader):
    def __init__(self, data: StreamData, lane_context: LaneContext, windows: Iterator[Window]) -> None:
        self._origin, self._split, self._lane_context, self._windows = data.origin, data.split, lane_context, windows
        self._window: Window | None = None
        self._iterable: Any = None
        self._items: Iterator[Any] | None = None
        self._pass_number = self._seed = 0
        self._read = self._taken = 0  # of this window, and of this pass, other lanes' items too
        self._generators: randomness.Snapshot | None = None
        self._states: deque[tuple[tuple[Place, int], Any]] = deque()  # the stream's own, by where they were taken

    def close(self) -> None:
        self._items = self._iterable = None

    def read(self, most: int) -> Chunk | None:
        if self._items is None or self._window is None:
            if (window := next(self._windows, None)) is None:
                return None
            self._begin(window)
            return Chunk(window, [], [])
        work, samples, tags = self._window.work, list[Any](), list[int]()
        with self._running():
            while len(samples) < most:
                number = work.first + self._read * work.step
                ended = work.last is not None and number >= work.last
                item = _END if ended else next(islice(self._items, number - self._taken, None), _END)
                if item is _END:
                    if not (number or ended):
                        raise self._empty()
                    self._items = None
                    break
                self._taken, self._read = number + 1, self._read + 1
                samples.append(own_copy(item))
                tags.append(number)
            if self._items is not None and is_stateful(self._iterable):
                state = [self._taken, copy.deepcopy(self._iterable.state_dict())]
                self._states.append(((self._window.place, self._read), state))
        return Chunk(self._window, samples, tags)

    def saved(self, window: Window, served: int) -> Any:
        """The last state up to there. One that JSON cannot hold unchanged is left out, and the stream is replayed."""
        while len(self._states) > 1 and self._states[1][0] <= (window.place, served):
            self._states.popleft()
        with suppress(TypeError, ValueError, msgspec.MsgspecError):
            saved = self._states[0][1]
            if saved and saved[1] is not None and msgspec.json.decode(msgspec.json.encode(saved)) == saved:
                return saved
        return None

    def _empty(self) -> SampleError:
        fix = "It must start afresh each time that it is iterated or called."
        if not self._split and self._lane_context.state.assignment.lanes > 1:
            fix = "With split=False every worker needs a share of its own. Use fewer workers, or split=True."
        return SampleError(f"the stream gave lane {self._lane_context.lane} no item in pass {self._pass_number}. {fix}")

    def _begin(self, window: Window) -> None:
        lane_context, first, self._pass_number = self._lane_context, self._iterable is None, window.work.pass_number
        # Lanes that deal out one stream must see it shuffle alike; lanes of one that splits itself must not.
        self._seed = derive(lane_context.seed, "stream", self._pass_number, "" if self._split else lane_context.lane)
        self._window, self._read, self._taken = window, 0, 0
        shared = self._split and lane_context.state.assignment.lanes > 1
        start = lane_context.state.cursors.get(lane_context.lane, Cursor())
        saved = start.stream_state if window.place == start.place else None
        if saved is not None and not self._state_is_exact():
            saved = None
            warnings.warn(
                f"{lane_context.name}: the stream's state_dict does not go on where it stood (a "
                "shuffle buffer is often left "
                f"out of it), so its first {window.work.first:,} items are replayed instead.",
                stacklevel=2,
            )
        if first and (shared or (window.work.first and saved is None)) and not self._repeats():
            if shared:
                raise SampleError(
                    "it gives another order each time it starts, so split=True would repeat some items and miss "
                    "others. Seed its shuffling, or let it split itself and pass split=False."
                )
            warnings.warn(
                f"{lane_context.name}: the stream gives another order each time it starts, so the "
                "resumed pass repeats some "
                "items and misses others. Seed its shuffling.",
                stacklevel=2,
            )
        with self._running(afresh=True):
            self._iterable = self._restarted(saved and saved[1])
            self._items, self._taken = iter(self._iterable), saved[0] if saved else 0
        self._states.append(((window.place, 0), saved))

    def _restarted(self, state: Any = None) -> Any:
        seed = derive(self._lane_context.seed, "pipeline", self._pass_number)
        iterable = restarted(self._origin, self._pass_number, seed, self._split)
        if state is not None:
            iterable.load_state_dict(copy.deepcopy(state))
        return iterable

    def _repeats(self) -> bool:
        starts = []
        for _ in range(2):
            with self._running(afresh=True):
                starts.append(_next_few(iter(self._restarted())))
        return starts[0] == starts[1]

    def _state_is_exact(self) -> bool:
        """As far as the pass's first items tell. A stream that reads ahead of its state would silently lose items."""
        with self._running(afresh=True):
            if not is_stateful(iterable := self._restarted()) or has_shuffle_buffer(iterable):
                return False
            items = iter(iterable)
            next(items, None)
            state, following = copy.deepcopy(iterable.state_dict()), _next_few(items)
        with self._running(afresh=True):
            return _next_few(iter(self._restarted(state))) == following

    @contextmanager
    def _running(self, afresh: bool = False) -> Iterator[None]:
        """The stream has generators of its own. If we deal it out, it must not see workers to split itself among."""
        place = None if self._split else (self._lane_context.lane, self._lane_context.state.assignment.lanes)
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


def _next_few(items: Iterator[Any]) -> list[Any]:
    return [identity(item) for item in islice(items, _ITEMS_COMPARED)]
