"""What happens to each sample between the shard and the batch."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import cloudpickle

from streammix.errors import ConfigError, SampleError, StreamMixError
from streammix.pipeline.decoding import Decode, Handler
from streammix.pipeline.fields import Fields
from streammix.settings import Limits
from streammix.storage.files import printable


class Stage(NamedTuple):
    name: str
    run: Callable[[Any], Any]  # returns None to drop the sample
    custom: bool = False  # a user's function, which may draw random numbers
    filters: bool = False


class Stages(tuple[Stage, ...]):
    def __reduce__(self) -> tuple[Any, ...]:
        # By cloudpickle, so that lambdas reach spawned workers.
        return _load_stages, (cloudpickle.dumps(tuple(self)),)

    def run(self, sample: Any) -> Any:
        """The sample after all stages, or None if one dropped it."""
        origin = (sample.get("__key__"), sample.get("__url__")) if isinstance(sample, dict) else (None, None)
        for stage in self:
            try:
                sample = stage.run(sample)
            except (StreamMixError, MemoryError):
                raise
            except Exception as error:
                raise failure(stage.name, *origin, error) from error
            if sample is None:
                break
        return sample


def _load_stages(pickled: bytes) -> Stages:
    return Stages(cloudpickle.loads(pickled))


def failure(stage: str, key: object, url: object, error: Exception) -> StreamMixError:
    where = ("a sample" if key is None else f"sample {key}") + (f" of {url}" if url else "")
    notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
    text = printable(f"{stage} failed on {where}{notes} ({type(error).__name__}: {error}).")
    if isinstance(error, ImportError):  # no fault of the sample's, so never skipped
        return ConfigError(f"{text} Install that package.")
    return SampleError(f'{text} Mend the sample or the stage, or pass on_error="skip".')


def checked_function(fn: Callable[[Any], Any], stage: str) -> Callable[[Any], Any]:
    if not callable(fn):
        raise ConfigError(f"{stage} takes a function of one sample, but got {fn!r}.")
    return fn


class Staged:
    """The stages that keep one sample for each sample. Each returns a new source, and they run in the written order."""

    _stages = Stages()
    _limits = Limits()
    _names_pad = False  # its tuples hold `__pad__` already

    def _with(self, stage: Stage) -> Self:
        staged = copy.copy(self)
        staged._stages = Stages((*self._stages, stage))
        return staged

    def decode(self, *handlers: Handler, only: str | Iterable[str] | None = None, allow_pickle: bool = False) -> Self:
        """Decode the fields that are still bytes, by their extension: `cls`, `txt`, `json`, `npy` and so on.

        Args:
            handlers: an image spec of webdataset's ("pil", "rgb8", "torchrgb", ...), without which images stay bytes,
                or functions of `(name, data)` that return None for the fields that are not theirs.
            only: the fields to decode now, so that one can filter on `json` before paying for the image.
            allow_pickle: decode `pkl`, `pickle`, `pyd` and `pth` too, which runs whatever code they hold.
        """
        decode = Decode(handlers, only, allow_pickle, self._limits.expanded_bytes)
        return self._with(Stage("decode", decode, decode.is_custom))

    def map(self, fn: Callable[[Any], Any]) -> Self:
        """Replace each sample with `fn(sample)`.

        What `fn` draws from the global generators of `random`, NumPy and torch is reproducible, and leaves the
        trainer's own draws alone. In a stream, returning None drops the sample, though `select` is the better filter.
        """
        return self._with(Stage("map", checked_function(fn, "map"), custom=True))

    def to_tuple(self, *fields: str) -> Self:
        """Replace each sample with a tuple of these fields. "jpg;png" takes whichever is there."""
        names = Fields.of(fields, "to_tuple")
        staged = self._with(Stage("to_tuple", names.pick))
        staged._names_pad = ("__pad__",) in names.choices
        return staged
