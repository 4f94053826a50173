"""The types that a value in a mix file can have, each with its description for error messages."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec


@dataclass(frozen=True)
class ValueType:
    type: Any  # what msgspec checks the value against
    description: str


Text = Annotated[str, msgspec.Meta(min_length=1)]
Table = dict[str, Any]

COUNT = ValueType(Annotated[int, msgspec.Meta(ge=0)], "a whole number, 0 or more")
POSITIVE_COUNT = ValueType(Annotated[int, msgspec.Meta(ge=1)], "a whole number, 1 or more")
NUMBER = ValueType(Annotated[float, msgspec.Meta(ge=0)], "a number, 0 or more")
POSITIVE_NUMBER = ValueType(Annotated[float, msgspec.Meta(gt=0)], "a number, above 0")
BOUNDS = ValueType(tuple[float, float], "two numbers, [least, most]")
SIZE = ValueType(int | float | str, 'a number of bytes or a size such as "256MB"')
FLAG = ValueType(bool, "true or false")
TABLE = ValueType(Table, "a table")
TEXTS = ValueType(Text | Annotated[list[Text], msgspec.Meta(min_length=1)], "a string or a list of strings")
FIELD_NAME = ValueType(Text, "a field's name")


def one_of(*choices: str) -> ValueType:
    quoted = [f'"{choice}"' for choice in choices]
    return ValueType(Literal[choices], f"{', '.join(quoted[:-1])} or {quoted[-1]}")
