"""Build the `MixPlan` from a `MixSpec`, and refuse the options and stages that cannot go together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from streammix.errors import ConfigError
from streammix.plan import MixPlan
from streammix.settings import byte_size
from streammix.spec.mix_spec import MixSpec


@dataclass(frozen=True)
class SourceTraits:
    """What planning must know of a source before any of it is read. The defaults describe shards without stages."""

    keeps_count: bool = True  # it serves a known number of stored samples, one for one
    recuts_shards: bool = False  # it reads shards, and its stages make any number of items from a sample
    has_count: bool = True  # it serves at most its stored samples, and those could be counted
    pool_rule: str | None = None  # what its pool is for: "shuffle", "sort_by", "group_by" or "whole=True"
    pool_size: int | None = None  # the `pool=` that it was given
    most_pooled: int = 0  # the most items that its pool may hold
    fraction: float = 1  # of the stored samples, what its split keeps

    @property
    def batch_rule(self) -> str:
        """The stage that decides which of its samples share a batch. Empty if there is none."""
        if self.pool_rule in ("sort_by", "group_by"):
            return self.pool_rule
        return ""


def build_plan(spec: MixSpec, sources: Mapping[str, SourceTraits]) -> MixPlan:
    """The plan's `sources` are still empty, since filling them in means reading from the storage."""
    _check_batch_rules(spec, sources)
    plan = unchecked_plan(spec, sources)
    _check_epoch_has_a_length(plan)
    _check_pool_sizes(plan, sources)
    return plan


def unchecked_plan(spec: MixSpec, sources: Mapping[str, SourceTraits]) -> MixPlan:
    """Also for a source that is iterated alone. It serves single samples, so the rules of a batch do not bind it."""
    plan = MixPlan(
        sources={},
        weight_schedule=spec.shares.weight_schedule,
        seed=int(spec.seed),
        buffer=byte_size("buffer", spec.buffer),
        lanes=_plain_int(spec.lanes),
        steps_per_epoch=_plain_int(spec.steps_per_epoch),
        until=spec.until,
        pad=spec.pad is not False,
        recut=tuple(name for name, source in sources.items() if source.recuts_shards),
        pooled={name: source.most_pooled for name, source in sources.items() if source.pool_rule},
        fractions={name: source.fraction for name, source in sources.items() if source.fraction < 1},
        batches=_kind_of_batch(spec, sources),
        batch_length=float(spec.batch_length or 0),
        sizes=spec.shares.sizes,
        default_pad=spec.pad is None and spec.until == "once",
        on_change=spec.on_change,
        global_batches=spec.global_batches,
    )
    steps_are_known = not plan.runs_by_totals and all(source.keeps_count for source in sources.values())
    if plan.default_pad and not steps_are_known:
        return replace(plan, pad=False)
    can_be_counted = not (plan.runs_by_totals or plan.pooled) and all(one.has_count for one in sources.values())
    if plan.until == "once" and plan.pad and not can_be_counted:
        return replace(plan, pad=False, pads_until_all_end=True)
    return plan


def _plain_int(number: int | None) -> int | None:
    """A plan is stored and hashed, so it must not hold NumPy's integers."""
    return None if number is None else int(number)


def _kind_of_batch(spec: MixSpec, sources: Mapping[str, SourceTraits]) -> Literal["counts", "source", "key"]:
    if spec.one_source:
        return "source"
    all_are_grouped = all(source.batch_rule == "group_by" for source in sources.values())
    if all_are_grouped and len(sources) > 1 and not spec.by_source:
        return "key"
    return "counts"


def _check_batch_rules(spec: MixSpec, sources: Mapping[str, SourceTraits]) -> None:
    rules = {name: source.batch_rule for name, source in sources.items()}
    for name, rule in rules.items():
        if spec.batch_length and rule != "sort_by":
            raise ConfigError(f"batch_length needs every sample's length, but {name!r} has no sort_by. Add one.")

    collated_together = not (spec.by_source or spec.one_source)
    if collated_together and len(set(rules.values())) > 1:
        one = max(rules, key=rules.__getitem__)
        other = min(rules, key=rules.__getitem__)
        raise ConfigError(
            f"{one!r} has {rules[one]}, but {other!r} has {rules[other] or 'none'}, which would undo it in a batch of "
            "both. Give them the same stage, or pass by_source=True or one_source=True."
        )


def _check_epoch_has_a_length(plan: MixPlan) -> None:
    if plan.pad and plan.batch_length and not plan.steps_per_epoch:
        raise ConfigError("Under batch_length, an epoch's steps depend on the lengths. Pass steps_per_epoch=.")


def _check_pool_sizes(plan: MixPlan, sources: Mapping[str, SourceTraits]) -> None:
    if plan.batch_length:  # the counts are not known beforehand
        return
    for position, (name, source) in enumerate(sources.items()):
        if not (source.batch_rule and source.pool_size):
            continue
        count = plan.sizes[position] if plan.sizes else math.ceil(plan.weight_schedule.largest_share(name))
        if source.pool_size < count:
            raise ConfigError(
                f"{name!r} has pool={source.pool_size}, but gives {count} samples to a batch. Make it many times that."
            )
