"""The stages' name for `GlobalRngWatch`, until they import that."""

from streammix.global_rng_watch import GlobalRngWatch as StrayDraws

__all__ = ["StrayDraws"]
