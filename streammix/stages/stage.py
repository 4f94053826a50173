"""Stages as frozen data, and all that follows from a source's list of them."""

import inspect
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import cloudpickle

from streammix.errors import ConfigError
from streammix.settings import Limits, whole_number

# What a stage's function gives:
# "one":    a sample, or None to drop it (map, decode ...)
# "filter": whether to keep the sample (select)
# "many":   any number of samples (flat_map)
# "packed": a document of tokens (pack_tokens)
# "pooled": what the sample is arranged by in a pool (shuffle, sort_by, group_by)
StageKind = Literal["one", "filter", "many", "packed", "pooled"]
OnError = Literal["raise", "skip"]
# The function draws no random numbers; it may draw from the global generators; it is handed a generator.
Randomness = Literal["none", "global", "rng"]

_MOST_THREADS = 256
DEFAULT_POOL = 4096  # items, if they fit the buffer
POOLED_ROWS = 32  # rows' worth of tokens that whole documents are chosen from
FEWEST_POOLED_ROWS = 4  # that whole documents are chosen from, however large the fields of `keep` are
_LARGEST_POOL = 1_000_000


@dataclass(frozen=True)
class Pooling:
    """The settings of a pooled stage."""

    rule: Literal["shuffle", "sort_by", "group_by", "whole=True"]
    size: int | None = None  # in items; by default, what fits the buffer
    least: int = 0  # the size that a shuffle asked for: this stage itself, or one before or after it

    @staticmethod
    def checked_size(size: object) -> int:
        size = whole_number("pool", size, 1)
        if size > _LARGEST_POOL:
            raise ConfigError(f"A pool holds at most {_LARGEST_POOL:,} items, not {size:,}.")
        return size


@dataclass(frozen=True)
class Stage:
    """One step of a pipeline: a function, and how to call it."""

    name: str
    function: Callable[..., Any]
    kind: StageKind = "one"
    randomness: Randomness = "none"
    threads: int = 1
    on_error: OnError | None = None  # None leaves it to the source
    settings: Any = None  # for its kind's operator
    phases: Callable[..., Generator[None, None, Any]] | None = None  # `function` as a generator; see ApplyInPhases
    opens: Callable[[Any], Callable[..., Any]] | None = None  # makes `function` for one lane, from its `Context`
    reads: tuple[str, ...] | None = None  # all the fields that it looks at, where that is known; see prefilter.py
    takes_stored_key: bool = False  # its function is given the raw sample's key or index, in place of the sample
    beside_other_lanes: bool = False  # they run it on other threads, so it must not hold the global generators

    @classmethod
    def of(
        cls,
        name: str,
        function: Callable[..., Any],
        kind: StageKind = "one",
        *,
        custom: bool = True,
        rng: bool = False,
        threads: int = 1,
        on_error: OnError | None = None,
    ) -> Self:
        """From the public arguments. A `custom` function is a user's, so it may draw unless it is known not to."""
        if not callable(function):
            raise ConfigError(f"{name} takes a function of one sample, but got {function!r}.")
        if not isinstance(rng, bool):
            raise ConfigError(f"rng must be True, which calls fn(sample, rng), or False, but is {rng!r:.80}.")
        if whole_number("threads", threads, 1) > _MOST_THREADS:
            raise ConfigError(f"A stage has at most {_MOST_THREADS} threads, not {threads:,}.")
        if on_error not in (None, "raise", "skip"):
            raise ConfigError(f'on_error must be "raise" or "skip", but is {on_error!r}.')
        if rng and not _takes_two(function):
            raise ConfigError(f"With rng=True, {name} calls fn(sample, rng), but {function!r:.80} takes no rng.")
        randomness: Randomness = "none"
        if rng:
            randomness = "rng"
        elif custom and threads == 1:  # on several threads, the order of global draws could not be repeated
            randomness = "global"
        return cls(name, function, kind, randomness, int(threads), on_error)

    @property
    def may_draw_unseeded(self) -> bool:
        """Whether it is a user's function for which the global generators are not seeded as a rule."""
        is_ours = self.phases is not None or self.opens is not None
        return not is_ours and (self.randomness == "rng" or self.threads > 1)

    @property
    def remedy(self) -> str:
        """The advice that ends the message when it fails on a sample."""
        if self.name in ("map", "select", "flat_map", "fetch", "decode", "decode_image", "decode_video"):
            return f'Mend the sample or the stage, or pass on_error="skip" to {self.name}.'
        if self.name == "join":
            return 'Mend the sidecar, or pass missing="drop" or "keep" to join, or give Shards on_error="skip".'
        if self.name.endswith("="):  # an option of the source, which no stage can come before
            return 'Mend the sample, or give Shards or Indexed on_error="skip".'
        return (
            "Mend the sample or the stage, leave such samples out with select, or give Shards or Indexed "
            'on_error="skip".'
        )


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        with suppress(ValueError):  # a built-in need not have a signature
            inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    return True


class StageCall(NamedTuple):
    """A stage as the user wrote it, in public names alone: `StageCall("decode", {"only": "cls"})`."""

    method: str
    arguments: dict[str, Any]  # without those that have their default value


