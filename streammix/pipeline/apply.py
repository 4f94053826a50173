"""The one place where a stage's function is called."""

from collections.abc import Sequence

from streammix import randomness
from streammix.errors import ConfigError, SampleError, StreamMixError
from streammix.pipeline.items import REJECTED, Context, Gap, Item, Operator
from streammix.pipeline.stage import Stage
from streammix.storage.files import printable


class Steps:
    """Stages that an item goes through in one go, before the next item does."""

    def __init__(self, stages: Sequence[tuple[str, Stage]], context: Context, remedy: str = "") -> None:
        self._stages, self._context = stages, context
        self._remedy = remedy or 'Mend the sample or the stage, or pass on_error="skip".'
        self._draws = any(stage.randomness == "global" for _, stage in stages)

    def run(self, item: Item) -> Item:
        if type(value := item.value) is Gap:
            return item
        if self._draws and item.draws is not None:
            randomness.resume(item.draws)
        for label, stage in self._stages:
            try:
                result = stage.function(value)
                value = (value if result else None) if stage.kind == "filter" else result
            except Exception as error:
                value = self._failure(label, item, error)
                break
            if value is None:
                value = REJECTED
                break
        item.value = value
        return item

    def _failure(self, label: str, item: Item, cause: Exception) -> Gap:
        if isinstance(cause, MemoryError | StreamMixError) and not isinstance(cause, SampleError):
            raise cause
        where = ("a sample" if item.key is None else f"sample {item.key}") + (f" of {item.url}" if item.url else "")
        notes = "".join(f" {note}" for note in getattr(cause, "__notes__", ()))
        why = printable(f"{label} failed on {where}{notes} ({type(cause).__name__}: {cause}).")
        if isinstance(cause, ImportError):  # no fault of the sample's, so never skipped
            raise ConfigError(f"{why} Install that package.") from cause
        error = SampleError(f"{why} {self._remedy}")
        error.__cause__ = cause
        return Gap(error, why if self._context.skips else "")


class Apply:
    def __init__(self, upstream: Operator, steps: Steps) -> None:
        self._upstream, self._steps = upstream, steps

    def take(self, most: int) -> list[Item] | None:
        items = self._upstream.take(most)
        return items and [self._steps.run(item) for item in items]
