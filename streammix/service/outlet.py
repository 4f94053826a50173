"""One client's lane, as the pieces of a tar. Its batches are made on a thread, so that the server stays responsive."""

from concurrent.futures import CancelledError

from streammix.mix import Mix
from streammix.readers.crew import Crew
from streammix.run.lane import Lane
from streammix.service.protocol import CursorWriter, Position, Start
from streammix.service.wire import Pieces, write_batch


class Outlet:
    def __init__(self, mix: Mix, start: Start, crew: Crew) -> None:
        self._mix, self._start, self._crew = mix, start, crew
        self._batch = start.state.batch
        self._opened: tuple[Lane, CursorWriter] | None = None
        self._closed = False

    def next_batch(self) -> tuple[Pieces, dict[str, int]]:
        """Its pieces, and its count from each source."""
        start = self._start
        if self._opened is None:
            self._opened = self._mix._open_lane(start.state, start.lane, self._crew), CursorWriter(start)
        lane, cursors = self._opened
        if self._closed:  # while the lane was being opened
            lane.close()
            raise CancelledError
        drawn, batch = lane.draw(), self._batch
        self._batch += start.state.lanes
        # In turns, so that the event loop has only one rival for the interpreter.
        with self._crew.turn:
            pieces = write_batch(batch, drawn, cursors.at(Position(self._batch, drawn.cursors)))
        return pieces, {name: len(samples) for name, samples in drawn.samples.items()}

    def close(self) -> None:
        """From any thread. A batch in the making is given up at its next read, and must not be used."""
        self._closed = True
        if self._opened:
            self._opened[0].close()