@dataclass(frozen=True)
class Pipeline:
    """A source's stages, in their order."""

    stages: tuple[Stage, ...] = ()
    skips: bool = False  # the source's on_error="skip"
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    names_pad: bool = False  # to_tuple names `__pad__`, so its tuples need no further mark
    fraction: float = 1  # of the stored samples, what its split keeps
    calls: tuple[StageCall, ...] = ()  # what the stages were made from; the service's id rests on it

    def __reduce__(self) -> tuple[Any, ...]:
        # By cloudpickle, so that lambdas reach spawned workers.
        return _load, (cloudpickle.dumps(vars(self)),)

    def __repr__(self) -> str:
        return "".join(f".{stage.name}(...)" for stage in self.stages if stage.name.isidentifier())

    def then(self, stage: Stage) -> "Pipeline":
        """This pipeline with one more stage. It refuses a stage that cannot follow the others."""
        if stage.kind == "packed" and self.has("packed"):
            raise ConfigError("This source is packed already. Call pack_tokens once.")
        if stage.kind == "many" and self.has("packed"):
            raise ConfigError(
                "flat_map cannot follow pack_tokens: other ranks would form other rows, so a half-served one could not "
                "be resumed. Write flat_map first."
            )
        pool = self.pool
        if pool is None or stage.kind in ("one", "filter"):
            return replace(self, stages=(*self.stages, stage))
        return self._then_after_pool(stage, pool)

    def _then_after_pool(self, stage: Stage, pool: Pooling) -> "Pipeline":
        """A pool is served in a seeded order anyway, so a shuffle beside another pooled stage only enlarges that."""
        stages = list(self.stages)
        place = self.pool_place
        if stage.name == "shuffle":
            enlarged = replace(pool, least=max(pool.least, stage.settings.least))
            stages[place] = replace(stages[place], settings=enlarged)
            return replace(self, stages=tuple(stages))
        if pool.rule == "shuffle" and stage.kind == "pooled":
            enlarged = replace(stage.settings, least=pool.least)
            del stages[place]
            stages.append(replace(stage, settings=enlarged))
            return replace(self, stages=tuple(stages))

        if stage.kind == "pooled":
            raise ConfigError(f"A source has one pool, so {pool.rule} cannot go with {stage.name}. Leave one out.")
        remedy = "Leave one out."
        if pool.rule == "shuffle" or stage.kind == "many":
            remedy = f"Write {pool.rule} after it."
        raise ConfigError(
            f"{stage.name} cannot follow {pool.rule}: a state tells which items of a pool were served, not which parts "
            f"of them. {remedy}"
        )

    @property
    def pool_place(self) -> int:
        """The index of the pooled stage, or the number of stages if there is none."""
        for place, stage in enumerate(self.stages):
            if stage.kind == "pooled":
                return place
        return len(self.stages)

    @property
    def most_pooled(self) -> int:
        """The most items that its pool holds, batches aside."""
        pool = self.pool
        if pool is None:
            return 0
        if pool.rule == "whole=True":  # a document may be a single token
            packing = self.stages[self.pool_place - 1].settings
            return max(POOLED_ROWS, pool.least) * int(packing.length)
        return max(pool.size or DEFAULT_POOL, pool.least)

    @property
    def pool(self) -> Pooling | None:
        for stage in self.stages:
            if stage.kind == "pooled":
                pooling: Pooling = stage.settings
                return pooling
        return None

    def has(self, *kinds: StageKind) -> bool:
        return any(stage.kind in kinds for stage in self.stages)

    @property
    def labels(self) -> list[str]:
        """The stages' names in messages and figures: a second map is "map_2"."""
        labels = []
        times = Counter[str]()
        for stage in self.stages:
            name = stage.name.rstrip("=")
            times[name] += 1
            if times[name] == 1:
                labels.append(name)
            else:
                labels.append(f"{name}_{times[name]}")
        return labels

    @property
    def recuts(self) -> bool:
        """Whether it serves outputs or rows in place of the stored samples, so that no index counts them."""
        return self.has("many", "packed")

    @property
    def row_length(self) -> int:
        """That of its pack_tokens, or 0."""
        return next((stage.settings.length for stage in self.stages if stage.kind == "packed"), 0)

    @property
    def pools_rows(self) -> bool:
        """Whether rows wait in its pool, each of which may be of several samples."""
        pool = self.pool
        return pool is not None and pool.rule != "whole=True" and self.has("packed")

    @property
    def keeps_count(self) -> bool:
        """Whether the stored samples are served one for one and in their order, as far as can be told beforehand."""
        skips = self.skips or any(stage.on_error == "skip" for stage in self.stages)
        return not (skips or self.recuts or self.has("filter", "pooled"))

    @property
    def may_drop(self) -> bool:
        """Whether a user's function can drop a sample unannounced, by returning None."""
        return any(stage.name == "map" for stage in self.stages)

    @property
    def draws_by_item(self) -> bool:
        """Whether each item needs a seed of its own, since a batch's draws would not come in the same order again."""
        if self.has("many", "packed", "pooled"):
            return True
        drawing = [place for place, stage in enumerate(self.stages) if stage.randomness == "global"]
        if not drawing:
            return False
        # Such a stage takes many items at once, so the stages before and after it no longer draw item by item.
        between = self.stages[drawing[0] : drawing[-1]]
        return any(stage.threads > 1 or stage.phases for stage in between)

    @property
    def draws(self) -> bool:
        """Whether a stage may draw from the global generators."""
        return any(stage.randomness == "global" for stage in self.stages)


def _load(pickled: bytes) -> Pipeline:
    return Pipeline(**cloudpickle.loads(pickled))
