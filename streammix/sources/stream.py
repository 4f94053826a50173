"""Any other iterable as a source."""

import copy
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import cloudpickle

from streammix import randomness
from streammix.errors import ConfigError, SampleError, StreamMixError
from streammix.plan.layout import Facts
from streammix.plan.order import derive
from streammix.readers.foreign import as_worker, has_shuffle_buffer, identity, is_stateful, restarted
from streammix.sources.dataset import own_copy
from streammix.sources.feed import Feed, Window
from streammix.sources.source import Seat, Source
from streammix.storage.faults import describe

_END = object()
_ITEMS_COMPARED = 8
_BARREN_PASSES = 10  # of one worker's share


class _Origin:
    """Pickled by cloudpickle, so that a local generator function reaches spawned workers."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_origin, (cloudpickle.dumps(self.value),)


def _load_origin(pickled: bytes) -> _Origin:
    return _Origin(cloudpickle.loads(pickled))


class Stream(Source):
    """A generator function or an iterable, such as a webdataset pipeline, as a source of a `Mix`.

    It is started again whenever it ends. It resumes through its `state_dict` if it has one, and else by replay.

    >>> from streammix import Mix
    >>> squares = Stream(lambda: ({"n": n * n} for n in range(3)), split=True)
    >>> next(iter(Mix([squares], [5], steps_per_epoch=10)))["n"]
    tensor([0, 1, 4, 0, 1])

    Args:
        split: True has every lane run all of it and keep its share of the items, so it must give the same order each
            time. False says that it already splits itself among ranks and workers.
    """

    _is_custom = True
    _bare = False

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]], *, split: bool) -> None:
        if isinstance(source, Source | str | bytes | Mapping) or not (isinstance(source, Iterable) or callable(source)):
            raise ConfigError(
                f"Stream takes a generator function or a foreign iterable, but got a {type(source).__name__}."
            )
        if isinstance(source, Iterator) and not hasattr(source, "load_state_dict") and _runs_once(source):
            raise ConfigError(
                f"A {type(source).__name__} can be read only once, but a source is started again when it ends. "
                "Pass the function that makes it: Stream(make_items, split=...)."
            )
        if not isinstance(split, bool):
            raise ConfigError(f"split must be True or False, but is {split!r}.")
        self._origin = _Origin(source)
        self._split = split

    def _facts(self, counted: bool) -> Facts:
        return Facts("stream" if self._split else "private", f"a stream with split={self._split}", bare=self._bare)

    def _open(self, seat: Seat) -> Feed:
        return _StreamFeed(self, seat)


def _runs_once(iterator: Iterator[Any]) -> bool:
    """Generators and the built-in iterators do. A class of the user's may well rewind in `__iter__`."""
    return type(iterator).__module__ in ("builtins", "itertools", "_io")


class _StreamFeed(Feed):
    def __init__(self, source: Stream, seat: Seat) -> None:
        super().__init__(source, seat)
        self._origin, self._split = source._origin.value, source._split
        self._remaining = self._windows()
        self._iterable: Any = None
        self._items: Iterator[Any] | None = None
        self._pass_number = self._seed = 0
        self._taken = 0  # items of this pass, other lanes' too
        self._generators: randomness.Snapshot | None = None
        self._loaded: Any = None  # until the next item; some streams load lazily, and report their start meanwhile
        self._before_document: Any = None
        self._documents = 0

    def close(self) -> None:
        self._items = self._iterable = None

    def _pull(self, most: int) -> list[Any] | None:
        if self._items is None or self._window is None:
            if (window := next(self._remaining, None)) is None:
                return None
            self._enter(window)
            self._begin(window)
            return []
        piece, pulled = self._window.piece, list[Any]()
        with self._running():
            if self._packer:
                self._before_document = self._own_state()
            while len(pulled) < most:
                number = piece.first + (self._pulled + len(pulled)) * piece.step
                ended = piece.last is not None and number >= piece.last
                item = _END if ended else next(islice(self._items, number - self._taken, None), _END)
                if item is _END:
                    if not (number or ended):
                        raise self._empty()
                    self._items = None
                    break
                self._taken, self._loaded = number + 1, None
                pulled.append(own_copy(item))
        return pulled

    def _empty(self) -> SampleError:
        fix = "It must start afresh each time that it is iterated or called."
        if not self._split and self._seat.state.deal.lanes > 1:
            fix = "With split=False every worker needs a share of its own. Use fewer workers, or split=True."
        return SampleError(f"the stream gave lane {self._seat.lane} no item in pass {self._pass_number}. {fix}")

    def _begin(self, window: Window) -> None:
        seat, first, self._pass_number = self._seat, self._iterable is None, window.piece.pass_number
        # Lanes that deal out one stream must see it shuffle alike; lanes of one that splits itself must not.
        self._seed = derive(seat.seed, "stream", self._pass_number, "" if self._split else seat.lane)
        self._taken = 0
        shared = self._split and seat.state.deal.lanes > 1
        saved = self._start.saved if window.place == self._start.place else None
        if saved is not None and not self._state_is_exact():
            saved = None
            warnings.warn(
                f"{seat.name}: the stream's state_dict does not go on where it stood (a shuffle buffer is often left "
                f"out of it), so its first {window.piece.first:,} items are replayed instead.",
                stacklevel=2,
            )
        if first and (shared or (window.piece.first and saved is None)) and not self._repeats():
            if shared:
                raise SampleError(
                    "it gives another order each time it starts, so split=True would repeat some items and miss "
                    "others. Seed its shuffling, or let it split itself and pass split=False."
                )
            warnings.warn(
                f"{seat.name}: the stream gives another order each time it starts, so the resumed pass repeats some "
                "items and misses others. Seed its shuffling.",
                stacklevel=2,
            )
        with self._running(afresh=True):
            self._iterable, self._loaded = self._restarted(saved and saved[1]), saved
            self._items, self._taken = iter(self._iterable), saved[0] if saved else 0

    def _restarted(self, state: Any = None) -> Any:
        seed = derive(self._seat.seed, "pipeline", self._pass_number)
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
        place = None if self._split else (self._seat.lane, self._seat.state.deal.lanes)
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

    def _own_state(self) -> Any:
        if self._loaded is None and self._taken and is_stateful(self._iterable):
            return [self._taken, copy.deepcopy(self._iterable.state_dict())]
        return self._loaded

    def _saved(self, mid_document: bool) -> Any:
        """A state that JSON cannot hold unchanged is left out, and the stream then resumes by replay."""
        saved = self._before_document if mid_document else self._own_state()
        with suppress(TypeError, ValueError):
            if saved and saved[1] is not None and json.loads(json.dumps(saved, allow_nan=False)) == saved:
                return saved
        return None

    def _refuse_if_barren(self) -> None:
        if self._split:
            super()._refuse_if_barren()
        # A stream that splits itself has no other share for this lane to look at.
        elif self._packer and self._packer.documents > self._documents:
            self._documents, self._barren_units = self._packer.documents, 0
        elif self._barren_units >= _BARREN_PASSES:
            raise SampleError(
                f"all of lane {self._seat.lane}'s items were filtered out in {_BARREN_PASSES} passes, so its count "
                "cannot be filled. Check the stages."
            )


def _next_few(items: Iterator[Any]) -> list[Any]:
    return [identity(item) for item in islice(items, _ITEMS_COMPARED)]
