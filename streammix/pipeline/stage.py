"""Stages as frozen data, and all that follows from a source's list of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import cloudpickle

from streammix.errors import ConfigError
from streammix.settings import Limits

# one: a sample for each sample. filter: its function says which to keep. packed: its function gives documents.
StageKind = Literal["one", "filter", "packed"]


@dataclass(frozen=True)
class Stage:
    name: str
    function: Callable[..., Any]
    kind: StageKind = "one"
    randomness: Literal["none", "global"] = "none"  # global: a user's function, which may draw from those generators
    settings: Any = None  # for its kind's operator

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"{self.name} takes a function of one sample, but got {self.function!r}.")


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...] = ()
    skips: bool = False  # the source's on_error="skip"
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    names_pad: bool = False  # its tuples hold `__pad__` already

    def __reduce__(self) -> tuple[Any, ...]:
        # By cloudpickle, so that lambdas reach spawned workers.
        return _load, (cloudpickle.dumps(vars(self)),)

    def __repr__(self) -> str:
        return "".join(f".{stage.name}(...)" for stage in self.stages if stage.name.isidentifier())

    def then(self, stage: Stage) -> "Pipeline":
        if stage.kind == "packed" and self.has("packed"):
            raise ConfigError("This source is packed already. Call pack_tokens once.")
        return replace(self, stages=(*self.stages, stage))

    def has(self, *kinds: StageKind) -> bool:
        return any(stage.kind in kinds for stage in self.stages)

    @property
    def labels(self) -> list[str]:
        """The stages' names in messages and figures: a second map is "map_2"."""
        names = [stage.name for stage in self.stages]
        earlier = [names[:place].count(name) for place, name in enumerate(names)]
        return [f"{name}_{times + 1}" if times else name for name, times in zip(names, earlier, strict=True)]

    @property
    def recuts(self) -> bool:
        """Whether what is served is not stored samples, so that no index counts it."""
        return self.has("packed")

    @property
    def keeps_count(self) -> bool:
        """Whether each stored sample gives one served sample, as far as can be told beforehand."""
        return not (self.skips or self.recuts or self.has("filter"))

    @property
    def draws(self) -> bool:
        return any(stage.randomness == "global" for stage in self.stages)


def _load(pickled: bytes) -> Pipeline:
    return Pipeline(**cloudpickle.loads(pickled))
