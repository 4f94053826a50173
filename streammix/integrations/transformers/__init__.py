"""Hugging Face's Trainer on a mix."""

from streammix.integrations.transformers.trainer import MixTrainer

__all__ = ["MixTrainer"]
