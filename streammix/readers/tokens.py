"""Read windows of token files. A row's number tells where it lies, so nothing is looked up and nothing is parsed.

A pass gives a window blocks of rows from all over the files. Each block is one read, of its rows and of the token that
follows them. The blocks lie end to end in one array, and a batch takes its rows from there in one step.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streammix import randomness
from streammix.catalog.fetching import changes, runs
from streammix.catalog.token_files import TokenFiles
from streammix.checkpoint.listing import FrozenTable, Listing
from streammix.errors import ConfigError
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.layout import Layout
from streammix.order.permutations import block_order, shuffled
from streammix.order.sizing import LARGEST_BLOCK
from streammix.order.source_info import SourceInfo
from streammix.order.work import Window, WorkRange
from streammix.readers.holes import Holes
from streammix.readers.reader import Chunk, Data, LaneContext, Reader
from streammix.readers.row_block import RowBlock, RowFields
from streammix.storage.arena import Arena
from streammix.storage.files import resolved
from streammix.storage.store import Store

_SMALL_READ = 64 << 10  # bytes of a local window, which cost less to read than to hand to threads


class TokenData(Data):
    named = True

    def __init__(self, files: TokenFiles, fields: RowFields, shuffle: bool) -> None:
        largest = np.iinfo(files.layout.dtype).max
        if fields.separator is not None and fields.separator > largest:
            raise ConfigError(
                f"separator is {fields.separator:,}, but the tokens are {files.layout.dtype.name}, which ends at "
                f"{largest:,}. Pass the end token of the tokenizer that wrote them."
            )
        self.files = files
        self.fields = fields
        self.shuffle = shuffle
        self.folder = files.folder
        self.row_length = files.length
        self.targets = fields.targets

    def __repr__(self) -> str:
        return f"Tokens({self.files}, {self.files.settings})"

    def info(self, counted: bool, skips: bool) -> SourceInfo:
        return self.files.info(self.shuffle)

    def open(self, context: LaneContext, windows: Iterator[Window]) -> Reader:
        return _TokenReader(self, context, windows)

    def listing(self, layout: Layout) -> Listing:
        return self.files.listing(self.shuffle)

    def frozen(self, table: FrozenTable) -> Data:
        return TokenData(self.files.frozen(table), self.fields, self.shuffle)

    def shards_in(self, windows: Sequence[WorkRange], layout: Layout, seed: int) -> list[set[int]]:
        numbers = (self.rows_in(work, layout, seed) for work in windows)
        return [set((self.files.firsts.searchsorted(rows, "right") - 1).tolist()) for rows in numbers]

    def named_from(self, root: str) -> Data:
        if not root:
            return self
        return TokenData(self.files.named_from(resolved(self.folder, root)), self.fields, self.shuffle)

    def rows_in(self, work: WorkRange, layout: Layout, seed: int) -> Numbers:
        """The window's rows, ascending."""
        if not self.shuffle:
            return np.arange(work.start, work.stop)
        pass_seed = derive(seed, "pass", work.pass_number)
        return np.sort(block_order(work.start, work.stop, layout.units, layout.block, pass_seed))


class _Rows(NamedTuple):
    """Some of a source's rows."""

    files: Numbers  # each one's file
    in_file: Numbers  # its number in that file
    starts: Numbers  # where its tokens begin in the array that holds them

    def at(self, places: Numbers) -> "_Rows":
        return _Rows(self.files[places], self.in_file[places], self.starts[places])


class _LoadedWindow:
    """A window's tokens, and its rows in serving order."""

    def __init__(self, data: TokenData, window: Window, tokens: NDArray[Any], rows: _Rows, holes: Holes | None) -> None:
        files = data.files
        self.window = window
        self.holes = holes
        self.left = len(rows.files)
        self._fields = data.fields
        self._row_at = sliding_window_view(tokens, files.length + 1)
        self._starts = rows.starts
        # Lists, since NumPy's calls cost more than they save on the few rows of a batch.
        prefixes = {number: f"{files.names[number]}:" for number in np.unique(rows.files).tolist()}
        urls = {number: files.files[number].shown for number in prefixes}
        file_numbers = rows.files.tolist()
        self._prefixes = list(map(prefixes.__getitem__, file_numbers))
        self._urls = list(map(urls.__getitem__, file_numbers))
        self._in_file: list[int] = rows.in_file.tolist()
        ends_file = (rows.in_file + 1) * files.length == files.tokens[rows.files]
        self._last_rows: list[int] = ends_file.nonzero()[0].tolist()

    def take(self, most: int) -> RowBlock:
        first = len(self._urls) - self.left
        stop = first + min(most, self.left)
        self.left -= stop - first
        places = zip(self._prefixes[first:stop], self._in_file[first:stop], strict=True)
        labels = {"__key__": [f"{prefix}{row}" for prefix, row in places], "__url__": self._urls[first:stop]}
        last_rows = self._last_rows
        if last_rows:
            last_rows = [row - first for row in last_rows[bisect_left(last_rows, first) : bisect_left(last_rows, stop)]]
        return RowBlock(self._fields, self._row_at[self._starts[first:stop]], last_rows, labels)


