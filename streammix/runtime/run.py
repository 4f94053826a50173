"""A run: the batches that follow a state, and the state that follows each batch. All else is an adapter to it."""

from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from streammix.batching.collator import Collator
from streammix.batching.layouts import Layouts
from streammix.checkpoint.state import State
from streammix.errors import StreamMixError
from streammix.media.batch_allocator import BatchAllocator
from streammix.mixing.live_weights import WeightChange
from streammix.order.assignment import Cursor
from streammix.order.permutations import derive
from streammix.plan import Topology
from streammix.readers.thread_pools import ThreadPools
from streammix.runtime.handover import room_for
from streammix.runtime.lane import Lane, LaneFactory, RawBatch, ReweightableLane
from streammix.runtime.weight_mailbox import WeightMailbox
from streammix.storage.arena import keep_freed_batches


class BatchMessage(NamedTuple):
    """Cursors travel with their batch, so a state tells what the trainer has received, not what was prefetched."""

    batch: Any
    number: int
    lane: int
    drawn: RawBatch  # without its samples
    layouts: Layouts

    @property
    def is_empty(self) -> bool:
        """A lane that is running out may have nothing at some step."""
        return not self.drawn.names


class _Progress(NamedTuple):
    """Replaced as a whole, so that a signal handler that saves the state never sees half a step."""

    steps: int
    epoch_step: int
    cursors: dict[int, dict[str, Cursor]]


class Run:
    """Workers get a copy and call `batches`; whoever receives their parcels calls `advance` on the original.

    Args:
        lead: for a run that can be steered, the most steps by which its batches are made before they are received.
    """

    def __init__(
        self,
        lane_factory: LaneFactory,
        state: State,
        topology: Topology,
        collator: Collator | None = None,
        lead: int | None = None,
    ) -> None:
        self.topology, self._lead = topology, lead or 0
        self._mailbox = None if lead is None else WeightMailbox(len(state.sources), lead + topology.workers)
        self._lane_factory, self._origin, self._collator = lane_factory, state, collator
        self._progress = _Progress(0, state.epoch_step, {})
        self._lanes: dict[int, Lane] = {}
        self._cancelled = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lanes": {}}

    @property
    def steps(self) -> int:
        """That were received since it was made."""
        return self._progress.steps

    def batches(self, worker: int = 0, thread_pools: ThreadPools | None = None) -> Generator[BatchMessage, None, None]:
        """Every `workers`th of this rank's batches, from `worker` steps after the state on."""
        state, (rank, world_size, workers) = self.state(), self.topology
        first, stride = state.batch + worker * world_size + rank, world_size * workers
        keep_freed_batches()
        with ExitStack() as stack:
            thread_pools, lanes = thread_pools or stack.enter_context(ThreadPools()), {}
            for batch in range(first, first + state.lanes, stride):
                opened = self._lane_factory.open(replace(state, batch=batch), thread_pools)
                lanes[batch % state.lanes] = stack.enter_context(closing(opened))
            self._lanes = lanes
            stack.callback(setattr, self, "_lanes", {})
            allocator = BatchAllocator(room_for)
            last: dict[int, RawBatch] = {}  # of the lanes that have ended
            for batch in count(first, stride):
                if self._cancelled:
                    raise CancelledError
                if len(last) == len(lanes):
                    return
                step = state.step + (batch - state.batch) // world_size
                for change in self._mailbox.due(range(step - workers + 1, step + 1)) if self._mailbox else ():
                    for steered in lanes.values():
                        cast(ReweightableLane, steered).steer(change, state)
                if (lane := batch % state.lanes) not in last:
                    with allocator.for_batch() if self._collator and self._collator.is_ours else nullcontext():
                        message = self._message(lanes[lane].draw(), batch)
                    last |= {lane: message.drawn._replace(names={}, skips=[])} if message.drawn.ended else {}
                else:  # the other workers' batches must keep their turns
                    message = self._message(last[lane], batch)
                yield message
                del message

    def advance(self, message: BatchMessage) -> None:
        origin, (_, epoch_step, cursors) = self._origin, self._progress
        steps = (message.number - origin.batch) // origin.world_size + 1
        self._progress = _Progress(
            steps, epoch_step + (not message.is_empty), cursors | {message.lane: message.drawn.cursors}
        )

    def steer(self, shares: tuple[int, ...]) -> int:
        """Returns the step from which they hold."""
        origin, now = self._origin, self._origin.step + self._progress.steps
        change = WeightChange(now + self._lead, shares)
        live_weights = origin.live_weights or self._lane_factory.plan.live_weights(change.step, origin)
        self._origin = replace(origin, live_weights=live_weights.then(change, now))
        cast(WeightMailbox, self._mailbox).post(change)
        return change.step

    def begin_epoch(self) -> None:
        self._progress = self._progress._replace(epoch_step=0)

    def state(self) -> State:
        origin, (steps, epoch_step, cursors) = self._origin, self._progress
        if epoch_step == origin.epoch_length and self._lane_factory.plan.until != "once":
            epoch_step = 0
        return replace(
            origin.moved(cursors),
            step=origin.step + steps,
            batch=origin.batch + steps * origin.world_size,
            epoch_step=epoch_step,
        )

    def recover_cursors(self) -> None:
        """Replay, here, the lanes that were resumed without a cursor and have not reported one yet."""
        state = self.state()
        for lane in state.lanes_of(self.topology.rank):
            if lost := [name for name, source in state.sources.items() if lane not in source.cursors]:
                before = replace(state, batch=state.first_batch(lane) - state.lanes)
                with (
                    ThreadPools() as thread_pools,
                    closing(self._lane_factory.open(before, thread_pools)) as opened,
                    suppress(StreamMixError),
                ):
                    cursors = opened.draw().cursors
                    for name in lost:
                        self._origin.sources[name].cursors[lane] = cursors[name]

    def cancel(self) -> None:
        """From any thread. A batch in the making is given up at its next read, and must not be used."""
        self._cancelled = True
        for lane in self._lanes.values():
            lane.close()

    def _message(self, drawn: RawBatch, number: int) -> BatchMessage:
        lane, seed = number % self._origin.lanes, partial(derive, self._origin.seed, "collate", number)
        batch, layouts = self._collator(drawn, seed) if self._collator and drawn.samples else (drawn.samples, {})
        return BatchMessage(batch, number, lane, drawn._replace(samples={}), layouts)
