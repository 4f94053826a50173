"""What a run needs of a lane: the maker of every `lanes`th batch, here or in a service."""

from typing import Any, NamedTuple, Protocol

from streammix.checkpoint.state import State
from streammix.mixing.live_weights import WeightChange
from streammix.order.cursor import Cursor
from streammix.plan import MixPlan
from streammix.readers.thread_pools import ThreadPools
from streammix.stages.ledger import Skip, Tally

Names = tuple[list[str | None], list[Any]]  # the urls and the keys of one source's samples


class RawBatch(NamedTuple):
    """A batch before collation. All its dicts are by source."""

    samples: dict[str, list[Any]]  # in source order, without the sources whose count is 0
    cursors: dict[str, Cursor]  # of every source, after this batch
    tallies: dict[str, Tally]  # since the lane was opened
    names: dict[str, Names]
    skips: list[Skip]  # since the batch before
    ended: bool = False  # the lane has no more batches


class Lane(Protocol):
    def draw(self) -> RawBatch: ...

    def close(self) -> None: ...


class ReweightableLane(Lane, Protocol):
    def change_weights(self, change: WeightChange, batch_offset: int) -> None: ...


class LaneFactory(Protocol):
    @property
    def plan(self) -> MixPlan: ...

    def plan_for(self, saved: State) -> MixPlan:
        """The plan under a saved state's choice of what is counted, and of how a pass ends."""

    def open(self, state: State, thread_pools: ThreadPools) -> Lane:
        """The lane that holds `state.batch`, from there on."""

    def stage_names(self) -> list[list[str]]:
        """By source. They are equal on all ranks."""

    def signature(self) -> str:
        """Differs for mixes whose functions differ. It may differ between ranks too."""
