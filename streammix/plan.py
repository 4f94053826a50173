"""A mix as plain data, from which a run's state is started."""

import operator
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from streammix.checkpoint.packed import digest
from streammix.checkpoint.remaining import known_cursors
from streammix.checkpoint.state import SourceState, State
from streammix.errors import ConfigError, StateError
from streammix.mixing.live_weights import LiveWeights
from streammix.mixing.quota import CountSpan, even_spans, spans_from
from streammix.mixing.spreading import SpreadPass, spread_pass
from streammix.mixing.weights import WeightSchedule
from streammix.order.assignment import MOST_LANES, Assignment
from streammix.order.layout import Layout, SourceInfo, budgets, layout_for, window_for

MOST_SPANS = 64  # of a schedule that a state holds
# These keep the fresh passes of different epochs, and of different steps, apart.
_PASSES_PER_EPOCH, _PASSES_PER_STEP = 2**32, 2**24
_LAST_STEP = 2**32


class Topology(NamedTuple):
    rank: int = 0
    world_size: int = 1
    workers: int = 1  # on each rank; the trainer's own process counts as one


class MixPlan(msgspec.Struct, frozen=True, omit_defaults=True):
    sources: dict[str, SourceInfo]
    weight_schedule: WeightSchedule
    seed: int
    buffer: int
    lanes: int | None
    steps_per_epoch: int | None
    until: str
    pad: bool = True  # all ranks take equal steps
    recut: tuple[str, ...] = ()  # the sources of shards whose samples each give any number of items
    pooled: dict[str, int] = {}  # the sources that have a pool, with the most items that it may hold
    # What a batch is. "counts": each source's part. "source": one source's. "key": all sources' samples of one key.
    batches: Literal["counts", "source", "key"] = "counts"
    batch_length: float = 0  # the most that samples * longest may be
    sizes: tuple[int, ...] = ()  # by source, where the recipe has only shares of steps or lengths: the most samples
    # Under until="once", pad= was left out. With `pad` the last batches are then short; without, it is for one rank.
    default_pad: bool = False

    @property
    def runs_by_totals(self) -> bool:
        """Whether a batch's counts follow from what its lane has served, and not from its number alone."""
        return self.weight_schedule.ramp or self.batches != "counts" or bool(self.batch_length)

    @property
    def marks_repeats(self) -> bool:
        """Whether samples have `__pad__`. Leaving pad= out keeps it wherever pad=True would be possible."""
        if self.until != "once":
            return False
        has_streams = any(info.kind in ("stream", "private") for info in self.sources.values())
        return self.pad or (self.default_pad and not (self.recut or self.pooled or has_streams))

    def live_weights(self, step: int, state: State) -> LiveWeights:
        """By this recipe, with the lanes' totals counted from `step` on."""
        # States hold this digest, so its keys and their order must stay as they are, whatever the fields are called.
        weight_schedule: dict[str, object] = {
            "names": self.weight_schedule.names,
            "steps": self.weight_schedule.steps,
            "shares": self.weight_schedule.shares,
        }
        if self.weight_schedule.ramp:
            weight_schedule["ramp"] = True
        terms = digest(weight_schedule, self.batches, self.batch_length)
        amounts = tuple(zip(self.weight_schedule.names, self.weight_schedule.amounts, strict=False))
        return LiveWeights(step, state.batch - state.step * state.world_size, terms, over_lanes=True, amounts=amounts)

    def lane_count(self, topology: Topology) -> int:
        least = topology.world_size * topology.workers
        lanes = self.lanes or least
        if lanes % least:
            raise ConfigError(
                f"lanes={lanes} cannot be shared by {topology.world_size} rank(s) of {topology.workers} worker(s). "
                f"Use a multiple of {least}, or change num_workers."
            )
        if lanes > MOST_LANES:
            raise ConfigError(f"A mix has at most {MOST_LANES:,} lanes, not {lanes:,}.")
        for name, info in self.sources.items():
            if info.bare and lanes > 1:
                raise ConfigError(
                    f"{name!r} is a plain iterable, and {lanes} lanes might each serve all of it. Wrap it in "
                    "Stream(source, split=True) to have its items dealt out, or in Stream(source, split=False) if it "
                    "already splits itself among ranks and workers."
                )
            if info.kind == "private" and lanes > least:
                raise ConfigError(
                    f"{name!r} splits itself by worker, so each worker can run only one lane of it, not "
                    f"{lanes // least}. Leave lanes= out, or use Stream(..., split=True)."
                )
        return lanes

    def epoch_length(self, topology: Topology) -> int:
        """0 where it is not known."""
        if self.steps_per_epoch or not self.pad:
            return self.steps_per_epoch or 0
        samples = {name: info.samples for name, info in self.sources.items()}
        lanes = self.lanes or topology.world_size * topology.workers
        if self.default_pad:
            return self._spread_pass(topology.world_size, lanes).steps
        weight_schedule = self.weight_schedule
        if self.sizes:
            weight_schedule = replace(
                weight_schedule, shares=(tuple(map(operator.mul, weight_schedule.shares[0], self.sizes)),)
            )
        return weight_schedule.epoch_length(samples, topology.world_size, self.until, lanes)

    def start(self, topology: Topology, epoch: int = 0) -> State:
        """The state at the start of `epoch`. There a source that is not computable begins a fresh pass."""
        return self._at(topology, epoch * self.epoch_length(topology), epoch * _PASSES_PER_EPOCH)

    def seek(self, topology: Topology, step: int) -> State:
        """The state at any step. There a source that is not computable begins a pass that no earlier step used."""
        if step > _LAST_STEP:
            raise ConfigError(f"seek goes to step {_LAST_STEP:,} at most, not to {step:,}.")
        if step and self.until == "once" and not self.computable:
            raise ConfigError(
                'Without a state, an until="once" pass over filtered or uncounted data cannot be entered midway. '
                "Use load_state_dict, or start it anew."
            )
        length = self.epoch_length(topology) or 1
        state = self._at(topology, step % length if self.until == "once" else step, step * _PASSES_PER_STEP)
        return replace(state, epoch_step=step % length)

    def again(self, before: State, topology: Topology, named_epoch: int | None = None) -> State:
        """The start of another until="once" pass, which pads as the one before it did."""
        state = self.start(topology)
        for name in state.sources.keys() & before.sources.keys():
            source = state.sources[name]
            state.sources[name] = replace(
                source, assignment=replace(source.assignment, repeats=before.sources[name].assignment.repeats)
            )
        return state if named_epoch is None else replace(state, named_epoch=named_epoch)

    def as_saved(self, saved: State) -> "MixPlan":
        """A pass that was saved with full batches keeps them, though pad= is left out."""
        if self.default_pad and not (saved.spread or saved.ends):
            return replace(self, pad=True, default_pad=False)
        return self

    def spans(self, name: str, state: State, world_size: int) -> tuple[CountSpan, ...]:
        """A source's counts from the state's batch on."""
        if state.spread:
            return spans_from(self._spread_pass(world_size, state.lanes).spans[name], state.batch)
        return self.weight_schedule.spans(name, state.step, state.batch, world_size)

    def _spread_pass(self, world_size: int, lanes: int) -> SpreadPass:
        samples = tuple(self.sources[name].samples for name in self.weight_schedule.names)
        return spread_pass(self.weight_schedule, samples, world_size, lanes)

    def check_ranks(self, world_size: int) -> None:
        if not self.default_pad or self.pad or world_size == 1:
            return
        if self.marks_repeats and not self.runs_by_totals:
            padding = "Pass pad=True for equal steps, with the samples counted and repeats that `__pad__` marks"
        else:
            padding = "This mix cannot be counted beforehand, so pad=True cannot fill its steps up either"
        raise ConfigError(
            f'until="once" gives its {world_size} ranks equal steps, but those are not known beforehand for a source '
            f"that is filtered, packed, pooled or uncounted, or under running totals. {padding}. Pass pad=False to "
            "have each rank end when its data does."
        )

    @property
    def computable(self) -> bool:
        return not self.runs_by_totals and all(info.computable for info in self.sources.values())

    def _at(self, topology: Topology, step: int, first_pass: int) -> State:
        world_size, lanes = topology.world_size, self.lane_count(topology)
        self.check_ranks(world_size)
        state = State(self.seed, step, step * world_size, world_size, lanes, {}, 0, self.epoch_length(topology))
        if self.default_pad and self.pad:
            state = replace(state, spread=True)
        state = replace(state, live_weights=self.live_weights(step, state)) if self.runs_by_totals else state
        for name, budget in self.budgets().items():
            if computable := self.sources[name].computable and not state.live_weights:
                source = self.fresh(name, budget, replace(state, step=0, batch=0))
            else:
                source = self.fresh(name, budget, state, first_pass)
            cursors = known_cursors(source, state.lanes_of(topology.rank), state, computable)
            state.sources[name] = replace(source, cursors=cursors)
        return state

    def check_fit(self, saved: State) -> None:
        if saved.seed != self.seed:
            raise StateError(f"The state was saved with seed={saved.seed}, but this mix has seed={self.seed}.")
        if saved.ends == self.pad or (saved.spread and self.until != "once"):
            was = "pad=False" if saved.ends else "equal steps on all ranks"
            raise StateError(f"The state was saved with {was}. Give this mix the until= and pad= that it had then.")
        if not saved.sources.keys() & self.sources.keys():
            raise StateError(
                f"The state has the sources {list(saved.sources)}, but this mix has {list(self.sources)}. "
                "Keep the names of the sources that should go on."
            )
        for name in saved.sources.keys() & self.sources.keys():
            source, info = saved.sources[name], self.sources[name]
            layout = source.layout
            if layout.kind == "uncounted":
                units = -(-info.size // layout.block) if layout.block else info.shards
            else:
                units = max(1, info.samples)
            if (source.fingerprint, layout.data_kind, layout.units) != (info.fingerprint, info.kind, units):
                raise StateError(
                    f"{name!r} is not the data that the state was saved on: it was {source.fingerprint}, and is "
                    f"{info.fingerprint}. Restore the data, or give the source a new name to start it afresh."
                )
            if source.assignment.room and name not in self.pooled:
                raise StateError(
                    f"{name!r} was saved with samples waiting in a pool. Keep its shuffle, sort_by, group_by or "
                    "whole=True, or give the source a new name to start it afresh."
                )

    def fresh(self, name: str, budget: int, state: State, first_pass: int = 0) -> SourceState:
        info = self.sources[name]
        layout = layout_for(info, budget, state.lanes, name in self.recut)
        repeats = self.until == "once" and self.pad and not info.computable
        assignment = self.assignment(name, layout, budget, state, first_pass)
        assignment = replace(assignment, rounds=None if self.pad else 1, repeats=repeats, passes_left_out=first_pass)
        return SourceState(info.fingerprint, layout, assignment, {})

    def assignment(self, name: str, layout: Layout, budget: int, state: State, next_pass: int) -> Assignment:
        """One that begins at the state's batch."""
        even, steered = even_spans(state.batch), state.live_weights and state.live_weights.since <= state.step
        spans = even if steered else self.spans(name, state, state.world_size)
        # Shares that do not rest on a long schedule let the state leave it out.
        planned = even if len(spans) > MOST_SPANS and not state.spread else None
        window = window_for(self.sources[name], layout, budget)
        return Assignment(state.lanes, budget, window, spans, planned, next_pass, room=self.room(name, budget))

    def budgets(self) -> dict[str, int]:
        """A pooled source's windows give half of its memory to its pool."""
        whole = budgets(self.buffer, self.weight_schedule, self.sources)
        return whole | {name: max(1, whole[name] // 2, 2 * self.sources[name].typical) for name in self.pooled}

    def room(self, name: str, budget: int) -> int:
        if name not in self.pooled:
            return 0
        return 2 * budget if self.sources[name].typical else max(1, self.buffer // 2 // len(self.sources))