class _WindowLoader:
    def __init__(self, data: TokenData, context: LaneContext, store: Store) -> None:
        self._data = data
        self._files = data.files
        self._context = context
        self._store = store
        self._arena = Arena()
        self._checked = set(data.files.checked)
        # Of a source that fits its budget, all the tokens and which rows they hold yet. So it is fetched only once.
        self._held: tuple[NDArray[Any], NDArray[np.bool_]] | None = None

    def is_small_read(self, work: WorkRange) -> bool:
        return self._files.is_local and work.units * self._files.row_bytes <= _SMALL_READ

    def load(self, window: Window) -> _LoadedWindow:
        work = window.work
        files = self._files
        numbers = self._data.rows_in(work, self._context.state.layout, self._context.seed)
        order = self._serving_order(work)
        file_numbers = files.firsts.searchsorted(numbers, "right") - 1
        in_file = numbers - files.firsts[file_numbers] + files.skipped[file_numbers]
        apart = changes(numbers, 1) | changes(file_numbers)  # whether a row and the next do not adjoin
        holes = None
        if files.holes:
            is_hole = np.isin(file_numbers[order], files.holes)
            holes = Holes(is_hole)
            order = order[~is_hole]
        is_wanted = np.zeros(len(numbers), bool)
        is_wanted[order] = True

        # One token of space follows each run of rows, or each file if all are held.
        if files.rows * self._context.state.layout.typical <= work.budget:
            tokens, is_held = self._held_tokens()
            starts = numbers * files.length + file_numbers
            is_wanted &= ~is_held[numbers]
            is_held[numbers[is_wanted]] = True
        else:
            starts = np.arange(len(numbers)) * files.length + np.append(0, apart.cumsum())
            tokens = self._array(int(starts[-1]) + files.length + 1, at_least=work.budget)

        rows = _Rows(file_numbers, in_file, starts)
        reads = _reads(apart, is_wanted, most_rows=max(1, LARGEST_BLOCK // files.row_bytes))
        self._fetch(rows, reads, tokens, work)
        return _LoadedWindow(self._data, window, tokens, rows.at(order), holes)

    def _serving_order(self, work: WorkRange) -> Numbers:
        """The places of the rows that are still to be served."""
        unserved = work.within(0, work.units)
        if not self._data.shuffle:
            return np.arange(work.units)[unserved]
        seed = derive(self._context.seed, "load", work.pass_number, work.start, work.stop)
        return shuffled(work.units, seed)[unserved]

    def _held_tokens(self) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        files = self._files
        if self._held is None:
            self._held = self._array(files.rows * files.length + len(files.files)), np.zeros(files.rows, bool)
        return self._held

    def _array(self, tokens: int, at_least: int = 0) -> NDArray[Any]:
        """The arena reuses memory only of one size, so windows ask for `at_least` their budget, in bytes."""
        dtype = self._files.layout.dtype
        buffer = self._arena.allocate(max(at_least, tokens * dtype.itemsize))
        return np.frombuffer(buffer.view, dtype, tokens)

    def _fetch(self, rows: _Rows, reads: list[tuple[int, int]], tokens: NDArray[Any], work: WorkRange) -> None:
        """Each of `reads` is a range of places in `rows`. Files that this lane has not met are checked meanwhile."""
        files = self._files
        unchecked = sorted({int(rows.files[low]) for low, _ in reads} - self._checked)
        tasks: list[Callable[[], None]] = [partial(self._read, rows, low, high, tokens) for low, high in reads]
        tasks += [partial(files.check, self._store, files.files[number]) for number in unchecked]
        if self.is_small_read(work):
            for task in tasks:
                task()
        else:
            list(self._context.thread_pools.read_each(lambda task: task(), tasks, files.is_local))
        self._checked.update(unchecked)

    def _read(self, rows: _Rows, low: int, high: int, tokens: NDArray[Any]) -> None:
        files = self._files
        number = int(rows.files[low])
        first_token = int(rows.in_file[low]) * files.length
        count = min((high - low) * files.length + 1, int(files.tokens[number]) - first_token)
        target = tokens[rows.starts[low] :][:count].view(np.uint8).data
        start = files.layout.offset + first_token * tokens.itemsize
        self._store.read_into(files.files[number], start, target)


def _reads(apart: NDArray[np.bool_], is_wanted: NDArray[np.bool_], most_rows: int) -> list[tuple[int, int]]:
    """The starts and stops of reads that cover each run of adjoining rows, from its first wanted one to its last."""
    reads = []
    for low, high in runs(apart):
        wanted = low + is_wanted[low:high].nonzero()[0]
        if len(wanted):
            stop = int(wanted[-1]) + 1
            reads += [(at, min(stop, at + most_rows)) for at in range(wanted[0], stop, most_rows)]
    return reads


class _TokenReader(Reader):
    """Serves one window while a thread reads the next. After a small read, the next waits until it is needed."""

    def __init__(self, data: TokenData, context: LaneContext, windows: Iterator[Window]) -> None:
        self._store = Store(data.files.access)
        self._thread_pools = context.thread_pools
        self._loader = _WindowLoader(data, context, self._store)
        self._loads: Iterator[_LoadedWindow] = map(self._loader.load, windows)
        self._current: _LoadedWindow | None = None
        self._next: Future[_LoadedWindow | None] | None = None

    def start(self) -> None:
        if self._next is None:
            self._next = self._thread_pools.windows.submit(next, self._loads, None)

    def close(self) -> None:
        self._store.close()
        self._loads = iter(())
        self._next = None
        self._current = None

    def read(self, most: int) -> Chunk | None:
        if self._current is None or not (self._current.left or self._current.holes):
            self._advance()
        current = self._current
        if current is None:
            return None
        self.fetched = self._store.fetched
        self.retries = self._store.retries
        holes = 0
        if current.holes:
            holes, most = current.holes.next_run(most)
        return Chunk(current.window, current.take(most), holes=holes)

    def _advance(self) -> None:
        self._current = None  # this frees its memory for the window after the next
        with randomness.aside():
            if self._next is None:
                self._current = next(self._loads, None)
            else:
                self._current = self._next.result()
            self._next = None
        if self._current is not None and not self._loader.is_small_read(self._current.window.work):
            self.start()
