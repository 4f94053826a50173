"""Find a sample's fields by the names that a user has typed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from streammix.errors import ConfigError


@dataclass(frozen=True)
class Fields:
    """Field names, in any case and with or without a leading dot. "jpg;png" accepts either.

    Both ["jpg; .png", "cls"] and "jpg;png cls" give the choices (("jpg", "png"), ("cls",)).
    """

    choices: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, names: str | Iterable[str], what: str) -> Self:
        listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
        if not listed or not all(isinstance(name, str) and name.strip() for name in listed):
            raise ConfigError(f'{what} takes field names such as "jpg;png" and "cls", but got {names!r}.')
        choices = []
        for name in listed:
            without_inner_spaces = ";".join(part.strip() for part in name.split(";"))
            for word in without_inner_spaces.split():
                choices.append(tuple(part.removeprefix(".") for part in word.split(";")))
        return cls(tuple(choices))

    def pick(self, sample: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple([sample[first_of(choice, sample)] for choice in self.choices])

    def require(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        self.pick(sample)
        return sample


def lowercase_names(only: str | Iterable[str]) -> set[str]:
    """All the names in `decode`'s `only`."""
    if not only:
        return set()
    return {name.lower() for choice in Fields.of(only, "only").choices for name in choice}


def field_in(sample: Mapping[str, Any], spelled: str) -> str:
    """The sample's own name for one field that a user has spelled."""
    if isinstance(sample, Mapping) and spelled in sample:
        return spelled
    return first_of(tuple(part.strip().removeprefix(".") for part in spelled.split(";")), sample)


def checked_dict(sample: Any) -> Mapping[str, Any]:
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"it is a {type(sample).__name__}, which has no field names; write this stage before to_tuple, or make "
            "dicts in a map"
        )
    return sample


def first_of(choice: tuple[str, ...], sample: Mapping[str, Any]) -> str:
    """The first of these names that the sample has."""
    checked_dict(sample)
    for given in choice:
        for name in (given, given.lower()):
            if name in sample:
                return name
    found = [field for field in sample if not str(field).startswith("__")]
    raise LookupError(f"it has no field {';'.join(choice)!r}, only {found}")
