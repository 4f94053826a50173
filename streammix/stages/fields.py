"""The stages that rename a sample's fields, and that map some of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from streammix.errors import ConfigError
from streammix.fields import Fields, checked_dict, field_in, first_of


@dataclass(frozen=True)
class Rename:
    fields: tuple[tuple[str, tuple[str, ...]], ...]  # each new name with its choice of old ones

    @classmethod
    def of(cls, fields: Mapping[str, str]) -> Self:
        choices = Fields.of(list(fields.values()), "rename").choices
        if len(choices) != len(fields):
            raise ConfigError(f'rename takes one field for each name, as in image="jpg;png", but got {fields}.')
        return cls(tuple(zip(fields, choices, strict=True)))

    def apply(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {new: sample[first_of(choice, sample)] for new, choice in self.fields}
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
