"""Take a `Loader`'s batches from its workers, and move its position past each."""

import time
from collections.abc import Mapping
from typing import Any

from streammix.runtime.batch_stream import Job
from streammix.runtime.pass_end import PassEnd, Verdict
from streammix.runtime.position import Position
from streammix.runtime.run import BatchMessage
from streammix.runtime.stats import Stats
from streammix.runtime.workers import Workers


class Receiver:
    """The workers start with the first batch that is asked for, from where the position then stands."""

    def __init__(self, job: Job, position: Position, options: Mapping[str, Any], wait_seconds: float) -> None:
        self.stats = Stats(position.plan.sources)
        self._job = job
        self._position = position
        self._options = options
        self._wait_seconds = wait_seconds
        self._workers: Workers | None = None
        self._pass_end: PassEnd | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None, "_pass_end": None}

    def close(self) -> None:
        workers, self._workers = self._workers, None
        self.stats.close_lanes()
        if workers:
            workers.close()

    def next_message(self) -> BatchMessage | None:
        """None once the pass has ended."""
        began = time.perf_counter()
        message = self._receive()
        if message is not None:
            self._position.whole_state.post()
            self.stats.waited += time.perf_counter() - began
        return message

    def discard(self, batches: int) -> int:
        """Go past so many batches, which are not collated. Returns how many there were."""
        run = self._position.run
        step = run.step
        epoch_step = run.epoch_step
        run.leave_uncollated(batches)
        try:
            while run.epoch_step - epoch_step < batches:
                if self._receive() is None:
                    break
        finally:
            run.leave_uncollated(0)
            if run.step > step:
                self._position.whole_state.post()
        return run.epoch_step - epoch_step

    def _receive(self) -> BatchMessage | None:
        run = self._position.run
        try:
            message = (self._workers or self._start_workers()).receive()
            if message is not None and self._pass_end:
                message = self._judged(message, self._pass_end)
            if message is None:
                return None
            self._job.layouts.check(message.layouts)
        except BaseException:
            self.close()  # the position still stands after the last good batch
            raise
        run.advance(message)
        self._position.whole_state.note(message)
        self.stats.note(message.lane, message.raw)
        return message

    def _start_workers(self) -> Workers:
        position = self._position
        position.settle()
        self._pass_end = None
        if position.run.state().pads_until_all_end:
            self._pass_end = PassEnd(position.run, position.whole_state.counterparts(), self._wait_seconds)
        self._workers = Workers(position.run, self._options)
        return self._workers

    def _judged(self, message: BatchMessage, pass_end: PassEnd) -> BatchMessage | None:
        verdict = pass_end.judge(message)
        if verdict is Verdict.END:
            self.close()
            return None
        if verdict is Verdict.DROP:
            return message.emptied()
        return message
