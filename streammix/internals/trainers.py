"""The private names of Hugging Face's Trainer."""

from typing import Any


def model_inputs(trainer: Any) -> frozenset[str]:
    """The fields that `remove_unused_columns` keeps: the arguments of the model's `forward`, and the labels."""
    trainer._set_signature_columns_if_needed()
    return frozenset(trainer._signature_columns)
