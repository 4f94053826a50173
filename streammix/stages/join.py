"""The join stage. The reader has found each sample's row, and here its fields are added."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from streammix import randomness
from streammix.catalog.sidecars import KeyStages, key_text
from streammix.errors import ConfigError
from streammix.fields import checked_dict
from streammix.formats.protocol import Sample
from streammix.formats.rows import own_copy
from streammix.readers.joined import Lacking
from streammix.stages.fields import MapFields
from streammix.stages.stage import Pipeline, Stage

_MAY_CHANGE_A_KEY = ("map", "map_dict", "rename")


@dataclass(frozen=True)
class SidecarStages:
    """The stages of the source that is joined. They run on the row of each sample that is served."""

    pipeline: Pipeline

    @classmethod
    def of(cls, sidecars: Pipeline) -> "SidecarStages":
        """Refuses any stage that needs an operator, since these are called directly."""
        stages = tuple(stage for stage in sidecars.stages if stage.name != "read=")
        for stage in stages:
            if stage.name == "split":
                raise ConfigError("The source that is joined has a split. Split the first source instead.")
            has_options = stage.randomness == "rng" or stage.threads > 1 or stage.on_error
            if stage.kind not in ("one", "filter") or has_options or stage.opens:
                raise ConfigError(
                    f"The source that is joined can have plain stages on single samples only, but its {stage.name} is "
                    "not one, or has rng=, threads= or on_error=. Write that stage after the join."
                )
        return cls(Pipeline(stages))

    def __call__(self, row: Sample) -> Sample | None:
        """None if they reject the row. The row itself stays as it is."""
        result: Any = own_copy(row)
        for stage in self.pipeline.stages:
            output = stage.function(result)
            if stage.kind == "filter":
                if not output:
                    return None
            elif output is None:
                return None
            else:
                result = output
        checked_dict(result)
        staged: Sample = result
        return staged

    def for_key(self, key: str, first_rows: Callable[[], list[Sample]]) -> KeyStages | None:
        """The stages up to the last one that changes the key, as a few rows show. Those must run on every row."""
        places = [place for place, stage in enumerate(self.pipeline.stages) if stage.name in _MAY_CHANGE_A_KEY]
        if not places:
            return None
        rows = first_rows()
        found = None
        with randomness.borrowed():
            keys_before = [key_text(row.get(key)) for row in rows]
            for place in places:
                stages = SidecarStages(replace(self.pipeline, stages=self.pipeline.stages[: place + 1]))
                keys, draws = _trial(stages, rows, key)
                old_and_new = list(zip(keys_before, keys, strict=True))
                gives_keys = any(new is not None for new in keys)
                changes = any(new is not None and new != old for old, new in old_and_new)
                keys_before = [new or old for old, new in old_and_new]
                if changes and draws:
                    raise ConfigError(
                        f"The stages of the source that is joined draw random numbers before its key {key!r} is "
                        "made. Make the key in a stage of its own, before those that draw."
                    )
                # A map_dict that names the key may leave these rows as they are, and change later ones.
                may_change = gives_keys and not draws and _maps_field(self.pipeline.stages[place], key)
                if changes or may_change:
                    found = stages
        return found


def _trial(stages: SidecarStages, rows: list[Sample], key: str) -> tuple[list[str | None], bool]:
    """Each row's key after the stages, and whether they used the global generators."""
    randomness.reseed(0)
    undisturbed = _next_draws()
    randomness.reseed(0)
    keys: list[str | None] = [None] * len(rows)
    for place, row in enumerate(rows):
        with suppress(Exception):  # it is reported, or skipped, when the row is read
            staged = stages(row) or {}
            keys[place] = key_text(staged.get(key))
    return keys, _next_draws() != undisturbed


def _next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand(1).item()


def _maps_field(stage: Stage, field: str) -> bool:
    """Whether it is a map_dict with a function for this field."""
    owner = getattr(stage.function, "__self__", None)
    return isinstance(owner, MapFields) and field in dict(owner.functions)


def join_stage(field: str, missing: str, sidecars: SidecarStages, not_added: tuple[str, ...]) -> Stage:
    """`field` is where the reader has put a sample's row. The row's fields in `not_added` are left out."""
    if missing not in ("raise", "drop", "keep"):
        raise ConfigError(f'missing must be "raise", "drop" or "keep", but is {missing!r:.80}.')
    function = partial(_join, field, missing, sidecars, not_added)
    stage = Stage("join", function, reads=(field,))
    if missing == "drop":
        stage = replace(stage, kind="filter")
    if sidecars.pipeline.draws:
        stage = replace(stage, randomness="global")
    return stage


def _join(field: str, missing: str, stages: SidecarStages, not_added: tuple[str, ...], sample: Sample) -> Sample | None:
    """It changes the sample in place, since a filter passes on what it was given."""
    if not isinstance(sample, dict) or field not in sample:
        raise ConfigError("A stage before join made new samples, which have lost their sidecars. Write join first.")
    stored = sample.pop(field)
    if isinstance(stored, Lacking):
        row = None
        why = stored.why
    else:
        row = stages(stored)
        why = "has a sidecar that the joined source's stages reject"
    if row is not None:
        sample.update({name: value for name, value in row.items() if name not in not_added})
    elif missing == "raise":
        raise LookupError(f"it {why}")
    elif missing == "drop":
        return None
    return sample
