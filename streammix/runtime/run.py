"""A run: the batches that follow a state, and the state that follows each batch.

`Loader`, a mix under a plain DataLoader, the service and the commands all drive one of these.
"""

from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from streammix.batching.collator import Collator
from streammix.batching.layouts import Layouts
from streammix.batching.raw_batch import RawBatch
from streammix.checkpoint.state import LaneCursors, State
from streammix.errors import StreamMixError
from streammix.hashing import derive
from streammix.media.batch_allocator import BatchAllocator
from streammix.mixing.live_weights import WeightChange
from streammix.plan import Topology
from streammix.readers.thread_pools import ThreadPools
from streammix.runtime.lane import Lane, LaneFactory, ReweightableLane
from streammix.runtime.weight_mailbox import WeightMailbox
from streammix.shared_memory.handover import allocate_bytes
from streammix.shared_memory.numbers import SharedNumbers
from streammix.storage.arena import keep_freed_batches


class BatchMessage(NamedTuple):
    """Cursors travel with their batch, so a state tells what the trainer has received, not what was prefetched."""

    batch: Any
    number: int
    lane: int
    raw: RawBatch  # without its samples
    layouts: Layouts

    @property
    def is_empty(self) -> bool:
        """A lane that is running out may have nothing at some step."""
        return not self.raw.names

    def emptied(self) -> "BatchMessage":
        return self._replace(batch=None, raw=self.raw._replace(names={}), layouts={})


class _Progress(NamedTuple):
    """Replaced as a whole, so that a signal handler that saves the state never sees half a step."""

    steps: int
    epoch_step: int
    cursors: LaneCursors
    weights: str  # the history of the live weights when the last batch came


