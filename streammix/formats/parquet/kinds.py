"""Compare the column types of two files. They may differ in a number's width and the like, at any depth."""

import re
from typing import Any

# A plain kind's name; a list of its items' one kind; or a struct's fields by name.
Kind = str | list["Kind"] | dict[str, "Kind"]

_PLAIN_KINDS = {
    "number": re.compile(r"u?int\d|float|double|halffloat"),
    "text": re.compile(r"(large_)?string"),
    "bytes": re.compile(r"(large_|fixed_size_)?binary"),
    "decimal": re.compile(r"decimal"),
}


def kind_of(arrow_type: Any) -> Kind:
    """`large_list<struct<role: string, score: float>>` gives `[{"role": "text", "score": "number"}]`."""
    from pyarrow import types

    if types.is_dictionary(arrow_type):
        return kind_of(arrow_type.value_type)
    if hasattr(arrow_type, "storage_type"):  # an extension type
        return kind_of(arrow_type.storage_type)
    if types.is_map(arrow_type):
        return [{"map key": kind_of(arrow_type.key_type), "map value": kind_of(arrow_type.item_type)}]
    if types.is_struct(arrow_type):
        return {field.name: kind_of(field.type) for field in arrow_type}
    if hasattr(arrow_type, "value_type"):
        return [kind_of(arrow_type.value_type)]
    spelled = str(arrow_type)
    for name, spellings in _PLAIN_KINDS.items():
        if spellings.match(spelled):
            return name
    return re.split(r"\W", spelled)[0]


def are_alike(first: Kind, second: Kind) -> bool:
    """A writer that saw only nulls or empty lists could not tell their type, so "null" is like anything."""
    if "null" in (first, second):
        return True
    if isinstance(first, list) and isinstance(second, list):
        return are_alike(first[0], second[0])
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_alike(first[name], second[name]) for name in first)
    return first == second
