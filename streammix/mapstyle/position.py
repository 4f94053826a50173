"""A `FixedCountSampler`'s position as plain data, and how it moves to another number of ranks.

An epoch of 48 samples at 2 a batch has 12 steps on 2 ranks. After 3 of them, 12 samples are drawn and 18 batches are
left. On 3 ranks the epoch has 8 steps, and those 18 batches are the last 6. So the run goes on at step 2, from
`Base(epoch=0, step=2, steps=3, drawn=(12,))`.

States hold these structs, so their fields' names must stay as they are.
"""

import msgspec
from msgspec.structs import replace

from streammix.integers import Count, Positive


class Base(msgspec.Struct, frozen=True):
    """Where the number of ranks last changed. Draws are counted from there."""

    epoch: Count = 0
    step: Count = 0  # within that epoch, on the new ranks
    steps: Count = 0  # of the whole run, which is what a Schedule counts
    drawn: tuple[Count, ...] = ()  # from each source, by all ranks

    def drawn_from(self, which: int) -> int:
        if not self.drawn:
            return 0
        return self.drawn[which]


class Position(msgspec.Struct, frozen=True):
    epoch: Count = 0
    step: Count = 0  # within the epoch
    entropy: Count | None = None  # seeds what torch samplers draw from the global generators
    last_batch: Count | None = None  # a checksum of the batch before this step, if a torch sampler had a part in it
    base: Base | None = None

    def since_base(self, length: int) -> tuple[Base, int]:
        """The base, and the steps since then. `length` is that of an epoch."""
        base = self.base or Base()
        return base, (self.epoch - base.epoch) * length + self.step - base.step

    def start_of(self, epoch: int) -> "Position":
        """An epoch that began on other ranks is served as if the run had always had these."""
        base = self.base
        if base and (epoch, 0) < (base.epoch, base.step):
            base = None
        return Position(epoch, entropy=self.entropy, base=base)


class Setup(msgspec.Struct, frozen=True):
    """What the order depends on."""

    seed: int
    world_size: Positive
    sources: list[str]
    epoch_length: Positive


class SamplerState(msgspec.Struct, frozen=True):
    setup: Setup
    drawn: list[int]  # by one rank since the base. They tell a change of the past counts from one of the future's.
    ranks: list[int]  # of the sampler that saved it, and of its torch samplers
    position: Position

    def moved_to(self, world_size: int, length: int) -> Position:
        """What is left of the epoch keeps its number of samples, as far as whole steps allow."""
        position = self.position
        old = self.setup
        base, steps = position.since_base(old.epoch_length)
        step = 0
        if position.step:
            steps_left = (old.epoch_length - position.step) * old.world_size // world_size
            step = max(0, length - steps_left)
        drawn = tuple(base.drawn_from(which) + own * old.world_size for which, own in enumerate(self.drawn))
        return replace(position, step=step, base=Base(position.epoch, step, base.steps + steps, drawn))
