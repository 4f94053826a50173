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
    takes_cu_seqlens: bool  # by that name

    @classmethod
    def for_model(cls, model: Any, input_names: Collection[str]) -> Self | None:
        """None for a model with no part from transformers, since nothing is known of its attention.

        Args:
            input_names: the arguments that the Trainer may pass to the model.
        """
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return cls(_obstacle_in(module), "use_cache" in input_names, "cu_seqlens" in input_names)
        return None

    def keep_documents_apart(self, samples: Iterable[Any], batch: Any) -> Any:
        """Returns the model's inputs, given the `batch` that was collated from `samples`."""
        has_tokens = isinstance(batch, dict) and "input_ids" in batch
        if not has_tokens:
            return batch
        if "cu_seqlens" in batch and not self.takes_cu_seqlens:
            batch = _with_bounds_renamed(batch)
        if not any(map(_is_packed, samples)):
            return batch
        # A mask of more dimensions than rows by tokens is the user's own, which says who attends to whom.
        has_own_mask = getattr(batch.get("attention_mask"), "ndim", 0) > 2
        if has_own_mask:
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


def _with_bounds_renamed(batch: dict[str, Any]) -> dict[str, Any]:
    """`Collate`'s bounds of documents, under the names by which transformers hands them to flash attention."""
    inputs = dict(batch)
    inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = inputs.pop("cu_seqlens")
    if "max_seqlen" in inputs:
        inputs["max_length_q"] = inputs["max_length_k"] = inputs.pop("max_seqlen")
    return inputs


def _obstacle_in(model: PreTrainedModel) -> str | None:
    name = type(model).__name__
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return f"{name} takes no position_ids"
    causal_flags = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    if causal_flags and not any(causal_flags):
        return f"{name} is not a causal model"
    return None


def _is_packed(sample: Any) -> bool:
    """Without `document_ids`, a packed row is known by positions that begin again: 0 1 2 0 1, but not 0 1 2 0 0."""
    if not isinstance(sample, Mapping) or "position_ids" not in sample:
        return False
    if "document_ids" in sample:
        return True
    positions = np.asarray(sample["position_ids"])
    if positions.ndim != 1:
        return False
    beginnings = (positions[:-1] == 0) & (positions[1:] == 1)
    return bool(beginnings.sum() > 1)
