"""The one place where a stage's function is called."""

import copy
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from streammix import randomness
from streammix.errors import ConfigError, SampleError, StreamMixError, about
from streammix.global_rng_watch import GlobalRngWatch
from streammix.hashing import derive
from streammix.readers.lane_stores import with_own_files
from streammix.readers.reader import OutputShare
from streammix.stages.items import REJECTED, Context, Gap, Item
from streammix.stages.stage import Stage
from streammix.storage.files import printable

_MADE_ON_A_THREAD = 256  # of one sample's outputs; a generator may have too many to hold
_MOST_COUNTED = 10_000_000  # of one sample's outputs; a generator may have no end
_DOCUMENTS_NAMED = 32  # of a row, in an error


@dataclass(frozen=True)
class Step:
    """A stage at work in one lane."""

    stage: Stage
    label: str
    context: Context
    rng_number: int  # how many stages before it have rng=True; each gets another generator for the same sample
    is_cut_later: bool  # a later flat_map or pack_tokens can serve a fraction of what this stage gives
    rng_watch: GlobalRngWatch | None = None  # seeds the global generators for it, if nothing else does

    def apply(self, item: Item) -> Any:
        """What becomes of the item's value: a new value, a gap, or for flat_map an iterator of outputs."""
        watch = self.rng_watch
        # `ApplyOnThreads` seeds the generators itself, once for many calls.
        if watch is None or not watch.are_possible or self.stage.threads > 1:
            return self._result(item)
        seed = self.global_seed(item)
        with watch.seeded(seed):
            result = self._result(item)
        if self.stage.kind == "many" and type(result) is not Gap:
            return watch.seeding_each(result, seed)
        return result

    def phases(self, item: Item) -> Generator[None, None, Any]:
        """The stage's work on this item, as a generator that pauses between its phases."""
        phases = self.stage.phases
        assert phases
        if self.stage.randomness == "rng":
            return phases(item.value, self._rng(item))
        return phases(item.value)

    def global_seed(self, item: Item) -> int:
        return derive(item.seed(self.context.rng_seed), self.label, item.tokens)

    def add_time_since(self, began: float) -> None:
        seconds = perf_counter() - began
        self.context.seconds[self.label] += seconds

    def failure(self, item: Item, cause: Exception) -> Gap:
        """The gap for an item on which the stage raised. An error that is no fault of the sample's is raised now."""
        self.context.stores.raise_lazy_fault()
        if isinstance(cause, MemoryError | StreamMixError) and not isinstance(cause, SampleError):
            raise cause
        notes = "".join(f" {note}" for note in getattr(cause, "__notes__", ()))
        why = printable(f"{self.label} failed on {_in_words(item)}{notes} ({type(cause).__name__}: {cause}).")
        if isinstance(cause, ImportError):
            raise ConfigError(f"{why} Install that package.") from cause
        remedy = self.context.remedy or self.stage.remedy
        error = about(SampleError(f"{why} {remedy}"), item.url, item.key)
        error.__cause__ = cause
        if self._skips_failures():
            return Gap(error, skip_message=why)
        return Gap(error)

    def _skips_failures(self) -> bool:
        if self.stage.on_error is None:
            return self.context.skips
        return self.stage.on_error == "skip"

    def _result(self, item: Item) -> Any:
        stage = self.stage
        value = item.value
        began = perf_counter()
        try:
            if item.part and stage.kind == "many":
                result: Any = self._outputs_of_shared_sample(item, item.part)
            elif stage.randomness == "rng":
                result = stage.function(value, self._rng(item))
            elif stage.takes_stored_key:
                result = stage.function(item.stored_key)
            else:
                result = stage.function(value)

            if stage.kind == "filter":
                result = value if result else None
            elif stage.kind == "many" and not item.part:
                result = self._outputs_in(result)
                if stage.threads > 1:
                    result = _made_ahead(result)
        except Exception as error:
            result = self.failure(item, error)
        self.add_time_since(began)
        if result is None:
            self.context.stores.raise_lazy_fault()
            return REJECTED
        return result

    def _outputs_of_shared_sample(self, item: Item, part: OutputShare) -> Iterator[Any]:
        """All outputs of a sample that several lanes share. It turns the item's `part` into numbers of outputs.

        With 10 outputs, the part from 1/4 to 1/2 becomes the part from 2.5 to 5.
        """
        random_state = None
        if self.stage.randomness == "global":
            random_state = randomness.snapshot()
        result = self._call_on_a_copy(item)
        outputs = self._outputs_in(result)
        if isinstance(result, Sized):
            total = len(result)
        else:  # a generator is used up by counting, so it is made again
            total = _count(outputs)
            if random_state:
                randomness.restore(random_state)
            outputs = self._outputs_in(self._call_on_a_copy(item))

        start, stop = part
        if stop == 1:  # the last lane also gets what could not be counted
            item.part = start * total, Fraction(sys.maxsize)
        else:
            item.part = start * total, stop * total
        return outputs

    def _outputs_in(self, result: Any) -> Iterator[Any]:
        outputs = _checked_outputs(result)
        if self.context.stores.has_lazy_files:
            return map(with_own_files, outputs)
        return outputs

    def _call_on_a_copy(self, item: Item) -> Any:
        value = copy.deepcopy(item.value)
        if self.stage.randomness == "rng":
            return self.stage.function(value, self._rng(item))
        return self.stage.function(value)

    def _rng(self, item: Item) -> np.random.Generator:
        identity = item.identity(self.context.folder)
        seed = derive(self.context.rng_seed, "rng", item.window.work.pass_number, self.rng_number, identity)
        return np.random.Generator(np.random.PCG64(seed))


def _in_words(item: Item) -> str:
    sample = "a sample"
    if item.key is not None:
        sample = f"sample {item.key}"
    if item.url:
        sample += f" of {item.url}"
    others = item.documents[1][1:] if item.documents else []
    if not others:
        return sample
    listed = ", ".join(map(str, others[:_DOCUMENTS_NAMED]))
    if len(others) > _DOCUMENTS_NAMED:
        listed += ", ..."
    return f"the row that joins {sample} with {listed}"


def _checked_outputs(result: Any) -> Iterator[Any]:
    if isinstance(result, Mapping | str | bytes) or not isinstance(result, Iterable):
        raise TypeError(f"it must return or yield samples, but gave a {type(result).__name__}; [sample] is one")
    # Dicts are copied, since a generator may change one and yield it again.
    return (dict(output) if type(output) is dict else output for output in result)


def _count(outputs: Iterator[Any]) -> int:
    total = 0
    with suppress(Exception):  # the lane with the sample's last part meets the error again
        for _ in islice(outputs, _MOST_COUNTED):
            total += 1
    return total


def _made_ahead(outputs: Iterator[Any]) -> Iterator[Any]:
    """Make a generator's first outputs now, while this is on one of the stage's threads."""
    made = []
    failure = None
    try:
        for output in islice(outputs, _MADE_ON_A_THREAD):
            made.append(output)
    except Exception as error:  # it must come after the outputs before it, as it does without threads
        failure = error

    def in_order() -> Iterator[Any]:
        yield from made
        if failure:
            raise failure
        yield from outputs

    return in_order()
