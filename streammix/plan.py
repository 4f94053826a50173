"""A mix as plain data: all that decides its batches, apart from the stages' functions and a position."""

from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from streammix.errors import ConfigError
from streammix.hashing import digest
from streammix.mixing.clock import StepClock
from streammix.mixing.live_weights import LiveWeights
from streammix.mixing.quota import ONE, CountSpan, spans_from
from streammix.mixing.spreading import SpreadPass, spread_pass
from streammix.mixing.weights import WeightSchedule
from streammix.order.assignment import MOST_LANES
from streammix.order.fairness import MOST_UNSEEN, fairest, unseen_share
from streammix.order.layout import Layout
from streammix.order.sizing import layout_for, limited_by_files, window_budgets
from streammix.order.source_info import SourceInfo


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
    pad: bool = True  # all ranks take equal steps, whose number is known beforehand
    recut: tuple[str, ...] = ()  # the sources of shards whose samples each give any number of items
    pooled: dict[str, int] = {}  # the sources that have a pool, with the most items that it may hold
    fractions: dict[str, float] = {}  # the sources that are split, with the part of their samples that is kept
    # What a batch is. "counts": each source's part. "source": one source's. "key": all sources' samples of one key.
    batches: Literal["counts", "source", "key"] = "counts"
    batch_length: float = 0  # the most that samples * longest may be
    sizes: tuple[int, ...] = ()  # by source, where the weights are only shares of steps or lengths: the most samples
    # Under until="once", pad= was left out. With `pad` the last batches are then short; without, it is for one rank.
    default_pad: bool = False
    on_change: str = "raise"  # or "continue": what a resume does with other data than the state's
    # Under until="once", pad=True was given, but the steps are not known. `pad` is then False, since each source ends.
    pads_until_all_end: bool = False
    # Under pad=True the steps are known only as a bound, by a filter's input. See `until_all_end`.
    may_end_early: bool = False
    targets: dict[str, str] = {}  # by source, the field of `targets=`; a trainer must not shift it again
    global_batches: int = 0  # under global_batch_size, the batches of one optimizer step over all ranks
    # Of a service: what the sources that are counted only for fair passes are without, as a stored cursor may have it.
    uncounted: dict[str, SourceInfo] = {}

    @property
    def batch_size(self) -> int:
        """Of the first batches. Under `global_batch_size` all have it."""
        if self.sizes:
            return self.sizes[0]
        return sum(self.weight_schedule.shares[0]) // ONE

    @property
    def runs_by_totals(self) -> bool:
        """Whether a batch's counts follow from what its lane has served, and not from its number alone."""
        return self.weight_schedule.ramp or self.batches != "counts" or bool(self.batch_length)

    @property
    def computable(self) -> bool:
        """Whether the position at any step follows by arithmetic."""
        return not self.runs_by_totals and all(info.computable for info in self.sources.values())

    @property
    def marks_repeats(self) -> bool:
        """Whether samples have `__pad__`. Leaving pad= out keeps it wherever the samples could be counted."""
        if self.until != "once":
            return False
        return self.pad or self.pads_until_all_end or (self.default_pad and self.could_be_counted)

    @property
    def could_be_counted(self) -> bool:
        """Whether counting the stored samples would tell the most steps that a pass can take."""
        has_streams = any(info.kind in ("stream", "private") for info in self.sources.values())
        return not (self.recut or self.pooled or has_streams)

    def until_all_end(self) -> "MixPlan":
        """A plan that `may_end_early`, for ranks that can tell each other when their data has ended."""
        sources = {name: replace(info, computable=False) for name, info in self.sources.items()}
        return replace(self, sources=sources, pad=False, pads_until_all_end=True)

    def live_weights(self, since: int, offset: int) -> LiveWeights:
        """With no change yet, and the lanes' totals counted from step `since` on."""
        weights = self.weight_schedule
        # States hold this digest, so its keys and their order must stay as they are, whatever the fields are called.
        stored_form: dict[str, object] = {"names": weights.names, "steps": weights.steps, "shares": weights.shares}
        if weights.ramp:
            stored_form["ramp"] = True
        mix_digest = digest(stored_form, self.batches, self.batch_length)
        amounts = tuple(zip(weights.names, weights.amounts, strict=False))
        return LiveWeights(since, offset, mix_digest, over_lanes=True, amounts=amounts)

    def accumulation_steps(self, world_size: int) -> int:
        """Each rank's batches in a step."""
        if not self.global_batches:
            return 1
        if self.global_batches % world_size:
            raise ConfigError(
                f"global_batch_size={self.global_batches * self.batch_size} cannot be made of whole batches of "
                f"{self.batch_size} on each of {world_size} ranks. Use a multiple of {self.batch_size * world_size}, "
                "or another batch size or number of ranks."
            )
        return self.global_batches // world_size

    def spans(self, name: str, clock: StepClock, batch: int) -> tuple[CountSpan, ...]:
        """A source's scheduled counts, from `batch` on."""
        step = max(0, clock.step_of(batch))
        first_batch = min(batch, clock.first_batch(step))
        return spans_from(self.weight_schedule.spans(name, step, first_batch, clock.batches), batch)

    def lane_count(self, topology: Topology) -> int:
        workers = topology.world_size * topology.workers
        lanes = self.lanes or workers
        if lanes % workers:
            raise ConfigError(
                f"lanes={lanes} cannot be shared by {topology.world_size} rank(s) of {topology.workers} worker(s). "
                f"Use a multiple of {workers}, or change num_workers."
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
            if info.kind == "private" and lanes > workers:
                raise ConfigError(
                    f"{name!r} splits itself by worker, so each worker can run only one lane of it, not "
                    f"{lanes // workers}. Leave lanes= out, or use Stream(..., split=True)."
                )
        return lanes

    def check_ranks(self, world_size: int) -> None:
        self.accumulation_steps(world_size)
        is_for_one_rank = self.default_pad and not self.pad
        if not is_for_one_rank or world_size == 1:
            return
        raise ConfigError(
            f'until="once" gives its {world_size} ranks equal steps, but those are not known beforehand for a source '
            "that is filtered, packed, pooled or uncounted, or under running totals. Pass pad=True for equal steps, "
            "with repeats that `__pad__` marks. Pass pad=False to have each rank end when its data does."
        )

    def epoch_length(self, topology: Topology) -> int:
        """In each rank's batches. It is 0 where it is not known."""
        return self.epoch_steps(topology) * self.accumulation_steps(topology.world_size)

    def epoch_steps(self, topology: Topology) -> int:
        """The same in steps, which under `global_batch_size` are the optimizer's."""
        if self.steps_per_epoch or not self.pad:
            return self.steps_per_epoch or 0
        step_batches = self.global_batches or topology.world_size
        lanes = self.lanes or topology.world_size * topology.workers
        if self.default_pad:
            return self.spread_pass(step_batches, lanes).steps
        weights = self.weight_schedule
        if self.sizes:  # from shares of the steps to shares of the samples
            shares = tuple(share * size for share, size in zip(weights.shares[0], self.sizes, strict=True))
            weights = replace(weights, shares=(shares,))
        samples = {name: info.samples for name, info in self.sources.items()}
        if self.until != "once":  # a single pass must have steps enough for whatever the split keeps
            for name, fraction in self.fractions.items():
                samples[name] = max(1, round(samples[name] * fraction))
        return weights.epoch_length(samples, step_batches, self.until, lanes)

    def spread_pass(self, step_batches: int, lanes: int) -> SpreadPass:
        samples = tuple(self.sources[name].samples for name in self.weight_schedule.names)
        return spread_pass(self.weight_schedule, samples, step_batches, lanes)

    def window_budgets(self) -> dict[str, int]:
        """The bytes of one window, by source. A pooled source's windows give half of its memory to its pool."""
        budgets = window_budgets(self.buffer, self.weight_schedule, self.sources)
        for name in self.pooled:
            budgets[name] = max(1, budgets[name] // 2, 2 * self.sources[name].typical)
        return budgets

    def layout_of(self, name: str, budget: int, lanes: int) -> Layout:
        """For a source that begins on so many lanes. `budget` is the bytes of one window."""
        info = self.sources[name]
        return fairest(info, layout_for(info, limited_by_files(info, budget), lanes, name in self.recut), lanes)

    def unseen_shares(self, lanes: int) -> dict[str, float]:
        """By source, about how much of it a pass's worth of steps leaves unseen in a run that begins on these lanes."""
        budgets = self.window_budgets()
        return {
            name: unseen_share(info, self.layout_of(name, budgets[name], lanes), lanes)
            for name, info in self.sources.items()
        }

    def check_fair(self, name: str, layout: Layout, lanes: int) -> None:
        info = self.sources[name]
        if info.kind != "uncounted" or layout.data_kind != "uncounted" or not self.weight_schedule.largest_share(name):
            return
        unseen = unseen_share(info, layout, lanes)
        if unseen > MOST_UNSEEN and info.unevenness and not info.unevenness.is_accepted:
            raise ConfigError(
                f"{name!r} is not counted, and its samples lie so unevenly that {lanes:,} lanes would leave about "
                f"{unseen:.0%} of them unseen after a pass's worth of steps, and serve as many twice. At most "
                f"{MOST_UNSEEN:.0%} may be. Run `streammix index` on its shards once, or give it index=True to scan "
                f"up to {info.size / 1e9:,.1f} GB on each machine, or index=False to accept that."
            )

    def pool_bytes(self, name: str, window_budget: int) -> int:
        if name not in self.pooled:
            return 0
        if self.sources[name].typical:
            return 2 * window_budget
        return max(1, self.buffer // 2 // len(self.sources))