class Run:
    """Workers get a copy and call `batches`. Whoever receives their messages calls `advance` on the original.

    Args:
        state: completed for this rank.
        lead: where weights can change, the most steps by which batches are made before they are received.
    """

    def __init__(
        self,
        lane_factory: LaneFactory,
        state: State,
        topology: Topology,
        collator: Collator | None = None,
        lead: int | None = None,
    ) -> None:
        self.lane_factory = lane_factory
        self.topology = topology
        self._origin = state
        self._collator = collator
        self._lead = lead or 0
        self._mailbox: WeightMailbox | None = None
        if lead is not None:
            self._mailbox = WeightMailbox(len(state.sources), lead + topology.workers)
        self._progress = _Progress(0, state.epoch_step, {}, state.weights_history)
        self._collates_from = SharedNumbers()  # a batch's number; those before it are being skipped
        self._lanes: dict[int, Lane] = {}  # that are open in this process
        self._is_cancelled = False
        self.has_ended = False  # all the lanes that `batches` has opened have

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lanes": {}}

    @property
    def steps(self) -> int:
        """That were received since it was made."""
        return self._progress.steps

    @property
    def step(self) -> int:
        return self._origin.step + self._progress.steps

    @property
    def epoch_step(self) -> int:
        """It begins anew only at `begin_epoch`, so a skip may take it past the epoch's length."""
        return self._progress.epoch_step

    @property
    def weights_at_last_batch(self) -> str:
        return self._progress.weights

    @property
    def has_running_totals(self) -> bool:
        live_weights = self._origin.live_weights
        return live_weights is not None and self._origin.clock.first_batch(live_weights.since) < self._batch

    @property
    def _batch(self) -> int:
        """The number of rank 0's next batch."""
        return self._origin.batch + self._progress.steps * self._origin.world_size

    def batches(self, worker: int = 0, thread_pools: ThreadPools | None = None) -> Generator[BatchMessage, None, None]:
        """Every `workers`th of this rank's batches, from `worker` steps after the state on."""
        state = self.state()
        rank, world_size, workers = self.topology
        first = state.batch + worker * world_size + rank
        stride = world_size * workers
        keep_freed_batches()
        with ExitStack() as stack:
            thread_pools = thread_pools or stack.enter_context(ThreadPools())
            lanes = {}
            for batch in range(first, first + state.lanes, stride):
                lane = self.lane_factory.open(replace(state, batch=batch), thread_pools)
                lanes[batch % state.lanes] = stack.enter_context(closing(lane))
            self._lanes = lanes
            stack.callback(setattr, self, "_lanes", {})
            yield from self._batches_of(lanes, count(first, stride), state)

    def _batches_of(
        self, lanes: dict[int, Lane], numbers: "count[int]", state: State
    ) -> Generator[BatchMessage, None, None]:
        allocator = BatchAllocator(allocate_bytes)
        ended: dict[int, RawBatch] = {}  # what each such lane has to say from then on
        self.has_ended = False
        for number in numbers:
            if self._is_cancelled:
                raise CancelledError
            if self.has_ended and not state.pads_until_all_end:
                return
            self._read_mailbox(lanes, number, state)
            lane = number % state.lanes
            if lane in ended and not state.pads_until_all_end:
                message = self._message(ended[lane], number)  # empty, since other workers' batches keep their turns
            else:
                with self._allocating(allocator):
                    message = self._message(lanes[lane].draw(), number)
                if message.raw.ended:
                    ended[lane] = message.raw._replace(names={}, skips=[])
                    self.has_ended = len(ended) == len(lanes)
            yield message
            del message

    def _read_mailbox(self, lanes: dict[int, Lane], number: int, state: State) -> None:
        """Pass on the weights that were posted for the steps since this worker's last batch."""
        if self._mailbox is None:
            return
        clock = state.clock
        last_number = number - state.world_size * self.topology.workers
        for change in self._mailbox.due(range(clock.step_of(last_number) + 1, clock.step_of(number) + 1)):
            for lane in lanes.values():
                cast(ReweightableLane, lane).change_weights(change, clock.offset)

    def _allocating(self, allocator: BatchAllocator) -> AbstractContextManager[object]:
        """Images are decoded into the batch's own memory, unless a user's function collates them."""
        if self._collator and self._collator.is_ours:
            return allocator
        return nullcontext()

    def _message(self, raw: RawBatch, number: int) -> BatchMessage:
        batch: Any = raw.samples
        layouts: Layouts = {}
        if number < self._collates_from[0]:
            batch = None
        elif self._collator and raw.samples:
            batch, layouts = self._collator(raw, partial(derive, self._origin.seed, "collate", number))
        return BatchMessage(batch, number, number % self._origin.lanes, raw._replace(samples={}), layouts)

    def advance(self, message: BatchMessage) -> None:
        origin = self._origin
        before = self._progress
        is_step_of_epoch = origin.spread or not message.is_empty  # a spread pass has a fixed number of steps
        self._progress = _Progress(
            steps=(message.number - origin.batch) // origin.world_size + 1,
            epoch_step=before.epoch_step + is_step_of_epoch,
            cursors=before.cursors | {message.lane: message.raw.cursors},
            weights=origin.weights_history,
        )

    def change_weights(self, shares: tuple[int, ...]) -> int:
        """Returns the step from which they hold."""
        origin = self._origin
        clock = origin.clock
        change = WeightChange(clock.steps_begun(self._batch + self._lead * origin.world_size), shares)
        live_weights = origin.live_weights or self.lane_factory.plan.live_weights(change.step, clock.offset)
        self._origin = replace(origin, live_weights=live_weights.then(change, clock.step_of(self._batch)))
        cast(WeightMailbox, self._mailbox).post(change)
        return change.step

    def leave_uncollated(self, batches: int) -> None:
        """This rank's next so many messages will be thrown away, so they need no batch."""
        self._collates_from[0] = self._batch + batches * self._origin.world_size

    def begin_epoch(self) -> None:
        self._progress = self._progress._replace(epoch_step=0)

    def state(self) -> State:
        """This rank's own."""
        origin = self._origin
        steps, epoch_step, cursors, _ = self._progress
        if origin.epoch_length and self.lane_factory.plan.until != "once":
            epoch_step %= origin.epoch_length
        return origin.with_cursors(cursors).at_step(origin.step + steps, epoch_step)

    def recover_cursors(self) -> None:
        """Replay, here, the lanes that were resumed without a cursor and have not reported one yet."""
        state = self.state()
        for lane in state.lanes_of(self.topology.rank):
            lost = [name for name, source in state.sources.items() if lane not in source.cursors]
            if not lost:
                continue
            last_batch = replace(state, batch=state.first_batch(lane) - state.lanes)
            with (
                ThreadPools() as thread_pools,
                closing(self.lane_factory.open(last_batch, thread_pools)) as opened,
                suppress(StreamMixError),
            ):
                cursors = opened.draw().cursors
                self._origin = self._origin.with_cursors({lane: {name: cursors[name] for name in lost}})

    def cancel(self) -> None:
        """From any thread. A batch in the making is given up at its next read, and must not be used."""
        self._is_cancelled = True
        for lane in self._lanes.values():
            lane.close()
