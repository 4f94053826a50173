"""Make a mix's batches into a model's inputs, in the workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any, NamedTuple

from msgspec import structs

from streammix.batching.collator import CollateFn, Collator
from streammix.batching.layouts import Layouts
from streammix.errors import ConfigError
from streammix.integrations.transformers.packed_rows import PackedRows
from streammix.runtime.batch_stream import BatchStream, job_of
from streammix.runtime.lane import RawBatch
from streammix.runtime.local_lane import LocalLaneFactory


class Inputs(NamedTuple):
    fields: Any  # None where the whole batch was padding
    samples: int


@dataclass(frozen=True)
class TrainersCollator:
    """The Trainer's `data_collator`, on the `kept` fields, or on all but ours."""

    collate: CollateFn
    kept: frozenset[str] | None

    def __call__(self, samples: list[Any]) -> Any:
        if not all(isinstance(sample, Mapping) for sample in samples):
            return self.collate(samples)
        kept = [{name: value for name, value in one.items() if self._keeps(name)} for one in samples]
        if not all(kept):
            fields = [name for name in samples[kept.index({})] if not _is_ours(name)]
            raise ConfigError(
                f"The model takes none of the fields {fields}. Give them its arguments' names with rename or map, or "
                "set remove_unused_columns=False."
            )
        return self.collate(kept)

    def _keeps(self, name: Any) -> bool:
        return not _is_ours(name) and (self.kept is None or name in self.kept)


def for_model(mix: BatchStream, fallback: TrainersCollator, packed_rows: PackedRows | None) -> BatchStream:
    """The same mix, whose batches are `Inputs`. `fallback` collates them unless the mix has a way of its own."""
    job = job_of(mix)
    plan = job.lane_factory.plan
    if plan.default_pad and not plan.pad and isinstance(job.lane_factory, LocalLaneFactory):
        # An evaluation keeps its ranks in step by itself, so they may end apart, as under pad=False.
        plan = structs.replace(plan, default_pad=False)
        job = replace(job, lane_factory=replace(job.lane_factory, plan=plan))
    inner = Collator(fallback, False, plan.sources) if job.collator.is_default else job.collator
    return BatchStream(replace(job, collator=_ForModel(inner, packed_rows, plan.marks_repeats)))


class _ForModel(Collator):
    """A copy of `inner` that drops the padding first, and our fields afterwards."""

    def __init__(self, inner: Collator, packed_rows: PackedRows | None, padded: bool) -> None:
        vars(self).update(vars(inner))
        self._packed_rows = packed_rows
        self._padded = padded

    def __call__(self, drawn: RawBatch, seed: Callable[[], int]) -> tuple[Any, Layouts]:
        drawn = _without_padding(drawn) if self._padded else drawn
        batch, layouts = super().__call__(drawn, seed) if drawn.samples else (None, {})
        batch = _without_ours(batch)
        if self._packed_rows:
            batch = self._packed_rows.separated(chain.from_iterable(drawn.samples.values()), batch)
        return Inputs(batch, sum(map(len, drawn.samples.values()))), layouts


def _without_padding(drawn: RawBatch) -> RawBatch:
    samples, names = {}, {}
    for name, group in drawn.samples.items():
        if not all(isinstance(sample, Mapping) and "__pad__" in sample for sample in group):
            raise ConfigError(f"{name}: padding can be left out only of dicts with a __pad__. Give the mix pad=False.")
        if any(real := [not sample["__pad__"] for sample in group]):
            urls, keys = drawn.names[name]
            samples[name], names[name] = (
                list(compress(group, real)),
                (list(compress(urls, real)), list(compress(keys, real))),
            )
    return drawn._replace(samples=samples, names=names)


def _without_ours(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return batch
    return {name: _without_ours(value) for name, value in batch.items() if not _is_ours(name)}


def _is_ours(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")
