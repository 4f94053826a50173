"""The fields that `decode_image` and `decode_video` read and write."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from streammix.errors import ConfigError
from streammix.fields import Fields


class OutputFields(NamedTuple):
    stage: str  # its name, for messages
    to: str
    box: str | None
    keep: bool  # whether the file stays in its field

    @classmethod
    def of(cls, stage: str, field: Any, to: Any, box: Any, keep: Any, example: str) -> Self:
        """From the public arguments. `example` is a valid `field`."""
        if not is_one_field(field, stage):
            raise ConfigError(f'{stage} takes one field, such as "{example}", but got {field!r}. Call it for each.')
        box_is_valid = box is None or _is_name(box)
        if not _is_name(to) or not box_is_valid or box == to:
            raise ConfigError(f"{stage}'s to and box must be two field names, but are {to!r} and {box!r}.")
        if not isinstance(keep, bool):
            raise ConfigError(f"{stage}'s keep must be True or False, but is {keep!r:.80}.")
        if keep and field in (to, box):
            raise ConfigError(
                f"With keep=True the file stays in {field!r}. Name another field in {stage}'s to= or box=."
            )
        return cls(stage, to, box, keep)

    def check_are_free(self, sample: Mapping[str, Any], file_field: str) -> None:
        for name in self.to, self.box:
            is_freed = name == file_field and not self.keep
            if name in sample and not is_freed:
                raise ValueError(f"it has a field {name!r} already; name another in {self.stage}'s to= or box=")

    def carried_over(self, sample: Mapping[str, Any], file_field: str) -> dict[str, Any]:
        """A copy of the sample, without its file unless that is kept."""
        copied = dict(sample)
        if not self.keep:
            del copied[file_field]
        return copied


def is_one_field(value: object, stage: str) -> bool:
    return isinstance(value, str) and len(Fields.of(value, stage).choices) == 1


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != ""
