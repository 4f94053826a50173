"""Make a mix's batches into a model's inputs, in the workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any, NamedTuple

from msgspec import structs

from streammix.batching.collator import CollateFn, Collator
from streammix.batching.layouts import Layouts
from streammix.batching.raw_batch import RawBatch
from streammix.errors import ConfigError
from streammix.integrations.transformers.packed_rows import PackedRows
from streammix.integrations.transformers.targets import Targets
from streammix.runtime.batch_stream import BatchStream, job_of
from streammix.runtime.local_lane import LocalLaneFactory


class ModelBatch(NamedTuple):
    inputs: Any  # None where the whole batch was padding
    size: int  # in samples, without the padding


@dataclass(frozen=True)
class TrainerCollate:
    """Removes the fields that the model does not take, and then calls the Trainer's `data_collator`."""

    data_collator: CollateFn
    kept_fields: frozenset[str] | None  # None keeps all but the metadata

    def __call__(self, samples: list[Any]) -> Any:
        if not all(isinstance(sample, Mapping) for sample in samples):
            return self.data_collator(samples)
        return self.data_collator([self._with_kept_fields(sample) for sample in samples])

    def _with_kept_fields(self, sample: Mapping[Any, Any]) -> dict[Any, Any]:
        kept = {name: value for name, value in sample.items() if self._keeps(name)}
        if not kept:
            fields = [name for name in sample if not _is_metadata(name)]
            raise ConfigError(
                f"The model takes none of the fields {fields}. Give them its arguments' names with rename or map, or "
                "set remove_unused_columns=False."
            )
        return kept

    def _keeps(self, name: Any) -> bool:
        if _is_metadata(name):
            return False
        return self.kept_fields is None or name in self.kept_fields


def for_model(
    mix: BatchStream, trainer_collate: TrainerCollate, packed_rows: PackedRows | None, targets: Targets
) -> BatchStream:
    """The same mix, with `ModelBatch`es. `trainer_collate` makes them, unless the mix has a collation of its own."""
    job = job_of(mix)
    plan = job.lane_factory.plan
    if plan.default_pad and not plan.pad and isinstance(job.lane_factory, LocalLaneFactory):
        # An evaluation keeps its ranks in step by itself, so they may end apart, as under pad=False.
        plan = structs.replace(plan, default_pad=False)
        job = replace(job, lane_factory=replace(job.lane_factory, plan=plan))

    collator = job.collator
    if collator.is_default:
        collator = Collator(trainer_collate, by_source=False, names=plan.sources)
    is_own = not job.collator.is_default
    return BatchStream(
        replace(job, collator=_ModelCollator(collator, is_own, packed_rows, targets, plan.marks_repeats))
    )


class _ModelCollator(Collator):
    """A copy of a collator that drops the padding before it collates, and the metadata afterwards.

    Args:
        is_own: it is the mix's, which expects the samples as the sources give them.
    """

    def __init__(
        self, original: Collator, is_own: bool, packed_rows: PackedRows | None, targets: Targets, has_padding: bool
    ) -> None:
        vars(self).update(vars(original))
        self._is_own = is_own
        self._targets = targets
        self._packed_rows = packed_rows
        self._has_padding = has_padding

    def __call__(self, raw: RawBatch, seed: Callable[[], int]) -> tuple[Any, Layouts]:
        if self._has_padding:
            raw = _without_padding(raw)
        if not raw.samples:
            return ModelBatch(inputs=None, size=0), {}

        if self._targets.fields and not self._is_own:
            raw = self._with_targets_renamed(raw)
        collated, layouts = super().__call__(raw, seed)
        if self._is_own:
            collated = self._targets.in_batch(collated)
        inputs = _without_metadata(collated)
        if self._packed_rows is not None:
            inputs = self._packed_rows.keep_documents_apart(chain.from_iterable(raw.samples.values()), inputs)
        size = sum(len(samples) for samples in raw.samples.values())
        return ModelBatch(inputs, size), layouts

    def _with_targets_renamed(self, raw: RawBatch) -> RawBatch:
        renamed = {
            name: [self._targets.in_sample(name, one) for one in samples] for name, samples in raw.samples.items()
        }
        return raw._replace(samples=renamed)


def _without_padding(raw: RawBatch) -> RawBatch:
    """Padding is the samples that are repeated to fill the last batches of an until="once" pass."""
    kept_samples = {}
    kept_names = {}
    for source, samples in raw.samples.items():
        if not all(isinstance(sample, Mapping) and "__pad__" in sample for sample in samples):
            raise ConfigError(
                f"{source}: padding can be left out only of dicts with a __pad__. Give the mix pad=False."
            )
        is_real = [not sample["__pad__"] for sample in samples]
        if any(is_real):
            urls, keys = raw.names[source]
            kept_samples[source] = list(compress(samples, is_real))
            kept_names[source] = (list(compress(urls, is_real)), list(compress(keys, is_real)))
    return raw._replace(samples=kept_samples, names=kept_names)


def _without_metadata(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return batch
    return {name: _without_metadata(value) for name, value in batch.items() if not _is_metadata(name)}


def _is_metadata(name: Any) -> bool:
    """Whether it is a field such as `__key__` or `__source__`, which no model takes."""
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")
