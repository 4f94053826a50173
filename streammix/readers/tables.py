"""Read a lane's windows where some are of frozen tables, which hold the shards as they were before a change."""

from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from streammix.checkpoint.listing import frozen_table
from streammix.order.work import Window
from streammix.readers.reader import Chunk, Data, LaneContext, Reader


def open_reader(data: Data, lane: LaneContext, windows: Iterator[Window]) -> Reader:
    if lane.state.has_frozen_work:
        return _TableByTable(data, lane, windows)
    return data.named_from(lane.state.root).open(lane, windows)


class _TableByTable(Reader):
    """Opens a reader for each run of windows that are of one table."""

    def __init__(self, data: Data, lane: LaneContext, windows: Iterator[Window]) -> None:
        self._data = data
        self._lane = lane
        self._runs = groupby(windows, lambda window: window.work.table)
        self._fetched_before = 0
        self._retries_before = 0
        self._is_closed = False
        self._reader = self._open_next()

    def start(self) -> None:
        if self._reader is not None:
            self._reader.start()

    def close(self) -> None:
        self._is_closed = True
        reader = self._reader
        if reader is not None:
            reader.close()

    def read(self, most: int) -> Chunk | None:
        while self._reader is not None and not self._is_closed:
            reader = self._reader
            chunk = reader.read(most)
            self.fetched = self._fetched_before + reader.fetched
            self.retries = self._retries_before + reader.retries
            if chunk is not None:
                return chunk
            reader.close()
            self._fetched_before = self.fetched
            self._retries_before = self.retries
            self._reader = self._open_next()
        return None

    def _open_next(self) -> Reader | None:
        number, windows = next(self._runs, (0, None))
        if windows is None:
            return None
        data = self._data
        lane = self._lane
        if number:
            table = frozen_table(lane.tables, number)
            data = data.frozen(table)
            lane = lane._replace(state=replace(lane.state, layout=table.layout))
        return data.named_from(lane.state.root).open(lane, windows)
