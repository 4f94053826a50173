"""Apply a mix's `collate_fn` and `by_source` to a batch's samples."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import cloudpickle

from streammix import randomness
from streammix.batching.collate import Collate, collate, finished, only_stacks
from streammix.batching.layouts import Layouts
from streammix.batching.raw_batch import RawBatch
from streammix.errors import ConfigError, SampleError, StreamMixError, about
from streammix.readers.row_block import RowBlock
from streammix.shared_memory.dev_shm import explaining_full_shm
from streammix.shared_memory.tensors import share_early
from streammix.storage.files import printable

CollateFn = Callable[[list[Any]], Any]

_KEYS_SHOWN = 8


class Collator:
    """Turns each raw batch of a mix into what the trainer gets."""

    def __init__(
        self, collate_fn: CollateFn | Mapping[str, CollateFn] | None, by_source: bool, names: Collection[str]
    ) -> None:
        self._functions = _functions_by_source(collate_fn, by_source, names)
        self._by_source = by_source
        # A user's function may use the global generators, and may change a batch and then look at its samples again.
        self.is_ours = all(fn is list or type(fn) is Collate for fn in self._functions.values())

    @property
    def is_default(self) -> bool:
        return not (self._functions or self._by_source)

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))  # so that lambdas reach spawned workers

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(cloudpickle.loads(pickled))

    def __call__(self, raw: RawBatch, seed: Callable[[], int]) -> tuple[Any, Layouts]:
        if self.is_ours:
            return self._collate(raw.samples)
        with randomness.borrowed():
            randomness.reseed(seed())
            try:
                return self._collate(raw.samples)
            except (StreamMixError, MemoryError):
                raise
            except Exception as error:
                raise self._failure(raw, error) from error

    def _failure(self, raw: RawBatch, cause: Exception) -> SampleError:
        """Names a sample that fails alone, if not all do, and otherwise the batch's first."""
        origins = []
        failing = []
        for name, samples in raw.samples.items():
            for sample, url, key in zip(samples, *raw.names[name], strict=True):
                origins.append((url, key, name))
                if self._fails_alone(name, sample):
                    failing.append((url, key, name))
        if 0 < len(failing) < len(origins):
            url, key, name = failing[0]
            where = _describe_sample(url, key)
        else:
            url, key, name = origins[0]
            where = _describe_batch(url, [origin[1] for origin in origins])
        text = f"{name}: collate_fn failed on {where} ({type(cause).__name__}: {cause}). Mend it, or the samples."
        return about(SampleError(printable(text)), url, key, name)

    def _fails_alone(self, name: str, sample: Any) -> bool:
        try:
            self._collate_together({name: [sample]}, {}, "")
        except Exception:
            return True
        return False

    def _collate(self, samples: Mapping[str, Sequence[Any]]) -> tuple[Any, Layouts]:
        layouts: Layouts = {}
        with explaining_full_shm():
            if self._by_source:
                batch = {
                    name: self._collate_together({name: samples[name]}, layouts, f"[{name!r}]") for name in samples
                }
            else:
                batch = self._collate_together(samples, layouts, "")
            share_early(batch)
        return batch, layouts

    def _collate_together(self, groups: Mapping[str, Sequence[Any]], layouts: Layouts, path: str) -> Any:
        function = self._functions.get(next(iter(groups)))
        if function is None or (type(function) is Collate and only_stacks(function)):
            block = RowBlock.joined(list(groups.values()))
            if block is not None:  # rows of tokens, which need not be taken apart to be stacked again
                batch = block.stacked()
                return finished(function, batch) if function else batch

        samples = list(chain.from_iterable(groups.values()))
        # A stage may have made new dicts. Where none names its source, none gains a field: `model(**batch)` would fail.
        if _only_some_name_their_source(samples):
            samples = [_with_source(sample, name) for name, group in groups.items() for sample in group]
        if function is None:
            return collate(samples, layouts, path)
        return function(samples)


def _functions_by_source(
    collate_fn: CollateFn | Mapping[str, CollateFn] | None, by_source: bool, names: Collection[str]
) -> dict[str, CollateFn]:
    """A source that is not among them gets the default collation."""
    if collate_fn is None:
        return {}
    if isinstance(collate_fn, Mapping):
        if not by_source:
            raise ConfigError("A dict of collate functions needs by_source=True.")
        for name in collate_fn:
            if name not in names:
                raise ConfigError(f"collate_fn names {name!r}, but the sources are {list(names)}.")
        functions = dict(collate_fn)
    else:
        functions = dict.fromkeys(names, collate_fn)
    for function in functions.values():
        lacks_parentheses = isinstance(function, type) and issubclass(function, Collate)
        if lacks_parentheses or not callable(function):
            raise ConfigError(
                f"collate_fn must be a function of a list of samples, such as Collate(), but is {collate_fn!r}."
            )
    return functions


def _describe_sample(url: str | None, key: Any) -> str:
    if url:
        return f"sample {key} of {url}"
    return f"sample {key}"


def _describe_batch(first_url: str | None, keys: list[Any]) -> str:
    text = f"the batch of {_describe_sample(first_url, keys[0])}"
    others = ", ".join(map(str, keys[1:_KEYS_SHOWN]))
    if others:
        text += f" and {others}"
    if len(keys) > _KEYS_SHOWN:
        text += ", ..."
    return text


def _only_some_name_their_source(samples: list[Any]) -> bool:
    try:  # in C, where all are dicts
        return len(set(map(dict.__contains__, samples, repeat("__source__")))) > 1
    except TypeError:
        return len({"__source__" in sample for sample in samples if isinstance(sample, dict)}) > 1


def _with_source(sample: Any, name: str) -> Any:
    if isinstance(sample, dict) and "__source__" not in sample:
        return sample | {"__source__": name}
    return sample
