"""Hand the field of `targets=` to a model as `shift_labels`, since transformers would shift `labels` a second time.

input_ids      5  6  7  8
shift_labels   6  7  8  9       the targets
labels         -  6  7  8       without them a model computes no loss, and metrics and label smoothing use them
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from streammix.errors import ConfigError
from streammix.token_rows import NO_TARGET


@dataclass(frozen=True)
class Targets:
    fields: Mapping[str, str]  # by source

    @classmethod
    def for_model(cls, model: Any, input_names: frozenset[str], fields: Mapping[str, str]) -> Self:
        """A model that takes the targets under their own name gets them as they are."""
        parameters = inspect.signature(model.forward).parameters.values()
        takes_shift_labels = any(one.name == "shift_labels" or one.kind is one.VAR_KEYWORD for one in parameters)
        to_rename = {name: field for name, field in fields.items() if field == "labels" or field not in input_names}
        if to_rename and not takes_shift_labels:
            raise ConfigError(
                f"The targets of {next(iter(to_rename))!r} are shifted already, but {type(model).__name__} takes no "
                "shift_labels. Leave targets= out and give it labels, or name them after another of its arguments."
            )
        return cls(to_rename)

    def in_sample(self, source: str, sample: Any) -> Any:
        field = self.fields.get(source)
        if field is None:
            return sample
        return _with_shift_labels(sample, field)

    def in_batch(self, batch: Any) -> Any:
        """For a batch that the mix's own `collate_fn` has made. Its sources must name their targets alike."""
        for field in set(self.fields.values()):
            batch = _with_shift_labels(batch, field)
        return batch


def _with_shift_labels(inputs: Any, field: str) -> dict[str, Any]:
    if not isinstance(inputs, Mapping) or field not in inputs:
        raise ConfigError(
            f"MixTrainer hands the targets to the model as shift_labels, but finds no field {field!r}. Keep it under "
            "the name that targets= gave it, or leave targets= out."
        )
    if field != "labels" and "labels" in inputs:
        raise ConfigError(
            f"The samples have both labels and the targets {field!r}, and the loss would ignore the labels. Pass "
            'targets="labels" to have those shifted, or leave one of the two out.'
        )
    targets = inputs[field]
    if isinstance(targets, torch.Tensor):
        labels = targets.roll(1, -1)
    else:
        labels = np.roll(targets, 1, -1)
    labels[..., 0] = NO_TARGET
    others = {name: value for name, value in inputs.items() if name != field}
    return others | {"shift_labels": targets, "labels": labels}
