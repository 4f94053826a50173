"""One client's lane, as the pieces of a tar."""

from collections.abc import Generator

from streammix.plan.blueprint import Topology
from streammix.readers.crew import Crew
from streammix.run.lane import Supply
from streammix.run.run import Run
from streammix.service.protocol import CursorWriter, Position, Start
from streammix.service.wire import Pieces, write_batch

Written = tuple[Pieces, dict[str, int]]  # a batch, and its count from each source


def outlet(supply: Supply, start: Start, crew: Crew) -> tuple[Run, Generator[Written, None, None]]:
    """Nothing is done before the first batch is asked for, so that all of it can be done on a thread."""
    run = Run(supply, start.state, Topology(0, start.state.lanes))

    def batches() -> Generator[Written, None, None]:
        cursors = CursorWriter(start)
        for samples, number, _, drawn, _ in run.batches(crew=crew):
            with crew.turn:  # so that the event loop has only one rival for the interpreter
                cursor = cursors.at(Position(number + start.state.lanes, drawn.cursors))
                pieces = write_batch(number, drawn._replace(samples=samples), cursor)
            yield pieces, {name: len(group) for name, group in samples.items()}

    return run, batches()
