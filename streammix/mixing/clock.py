"""Which batches make up each of the steps that a `Schedule` and live weights count.

Batches are numbered over all ranks. On 2 ranks a step is 2 batches. Under `global_batch_size=64`, with batches of 8,
it is 8 batches on any number of ranks, so step 3 is batches 24 to 31.
"""

from typing import NamedTuple

from streammix.integers import Positive, Signed


class StepClock(NamedTuple):
    batches: Positive  # in a step, over all ranks
    offset: Signed = 0  # not 0 once the number of batches in a step has changed

    def step_of(self, batch: int) -> int:
        return (batch - self.offset) // self.batches

    def first_batch(self, step: int) -> int:
        return step * self.batches + self.offset

    def begun(self, batch: int) -> int:
        """The batches of its step that come before this one."""
        return (batch - self.offset) % self.batches

    def steps_begun(self, batch: int) -> int:
        """Before this batch. It is also the first step that is wholly to come."""
        return self.step_of(batch + self.batches - 1)
