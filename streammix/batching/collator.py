"""Apply a mix's `collate_fn` and `by_source` to a batch's samples."""

from collections.abc import Callable, Collection, Mapping
from itertools import chain, repeat
from typing import Any

import cloudpickle

from streammix import randomness
from streammix.batching.collate import Collate, collate
from streammix.batching.layouts import Layouts
from streammix.batching.raw_batch import RawBatch
from streammix.errors import ConfigError, SampleError, StreamMixError, about
from streammix.shared_memory.dev_shm import explaining_full_shm
from streammix.shared_memory.tensors import share_early
from streammix.storage.files import printable

CollateFn = Callable[[list[Any]], Any]

_KEYS_SHOWN = 8


class Collator:
    def __init__(
        self, collate_fn: CollateFn | Mapping[str, CollateFn] | None, by_source: bool, names: Collection[str]
    ) -> None:
        if isinstance(collate_fn, Mapping):
            if not by_source:
                raise ConfigError("A dict of collate functions needs by_source=True.")
            if unknown := [name for name in collate_fn if name not in names]:
                raise ConfigError(f"collate_fn names {unknown[0]!r}, but the sources are {list(names)}.")
            functions = dict(collate_fn)
        else:
            functions = {} if collate_fn is None else dict.fromkeys(names, collate_fn)
        if any((isinstance(fn, type) and issubclass(fn, Collate)) or not callable(fn) for fn in functions.values()):
            raise ConfigError(
                f"collate_fn must be a function of a list of samples, such as Collate(), but is {collate_fn!r}."
            )
        self._functions = functions
        self._by_source = by_source
        # Another function may draw, and may change a batch and then look at its samples again.
        self.is_ours = all(fn is list or type(fn) is Collate for fn in functions.values())

    @property
    def is_default(self) -> bool:
        return not (self._functions or self._by_source)

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))  # so that lambdas reach spawned workers

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(cloudpickle.loads(pickled))

    def __call__(self, drawn: RawBatch, seed: Callable[[], int]) -> tuple[Any, Layouts]:
        if self.is_ours:
            return self._collate(drawn.samples)
        with randomness.borrowed():
            randomness.reseed(seed())
            try:
                return self._collate(drawn.samples)
            except (StreamMixError, MemoryError):
                raise
            except Exception as error:
                raise self._failure(drawn, error) from error

    def _failure(self, drawn: RawBatch, cause: Exception) -> SampleError:
        """Names a sample that fails alone, if not all do, and otherwise the batch's first."""
        origins, failing = [], []
        for name, samples in drawn.samples.items():
            for sample, url, key in zip(samples, *drawn.names[name], strict=True):
                origins.append((url, key, name))
                try:
                    self._part({name: [sample]}, {}, "")
                except Exception:
                    failing.append(origins[-1])
        alone = 0 < len(failing) < len(origins)
        url, key, name = (failing if alone else origins)[0]
        which = f"sample {key}" + (f" of {url}" if url else "")
        keys = ", ".join(str(key) for _, key, _ in origins[1:_KEYS_SHOWN]) + ", ..." * (len(origins) > _KEYS_SHOWN)
        where = which if alone else f"the batch of {which}" + (f" and {keys}" if keys else "")
        text = f"{name}: collate_fn failed on {where} ({type(cause).__name__}: {cause}). Mend it, or the samples."
        return about(SampleError(printable(text)), url, key, name)

    def _collate(self, samples: dict[str, list[Any]]) -> tuple[Any, Layouts]:
        layouts: Layouts = {}
        with explaining_full_shm():
            if self._by_source:
                batch = {name: self._part({name: samples[name]}, layouts, f"[{name!r}]") for name in samples}
            else:
                batch = self._part(samples, layouts, "")
            share_early(batch)
        return batch, layouts

    def _part(self, groups: dict[str, list[Any]], layouts: Layouts, path: str) -> Any:
        samples = list(chain.from_iterable(groups.values()))
        # A stage may have made new dicts. Where none names its source, none gains a field: `model(**batch)` would fail.
        if _only_some_name_their_source(samples):
            samples = [_with_source(sample, name) for name, group in groups.items() for sample in group]
        function = self._functions.get(next(iter(groups)))
        return collate(samples, layouts, path) if function is None else function(samples)


def _only_some_name_their_source(samples: list[Any]) -> bool:
    try:  # in C, where all are dicts
        return len(set(map(dict.__contains__, samples, repeat("__source__")))) > 1
    except TypeError:
        return len({"__source__" in sample for sample in samples if isinstance(sample, dict)}) > 1


def _with_source(sample: Any, name: str) -> Any:
    return sample | {"__source__": name} if isinstance(sample, dict) and "__source__" not in sample else sample
