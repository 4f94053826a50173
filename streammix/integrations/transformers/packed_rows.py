"""Keep attention within each document of a packed row.

transformers does so by the `position_ids`, but only in a causal model that is given no padding mask and keeps no cache.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from transformers import PreTrainedModel

from streammix.errors import ConfigError


@dataclass(frozen=True)
class PackedRows:
    """What one model needs for packed rows."""

    obstacle: str | None  # why it cannot keep documents apart
    takes_use_cache: bool

    @classmethod
    def for_model(cls, model: Any, inputs: Collection[str]) -> Self | None:
        """None for a model that holds none of transformers', since its attention is its author's affair."""
        inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        if inner is None:
            return None
        causal = [module.is_causal for module in inner.modules() if hasattr(module, "is_causal")]
        obstacle = None
        if "position_ids" not in inspect.signature(inner.forward).parameters:
            obstacle = f"{type(inner).__name__} takes no position_ids"
        elif causal and not any(causal):
            obstacle = f"{type(inner).__name__} is not a causal model"
        return cls(obstacle, "use_cache" in inputs)

    def separated(self, samples: Iterable[Any], batch: Any) -> Any:
        """The model's inputs, given the `batch` that was collated from `samples`."""
        if not (isinstance(batch, dict) and "input_ids" in batch and any(map(_is_packed, samples))):
            return batch
        if getattr(batch.get("attention_mask"), "ndim", 0) > 2:  # the user's own, which says who attends to whom
            return batch
        if self.obstacle or "position_ids" not in batch:
            why = self.obstacle or "the collated batch has no position_ids"
            raise ConfigError(
                f"The documents in a packed row would attend to each other, since {why}. Batch them without "
                "pack_tokens or, if they may do so, leave position_ids and document_ids out in a map after it."
            )
        # No mask is needed for the padding: it comes last, and its positions of 0 set it apart too.
        inputs = {name: value for name, value in batch.items() if name != "attention_mask"}
        if self.takes_use_cache:
            inputs["use_cache"] = False
        return inputs


def _is_packed(sample: Any) -> bool:
    if not isinstance(sample, Mapping) or "position_ids" not in sample:
        return False
    if "document_ids" in sample:
        return True
    positions = np.asarray(sample["position_ids"])
    if positions.ndim != 1:
        return False
    beginnings = (positions[:-1] == 0) & (positions[1:] == 1)
    return bool(beginnings.sum() > 1)
