"""The join stage. The reader has found each sample's row, and here its fields are added."""

from collections.abc import Callable
from functools import partial
from typing import Any

from streammix.errors import ConfigError
from streammix.formats.protocol import Sample
from streammix.formats.rows import own_copy
from streammix.pipeline.fields import checked_dict
from streammix.pipeline.stage import Pipeline, Stage
from streammix.readers.joined import Lacking

_Steps = tuple[tuple[Callable[[Any], Any], bool], ...]  # each with whether it is a filter


def join_stage(field: str, missing: str, twins: Pipeline, not_added: tuple[str, ...]) -> Stage:
    """The stages of the `twins` run within it, on the row of each sample that is served."""
    if missing not in ("raise", "drop", "keep"):
        raise ConfigError(f'missing must be "raise", "drop" or "keep", but is {missing!r:.80}.')
    stages = [stage for stage in twins.stages if stage.name != "read="]
    for stage in stages:
        if stage.kind not in ("one", "filter") or stage.randomness == "rng" or stage.threads > 1 or stage.on_error:
            raise ConfigError(
                f"The source that is joined can have plain stages on single samples only, but its {stage.name} is not "
                "one, or has rng=, threads= or on_error=. Write that stage after the join."
            )
    steps = tuple((stage.function, stage.kind == "filter") for stage in stages)
    kind: Any = "filter" if missing == "drop" else "one"
    return Stage("join", partial(_join, field, missing, steps, not_added), kind, "global" if twins.draws else "none")


def _join(field: str, missing: str, steps: _Steps, not_added: tuple[str, ...], sample: Sample) -> Sample | None:
    """In place, since a filter passes on what it was given."""
    if not isinstance(sample, dict) or field not in sample:
        raise ConfigError("A stage before join made new samples, which have lost their twins. Write join first.")
    row = sample.pop(field)
    why = row.why if isinstance(row, Lacking) else "has a twin that the joined source's stages reject"
    row = None if isinstance(row, Lacking) else own_copy(row)
    for function, is_filter in steps:
        if row is not None:
            row = (row if function(row) else None) if is_filter else function(row)
    if row is not None:
        sample.update({name: value for name, value in checked_dict(row).items() if name not in not_added})
    elif missing == "raise":
        raise LookupError(f"it {why}")
    return None if row is None and missing == "drop" else sample
