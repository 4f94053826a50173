"""The stages that keep one sample for each sample."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

from streammix.errors import ConfigError
from streammix.pipeline.decoding import Decode, Handler
from streammix.pipeline.feed import Source
from streammix.pipeline.fields import Fields
from streammix.pipeline.stage import Pipeline, Stage
from streammix.settings import Limits


def source_of(staged: "Staged") -> Source:
    """A function, since any attribute without an underscore would be public."""
    return staged._source  # noqa: SLF001


def first_stages(fields: str | Iterable[str] | None, on_error: str, limits: Limits) -> Pipeline:
    """From the public arguments of a source of shards."""
    if on_error not in ("raise", "skip"):
        raise ConfigError(f'on_error must be "raise" or "skip", but is {on_error!r}.')
    stages = () if fields is None else (Stage("fields=", Fields.of(fields, "fields").require),)
    return Pipeline(stages, on_error == "skip", limits)


class Staged:
    """Each stage returns a new source, and they run in the written order."""

    _source: Source

    def __repr__(self) -> str:
        return repr(self._source)

    def _then(self, stage: Stage, **changes: Any) -> Self:
        staged, (data, pipeline) = copy.copy(self), self._source
        vars(staged).update(_source=Source(data, replace(pipeline.then(stage), **changes)))
        return staged

    def decode(self, *handlers: Handler, only: str | Iterable[str] | None = None, allow_pickle: bool = False) -> Self:
        """Decode the fields that are still bytes, by their extension: `cls`, `txt`, `json`, `npy` and so on.

        Args:
            handlers: an image spec of webdataset's ("pil", "rgb8", "torchrgb", ...), without which images stay bytes,
                or functions of `(name, data)` that return None for the fields that are not theirs.
            only: the fields to decode now, so that one can filter on `json` before paying for the image.
            allow_pickle: decode `pkl`, `pickle`, `pyd` and `pth` too, which runs whatever code they hold.
        """
        decode = Decode(handlers, only, allow_pickle, self._source.pipeline.limits.expanded_bytes)
        return self._then(Stage("decode", decode, randomness="global" if decode.is_custom else "none"))

    def map(self, fn: Callable[[Any], Any]) -> Self:
        """Replace each sample with `fn(sample)`.

        What `fn` draws from the global generators of `random`, NumPy and torch is reproducible, and leaves the
        trainer's own draws alone. In a stream, returning None drops the sample, though `select` is the better filter.
        """
        return self._then(Stage("map", fn, randomness="global"))

    def to_tuple(self, *fields: str) -> Self:
        """Replace each sample with a tuple of these fields. "jpg;png" takes whichever is there."""
        names = Fields.of(fields, "to_tuple")
        return self._then(Stage("to_tuple", names.pick), names_pad=("__pad__",) in names.choices)
