"""A mix's options as frozen data, checked once for `Mix`, mix files and the commands."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, get_type_hints

from streammix.errors import ConfigError
from streammix.mixing.weights import Amounts, Schedule
from streammix.order.sizing import DEFAULT_BUFFER
from streammix.settings import byte_size, whole_number
from streammix.spec.amounts import BatchShares, batch_shares, batches_in
from streammix.spec.value_types import COUNT, FLAG, POSITIVE_COUNT, POSITIVE_NUMBER, SIZE, ValueType, one_of

_UNTIL = one_of("longest", "shortest", "once")
_ON_CHANGE = one_of("raise", "continue")


@dataclass(frozen=True)
class MixSpec:
    """The names of a mix's sources, and its options as they were given. `Mix` documents each of them.

    To add an option, add its field and its check here, and its argument to `Mix`. The `ValueType` in a field's
    annotation makes it a key of mix files too.

    >>> MixSpec(("web", "books"), weights=[3, 1], batch_size=8).shares.weight_schedule.largest_share("web")
    6.0
    """

    names: tuple[str, ...]
    counts: Amounts | Schedule | None = None
    weights: Amounts | Schedule | None = None
    batch_size: Annotated[int | None, POSITIVE_COUNT] = None
    global_batch_size: Annotated[int | None, POSITIVE_COUNT] = None
    batch_length: Annotated[float | None, POSITIVE_NUMBER] = None
    one_source: Annotated[bool, FLAG] = False
    steps_per_epoch: Annotated[int | None, POSITIVE_COUNT] = None
    until: Annotated[str, _UNTIL] = "longest"
    pad: Annotated[bool | None, FLAG] = None
    seed: Annotated[int, COUNT] = 0
    lanes: Annotated[int | None, POSITIVE_COUNT] = None
    rank: Annotated[int | None, COUNT] = None  # `Ranks` checks these two, since a command may choose its own
    world_size: Annotated[int | None, POSITIVE_COUNT] = None
    buffer: Annotated[int | str, SIZE] = DEFAULT_BUFFER
    by_source: Annotated[bool, FLAG] = False
    on_change: Annotated[str, _ON_CHANGE] = "raise"

    def __post_init__(self) -> None:
        for name in self.names:
            check_source_name(name)
        self._check_epoch()
        _ = self.shares, self.global_batches  # working them out checks them
        whole_number("seed", self.seed, 0)
        byte_size("buffer", self.buffer)
        if self.on_change not in ("raise", "continue"):
            raise ConfigError(f"on_change must be {_ON_CHANGE.description}, but is {self.on_change!r}.")
        if self.lanes is not None:
            whole_number("lanes", self.lanes, 1)

    @cached_property
    def shares(self) -> BatchShares:
        return batch_shares(self.names, self.counts, self.weights, self.batch_size, self.batch_length, self.one_source)

    @property
    def global_batches(self) -> int:
        """The batches of one optimizer step, over all ranks. It is 0 without `global_batch_size`."""
        if self.global_batch_size is None:
            return 0
        if self.batch_length is not None:
            raise ConfigError(
                "global_batch_size counts samples, but under batch_length a batch has any number of them. Leave one "
                "of the two out."
            )
        if self.pad is False:
            raise ConfigError(
                "global_batch_size needs all ranks in each step, but under pad=False they end apart. Pass pad=True."
            )
        return batches_in(whole_number("global_batch_size", self.global_batch_size, 1), self.shares)

    @property
    def needs_length(self) -> bool:
        """Whether the epoch's length is to be derived from the number of samples."""
        return self.pad is not False and self.steps_per_epoch is None

    def _check_epoch(self) -> None:
        if self.until not in ("longest", "shortest", "once"):
            raise ConfigError(f"until must be {_UNTIL.description}, but is {self.until!r}.")
        is_one_pass = self.until == "once"
        if self.steps_per_epoch is not None:
            if is_one_pass:
                raise ConfigError('until="once" sets the epoch\'s length itself. Leave steps_per_epoch out.')
            whole_number("steps_per_epoch", self.steps_per_epoch, 1)
        if self.pad is False and not is_one_pass:
            raise ConfigError('pad=False works only together with until="once". Add that, or leave pad out.')
        if not isinstance(self.pad, bool | None):
            raise ConfigError(f'pad must be True, or False together with until="once", but is {self.pad!r}.')


def check_source_name(name: object) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ConfigError(f"A source's name must be printable text, but one is {name!r}.")


def options_in_files() -> dict[str, ValueType]:
    """The options that a mix file gives under their own names."""
    options = {}
    for name, annotation in get_type_hints(MixSpec, include_extras=True).items():
        if hasattr(annotation, "__metadata__"):
            options[name] = annotation.__metadata__[0]
    return options
