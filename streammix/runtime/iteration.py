"""Which batches each `iter()` of a `Loader` serves: an epoch, an until="once" pass, or the rest of one."""

import math
from collections.abc import Generator, Iterator
from typing import Any

from streammix.checkpoint.skipping import skipped_by_arithmetic
from streammix.checkpoint.state import State
from streammix.errors import ConfigError
from streammix.runtime.batch_stream import length_of
from streammix.runtime.position import Position
from streammix.runtime.rank_checks import RankChecks
from streammix.runtime.receiver import Receiver


class Iterations:
    def __init__(self, position: Position, receiver: Receiver, keeps_workers: bool) -> None:
        self.finishes_epoch = False  # the next iteration serves only the rest of one
        self._position = position
        self._receiver = receiver
        self._keeps_workers = keeps_workers
        self._is_iterating = False
        self._skipped = 0  # batches, in all. Those of an iteration that is under way count towards its end.
        self._peeked = 0  # batches that will be served again, since the last state, seek or reset
        self._was_to_finish_epoch = False  # `finishes_epoch` as the last iteration found it
        self._has_failed = False  # the last iteration ended with an error, so the next is a retry

    def note_placed(self, finishes_epoch: bool) -> None:
        """Call it when a loaded state, `seek` or `reset` has moved the loader."""
        self.finishes_epoch = finishes_epoch
        self._peeked = 0
        self._has_failed = False

    def batches(self, checks: RankChecks) -> Iterator[Any]:
        self._go_to_start_of_step()
        self._has_failed = False
        done = 0
        if self.finishes_epoch:
            done = self._position.run.state().epoch_step
        self._was_to_finish_epoch = self.finishes_epoch
        self.finishes_epoch = False
        self._is_iterating = True
        try:
            if self._is_one_pass:
                yield from self._one_pass(done, checks)
            else:
                yield from self._one_epoch(done, checks)
        except Exception:
            self._has_failed = True
            raise
        finally:
            self._is_iterating = False

    def skip(self, batches: int) -> None:
        if not self._is_iterating:
            self._go_to_start_of_step()
        if self._is_one_pass:
            self._skip_in_pass(batches)
        else:
            self._skip(batches)
        self._skipped += batches
        self.finishes_epoch = True

    @property
    def _is_one_pass(self) -> bool:
        return self._position.plan.until == "once"

    def _go_to_start_of_step(self) -> None:
        """A loop counts its optimizer steps from its first batch, so they must be the loader's.

        Batches that are too few for one step were only looked at, and are served again.
        """
        if self._is_one_pass or self._has_failed:
            return
        run = self._position.run
        state = run.state()
        begun = state.clock.begun(state.batch) // state.world_size
        if not begun or not run.steps:  # a state may have been saved within a step
            return
        if run.steps > begun or self._peeked + run.steps >= state.accumulation_steps:
            raise ConfigError(
                f"A loop over the loader must begin with an optimizer step, but the last one was left after {begun} "
                f"of a step's {state.accumulation_steps} batches. Leave loops only between steps, or keep one "
                "iterator. After a look at some batches, call loader.reset() or load the state again."
            )
        self._peeked += run.steps
        self._receiver.close()
        self._position.start_over()
        self.finishes_epoch = self._was_to_finish_epoch

    def _skip_in_pass(self, batches: int) -> None:
        """They are those that the iteration under way, or else the next one, would have served."""
        state = self._position.run.state()
        if state.epoch_step and (self._is_iterating or self.finishes_epoch):
            has_skipped = self._skip(min(batches, _batches_left(state)))
            if has_skipped or self._is_iterating or not state.is_of_another_epoch(self._position.named_epoch):
                return
        self._skip(min(batches, _batches_left(self._begin_pass())))

    def _skip(self, batches: float) -> bool:
        """Returns whether there was any."""
        if not batches:
            return False
        later = skipped_by_arithmetic(self._position.run.state(), int(batches))
        if later is None:
            return self._receiver.discard(int(batches)) > 0
        self._position.go_to(later)
        self._receiver.close()
        return True

    def _one_epoch(self, done: int, checks: RankChecks) -> Iterator[Any]:
        position = self._position
        if not done:
            position.run.begin_epoch()
        if not self._keeps_workers:
            self._receiver.close()  # those of an epoch that was left early
        yield from self._next_batches(length_of(position.plan, position.topology) - done, checks)
        if not self._keeps_workers:
            self._receiver.close()

    def _one_pass(self, done: int, checks: RankChecks) -> Iterator[Any]:
        """The rest of a loaded pass, or else a whole one."""
        begins_pass = not done
        if done:
            loaded = self._position.run.state()
            has_served = yield from self._next_batches(_batches_left(loaded), checks)
            begins_pass = not has_served and loaded.is_of_another_epoch(self._position.named_epoch)
        if begins_pass:
            yield from self._next_batches(_batches_left(self._begin_pass()), checks)
        self._receiver.close()

    def _begin_pass(self) -> State:
        self._receiver.close()
        self._position.go_to_next_pass()
        return self._position.run.state()

    def _next_batches(self, most: float, checks: RankChecks) -> Generator[Any, None, bool]:
        """Returns whether there was any."""
        has_served = False
        while most > 0:
            checks.note_batch()
            message = self._receiver.next_message()
            if message is None:
                break
            skipped_before = self._skipped
            if not message.is_empty:
                has_served = True
                yield message.batch
            del message  # or the batch would outlive its use
            skipped = self._skipped - skipped_before
            most -= 1 + skipped
            if skipped and (most > 0 or self._is_one_pass):  # this iteration finishes the epoch itself
                self.finishes_epoch = False
        return has_served


def _batches_left(state: State) -> float:
    """Of an until="once" pass."""
    if state.is_open_ended:
        return math.inf
    return state.epoch_length - state.epoch_step
