"""Check a mix file's tables against their keys, and say how to mend what is wrong."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

import msgspec

from streammix.errors import ConfigError
from streammix.spec.mixfile.keys import BALANCE, CHANGE, JOIN, SOURCE, STAGES, TOKENS, TOP, Signature
from streammix.spec.value_types import ValueType
from streammix.storage.files import printable, redact

_NEED_CODE = ("map", "flat_map", "map_dict", "select", "rename", "to_tuple", "stages", "collate_fn", "allow_pickle")
_ITEMS_SHOWN = 3


def checked_arguments(given: dict[str, Any], signature: Signature, place: str) -> dict[str, Any]:
    arguments = checked_table(given, signature.keys, f"{place}.")
    missing = [key for key in signature.required if key not in given]
    if missing:
        raise ConfigError(f"{place} needs {' and '.join(missing)}, as in {{ {signature.example} }}.")
    return arguments


def checked_table(table: dict[str, Any], keys: Mapping[str, ValueType], prefix: str) -> dict[str, Any]:
    """A copy of the table. `prefix` stands before a key in messages, as in "sources.web."."""
    for key, value in table.items():
        if key not in keys:
            raise ConfigError(f"{prefix}{printable(key)} is not a known key. {_advice_for_key(key, keys)}")
        check_value(value, keys[key], prefix + printable(key))
    return dict(table)


def check_value(value: object, expected: ValueType, place: str) -> None:
    try:
        msgspec.convert(value, expected.type, builtin_types=())
    except msgspec.ValidationError:
        may_hold_credentials = place.endswith("storage_options")
        shown = f"a {type(value).__name__}" if may_hold_credentials else _as_toml(value)
        advice = _advice_for_value(value, expected)
        raise ConfigError(f"{place} must be {expected.description}, but is {shown}. {advice}".rstrip()) from None


def nearest(word: str, choices: Collection[str]) -> str:
    """A sentence that suggests what was meant."""
    near = get_close_matches(word, choices, 1) or get_close_matches(word.lower(), choices, 1)
    if near:
        return f"Did you mean {near[0]!r}?"
    return f"The choices are {printable(', '.join(choices))}."


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        return "a table"  # it may hold credentials
    if isinstance(value, list):
        items = [_as_toml(item) for item in value[:_ITEMS_SHOWN]]
        if len(value) > _ITEMS_SHOWN:
            items.append("...")
        return f"[{', '.join(items)}]"
    if isinstance(value, str):
        return printable(f'"{redact(value):.80}"')
    return printable(str(value).lower())


def _advice_for_value(value: object, expected: ValueType) -> str:
    if not isinstance(value, str):
        return ""
    if get_origin(expected.type) is Literal:
        return nearest(value, get_args(expected.type))
    if expected.description.startswith(("a whole number", "a number,", "true or")):
        return "Write it without quotes."
    return ""


def _advice_for_key(key: str, keys: Mapping[str, ValueType]) -> str:
    if key in _NEED_CODE:
        return "A mix file runs no code: pass stages= or collate_fn= to Mix.from_file."
    means_format_of_shards = key == "format" and keys is not CHANGE
    if key in TOP and keys is not TOP and not means_format_of_shards:
        return "It belongs to the whole mix: move it to the top of the file, above the first [table]."
    if key in SOURCE and keys is not SOURCE and keys is not CHANGE:
        return "It belongs to a source: move it right under [sources.NAME]."
    homes = [name for name, signature in _tables_within(keys).items() if key in signature.keys]
    only_lacks_plural = f"{key}s" in keys
    if homes and not only_lacks_plural:
        return f"It belongs in {' or '.join(homes)} = {{ ... }}."
    return nearest(key, keys)


def _tables_within(keys: Mapping[str, ValueType]) -> dict[str, Signature]:
    if keys is SOURCE:
        return STAGES | {"join": JOIN, "tokens": TOKENS}
    if keys is TOP:
        return {"balance": BALANCE}
    return {}
