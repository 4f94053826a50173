"""What a mix needs of a source: facts to plan with, and a feed for each lane."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from streammix.errors import ConfigError, StreamMixError
from streammix.pipeline.packing import Packing
from streammix.plan.layout import Facts
from streammix.plan.state import SourceState
from streammix.readers.crew import Crew
from streammix.settings import whole_number
from streammix.sources.stages import Stage, Staged, checked_function

if TYPE_CHECKING:
    from streammix.sources.feed import Feed


class Seat(NamedTuple):
    """One lane's place in one source."""

    name: str | None  # None outside a mix
    seed: int
    lane: int
    state: SourceState
    crew: Crew
    one_pass: bool = False
    mark_repeats: bool = False  # as `__pad__`


class Source(Staged, ABC):
    _skips = False  # on_error="skip"
    _packing: Packing | None = None
    _packed_at = 0  # the number of the stages that see documents, not rows

    @abstractmethod
    def _facts(self, counted: bool) -> Facts: ...

    @abstractmethod
    def _open(self, seat: Seat) -> "Feed": ...

    @property
    def _keeps_count(self) -> bool:
        """Whether each stored sample gives one served sample, as far as can be told beforehand."""
        return not (self._skips or self._packing or any(stage.filters for stage in self._stages))

    @property
    def _is_custom(self) -> bool:
        """Whether serving it runs users' code, which may draw random numbers."""
        return any(stage.custom for stage in self._stages)

    def select(self, keep: Callable[[Any], object]) -> Self:
        """Keep the samples for which `keep(sample)` is true. In a mix, the others are replaced from this source."""
        checked_function(keep, "select")
        return self._with(Stage("select", lambda sample: sample if keep(sample) else None, custom=True, filters=True))

    def pack_tokens(self, length: int, *, field: str, separator: int | None = None) -> Self:
        """Join the token sequences in `field` into rows of exactly `length`, so that counts are exact token shares.

        A document that does not fit goes on in the next row. Beside `field`, a row has `document_ids` (0, 1, ... for
        the documents in it) and `position_ids` (from 0 in each of them).

        Args:
            separator: a token to put after each document.
        """
        if self._packing:
            raise ConfigError("This source is packed already. Call pack_tokens once.")
        if not isinstance(field, str):
            raise ConfigError(f"field must be the name of the tokens' field, but is {field!r}.")
        ending = None if separator is None else whole_number("separator", separator, 0)
        packing = Packing(whole_number("length", length, 1), field, ending)
        packed = self._with(Stage("pack_tokens", packing.document))
        packed._packing, packed._packed_at = packing, len(packed._stages)
        return packed


@contextmanager
def naming(name: str | None) -> Iterator[None]:
    """Put the source's name before our errors."""
    try:
        yield
    except StreamMixError as error:
        if name is not None:
            error.args = (f"{name}: {error}",)
        raise
