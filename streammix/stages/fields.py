"""Field names, spelled alike wherever they are taken."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from streammix.errors import ConfigError


@dataclass(frozen=True)
class Fields:
    """Field names, in any case and with or without a leading dot. "jpg;png" accepts either."""

    choices: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, names: str | Iterable[str], what: str) -> Self:
        listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
        if not listed or not all(isinstance(name, str) and name.strip() for name in listed):
            raise ConfigError(f'{what} takes field names such as "jpg;png" and "cls", but got {names!r}.')
        words = " ".join(";".join(part.strip() for part in name.split(";")) for name in listed).split()
        return cls(tuple(tuple(part.removeprefix(".") for part in word.split(";")) for word in words))

    def pick(self, sample: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple([sample[_first_of(choice, sample)] for choice in self.choices])

    def require(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        self.pick(sample)
        return sample


def field_in(sample: Mapping[str, Any], spelled: str) -> str:
    """The sample's own name for one field that a user has spelled."""
    if isinstance(sample, Mapping) and spelled in sample:
        return spelled
    return _first_of(tuple(part.strip().removeprefix(".") for part in spelled.split(";")), sample)


def checked_dict(sample: Any) -> Mapping[str, Any]:
    if not isinstance(sample, Mapping):
        raise TypeError(f"it is a {type(sample).__name__}, which has no field names; write this stage before to_tuple")
    return sample


def _first_of(choice: tuple[str, ...], sample: Mapping[str, Any]) -> str:
    checked_dict(sample)
    for given in choice:
        for name in (given, given.lower()):
            if name in sample:
                return name
    found = [field for field in sample if not str(field).startswith("__")]
    raise LookupError(f"it has no field {';'.join(choice)!r}, only {found}")


@dataclass(frozen=True)
class Rename:
    fields: tuple[tuple[str, tuple[str, ...]], ...]  # each new name with its choice of old ones

    @classmethod
    def of(cls, fields: Mapping[str, str]) -> Self:
        if len(choices := Fields.of(list(fields.values()), "rename").choices) != len(fields):
            raise ConfigError(f'rename takes one field for each name, as in image="jpg;png", but got {fields}.')
        return cls(tuple(zip(fields, choices, strict=True)))

    def apply(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {new: sample[_first_of(choice, sample)] for new, choice in self.fields}
        # All of a choice goes, so that samples with a jpg and samples with both come out alike.
        gone = {name for _, choice in self.fields for old in choice for name in (old, old.lower()) if old[:2] != "__"}
        return {name: value for name, value in sample.items() if name not in gone} | renamed


@dataclass(frozen=True)
class MapFields:
    functions: tuple[tuple[str, Callable[[Any], Any]], ...]

    @classmethod
    def of(cls, functions: Mapping[str, Callable[[Any], Any]]) -> Self:
        if not functions or not all(map(callable, functions.values())):
            raise ConfigError(f"map_dict takes a function for each field, as in image=augment, but got {functions}.")
        return cls(tuple(functions.items()))

    def apply(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        mapped = dict(checked_dict(sample))
        for spelled, function in self.functions:
            field = field_in(mapped, spelled)
            mapped[field] = function(mapped[field])
        return mapped
