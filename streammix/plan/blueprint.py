"""A mix as plain data, from which a run's state is started or carried over to other lanes and counts."""

import warnings
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streammix.errors import ConfigError, StateError
from streammix.plan.deal import MOST_LANES, Cursor, Deal, Itinerary
from streammix.plan.layout import Facts, budgets, layout_for, window_for
from streammix.plan.quota import Quota, spans_from
from streammix.plan.recipe import Recipe
from streammix.plan.state import SourceState, State

# These keep the fresh passes of different epochs, and of different steps, apart.
_PASSES_PER_EPOCH, _PASSES_PER_STEP = 2**32, 2**24
_LAST_STEP = 2**32


class Topology(NamedTuple):
    rank: int = 0
    world_size: int = 1
    workers: int = 1  # on each rank; the trainer's own process counts as one


class Blueprint(msgspec.Struct, frozen=True, omit_defaults=True):
    sources: dict[str, Facts]
    recipe: Recipe
    seed: int
    buffer: int
    lanes: int | None
    steps_per_epoch: int | None
    until: str
    pad: bool = True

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
        for name, facts in self.sources.items():
            if facts.bare and lanes > 1:
                raise ConfigError(
                    f"{name!r} is a plain iterable, and {lanes} lanes might each serve all of it. Wrap it in "
                    "Stream(source, split=True) to have its items dealt out, or in Stream(source, split=False) if it "
                    "already splits itself among ranks and workers."
                )
            if facts.kind == "private" and lanes > least:
                raise ConfigError(
                    f"{name!r} splits itself by worker, so each worker can run only one lane of it, not "
                    f"{lanes // least}. Leave lanes= out, or use Stream(..., split=True)."
                )
        return lanes

    def epoch_length(self, topology: Topology) -> int:
        """0 where it is not known."""
        if self.steps_per_epoch or not self.pad:
            return self.steps_per_epoch or 0
        samples = {name: facts.samples for name, facts in self.sources.items()}
        lanes = self.lanes or topology.world_size * topology.workers
        return self.recipe.epoch_length(samples, topology.world_size, self.until, lanes)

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

    def again(self, before: State, topology: Topology) -> State:
        """The start of another until="once" pass, which pads as the one before it did."""
        state = self.start(topology)
        for name, source in state.sources.items():
            state.sources[name] = replace(source, deal=replace(source.deal, repeats=before.sources[name].deal.repeats))
        return state

    @property
    def computable(self) -> bool:
        return all(facts.computable for facts in self.sources.values())

    def _at(self, topology: Topology, step: int, first_pass: int) -> State:
        world_size, lanes = topology.world_size, self.lane_count(topology)
        state = State(self.seed, step, step * world_size, world_size, lanes, {}, 0, self.epoch_length(topology))
        for name, budget in budgets(self.buffer, self.recipe, self.sources).items():
            if self.sources[name].computable:
                state.sources[name] = self._fresh(name, budget, replace(state, step=0, batch=0))
            else:
                state.sources[name] = self._fresh(name, budget, state, first_pass)
        return self._for_rank(state, topology.rank)

    def resume(self, saved: State, topology: Topology) -> State:
        """This rank's state, going on from `saved` on this topology and with this recipe."""
        self.check_fit(saved)
        state = replace(saved, world_size=topology.world_size, lanes=self.lane_count(topology), sources={})
        # Pinned lanes promise the same batches on any world size, though it moves the schedule's batch numbers.
        world_size = saved.world_size if self.lanes else topology.world_size
        changed = saved.sources.keys() != self.sources.keys() or any(
            spans_from(source.deal.spans, saved.batch) != self.recipe.spans(name, saved.step, saved.batch, world_size)
            for name, source in saved.sources.items()
        )
        for name, budget in budgets(self.buffer, self.recipe, self.sources).items():
            if name in saved.sources:
                state.sources[name] = self._carry_over(name, budget, saved, state, changed)
            else:
                state.sources[name] = self._fresh(name, budget, state)
        length = self.epoch_length(topology)
        done = saved.epoch_step
        if not self.pad:
            return self._for_rank(state, topology.rank)
        if done and not self.steps_per_epoch and length != saved.epoch_length:
            done = max(0, length - (saved.epoch_length - done) * saved.world_size // topology.world_size)
        if self.until == "once" and done:
            done = self._once_done(saved, state, length)
        return self._for_rank(
            replace(state, epoch_step=done if done < length else 0, epoch_length=length), topology.rank
        )

    def _once_done(self, saved: State, state: State, length: int) -> int:
        if (saved.world_size, saved.lanes, saved.epoch_length) != (state.world_size, state.lanes, length):
            raise StateError('An until="once" pass resumes only on the same ranks, workers and counts. Start it anew.')
        return saved.epoch_step

    def check_fit(self, saved: State) -> None:
        if saved.seed != self.seed:
            raise StateError(f"The state was saved with seed={saved.seed}, but this mix has seed={self.seed}.")
        if saved.ends == self.pad:
            raise StateError(f"The state was saved with pad={not saved.ends}, but this mix has pad={self.pad}.")
        if not saved.sources.keys() & self.sources.keys():
            raise StateError(
                f"The state has the sources {list(saved.sources)}, but this mix has {list(self.sources)}. "
                "Keep the names of the sources that should go on."
            )
        for name in saved.sources.keys() & self.sources.keys():
            source, facts = saved.sources[name], self.sources[name]
            layout = source.layout
            if layout.kind == "uncounted":
                units = -(-facts.size // layout.block) if layout.block else facts.shards
            else:
                units = max(1, facts.samples)
            if (source.fingerprint, layout.kind, layout.units) != (facts.fingerprint, facts.kind, units):
                raise StateError(
                    f"{name!r} is not the data that the state was saved on: it was {source.fingerprint}, and is "
                    f"{facts.fingerprint}. Restore the data, or give the source a new name to start it afresh."
                )

    def needs_all_ranks(self, state: State) -> list[str]:
        """The sources whose place on another rank cannot be computed from the step."""
        return [name for name, source in state.sources.items() if not self._computable(name, source)]

    def _computable(self, name: str, source: SourceState) -> bool:
        return self.sources[name].computable and not any(cursor.dropped for cursor in source.cursors.values())

    def _fresh(self, name: str, budget: int, state: State, first_pass: int = 0) -> SourceState:
        facts = self.sources[name]
        layout = layout_for(facts, budget, state.lanes)
        spans = self.recipe.spans(name, state.step, state.batch, state.world_size)
        deal = Deal(state.lanes, budget, window_for(facts, layout, budget), spans, next_pass=first_pass)
        repeats = self.until == "once" and self.pad and not facts.computable
        deal = replace(deal, rounds=None if self.pad else 1, repeats=repeats, passes_left_out=first_pass)
        return SourceState(facts.fingerprint, layout, deal, {})

    def _carry_over(self, name: str, budget: int, saved: State, state: State, changed: bool) -> SourceState:
        old, facts = saved.sources[name], self.sources[name]
        spans = self.recipe.spans(name, state.step, state.batch, state.world_size)
        same_lanes = saved.lanes == state.lanes
        if facts.kind == "private" and (saved.world_size, saved.lanes) != (state.world_size, state.lanes):
            raise StateError(
                f"{name!r} splits itself, so it cannot move from {saved.lanes} lane(s) on {saved.world_size} rank(s) "
                f"to {state.lanes} on {state.world_size}. Resume on as many ranks and workers as before, or give it a "
                "new name to start it afresh."
            )
        if not same_lanes or (changed and facts.kind in ("counted", "uncounted")):
            cursors = self._cursors(name, old, range(saved.lanes), saved.batch)
            # That the other lanes have drawn nothing may complete this rank's cursors, but it does not complete theirs.
            known_to_all = facts.computable or len(old.cursors) == saved.lanes or not self._has_drawn(old, saved.batch)
            if len(cursors) == saved.lanes and (known_to_all or not same_lanes):
                pool, next_pass = Itinerary(old.layout, old.deal).leftovers(cursors)
                window = window_for(facts, old.layout, budget)
                rounds, left_out = None if self.pad else len(pool), old.deal.passes_left_out
                deal = Deal(
                    state.lanes, budget, window, spans, None, next_pass, pool, rounds, old.deal.repeats, left_out
                )
                return replace(old, deal=deal, cursors={})
            # Ranks whose `map` has dropped nothing deal again, so this one may not quietly keep the old deal.
            if not same_lanes or facts.computable:
                raise StateError(
                    f"To go on with other ranks, workers or counts, {name!r} needs the cursors of all {saved.lanes} "
                    f"lanes, but the state has {len(cursors)}. Pass a list of every rank's state, or save with "
                    "Loader(gather_state=True), or resume as the run was."
                )
        if spans == spans_from(old.deal.spans, state.batch):
            return old
        history = tuple(span for span in old.deal.spans if span.batch < state.batch)
        return replace(old, deal=replace(old.deal, spans=history + spans, planned=old.deal.planned or old.deal.spans))

    @staticmethod
    def _has_drawn(source: SourceState, batch: int) -> bool:
        return bool(Quota(source.deal.spans, source.deal.lanes).total(batch))

    def _cursors(self, name: str, source: SourceState, lanes: range, batch: int) -> dict[int, Cursor]:
        """The cursors of these lanes that are stored or can be computed."""
        cursors = {lane: source.cursors[lane] for lane in lanes if lane in source.cursors}
        if len(cursors) < len(lanes):
            quota, itinerary = Quota(source.deal.spans, source.deal.lanes), Itinerary(source.layout, source.deal)
            computable = self._computable(name, source)
            for lane in lanes:
                if lane not in cursors and (not (drawn := int(quota.lane_total(lane, batch))) or computable):
                    cursors[lane] = itinerary.seek(lane, drawn)
        return cursors

    def _for_rank(self, state: State, rank: int) -> State:
        lanes = state.lanes_of(rank)
        sources = {
            name: replace(source, cursors=self._cursors(name, source, lanes, state.batch))
            for name, source in state.sources.items()
        }
        if lost := [name for name, source in sources.items() if len(source.cursors) < len(lanes)]:
            if not self.pad:
                raise StateError(
                    f"The state lacks rank {rank}'s cursors for {lost}, and with pad=False the step does not tell how "
                    "far that rank was. Load each rank's own state, or a list of every rank's."
                )
            warnings.warn(
                f"The state lacks rank {rank}'s cursors for {lost}, so it replays them from their start, which can "
                "take long. Save with Loader(gather_state=True), or load each rank's own state.",
                stacklevel=2,
            )
        return replace(state, sources=sources)
