"""What a run needs of a lane: the maker of every `lanes`th batch, here or in a service."""

from typing import Protocol

from streammix.batching.raw_batch import RawBatch
from streammix.checkpoint.state import State
from streammix.mixing.live_weights import WeightChange
from streammix.plan import MixPlan, Topology
from streammix.readers.thread_pools import ThreadPools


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

    def plan_on(self, topology: Topology) -> MixPlan:
        """The plan of a run that begins without a state. On many lanes, more sources may need counting."""

    def on_present_data(self, plan: MixPlan, saved: State) -> State:
        """The state as if it had been saved on the data as it is now, or a `StateError`."""

    def with_tables(self, state: State) -> State:
        """With the tables by which a resume tells which shards have changed."""

    def open(self, state: State, thread_pools: ThreadPools) -> Lane:
        """The lane that holds `state.batch`, from there on."""

    def stage_names(self) -> list[list[str]]:
        """By source. They are equal on all ranks."""

    @property
    def signature(self) -> str:
        """Differs for mixes whose functions differ. It may differ between ranks too."""
