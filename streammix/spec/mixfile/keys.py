"""The keys that a mix file may have, and the words for a wrong one."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from streammix.errors import ConfigError
from streammix.settings import Limits
from streammix.storage.files import printable, redact


class Kind(NamedTuple):
    type: Any
    words: str


class Table(NamedTuple):
    """The arguments of the function that a key is named after."""

    keys: Mapping[str, Kind]
    needed: tuple[str, ...] = ()
    example: str = ""


_Text = Annotated[str, msgspec.Meta(min_length=1)]
_Word = Annotated[str, msgspec.Meta(pattern=r"^\D")]  # not a number in quotes
_Table = dict[str, Any]
_COUNT = Kind(Annotated[int, msgspec.Meta(ge=0)], "a whole number, 0 or more")
_POSITIVE = Kind(Annotated[int, msgspec.Meta(ge=1)], "a whole number, 1 or more")
_NUMBER = Kind(Annotated[float, msgspec.Meta(ge=0)], "a number, 0 or more")
_ABOVE_0 = Kind(Annotated[float, msgspec.Meta(gt=0)], "a number, above 0")
_SIZE = Kind(int | float | str, 'a number of bytes or a size such as "256MB"')
_FLAG = Kind(bool, "true or false")
_TABLE = Kind(_Table, "a table")
_TEXTS = Kind(_Text | Annotated[list[_Text], msgspec.Meta(min_length=1)], "a string or a list of strings")
_NAME = Kind(_Text, "a field's name")
_ON_ERROR = Kind(Literal["raise", "skip"], '"raise" or "skip"')
_BOUNDS = Kind(tuple[float, float], "two numbers, [least, most]")
_POOLED = Kind(_Text | _Table, "a field's name, or a table with field and pool")

TOP = {
    "format": _POSITIVE,
    "sources": Kind(_Table, "a table for each source, written [sources.NAME]"),
    "schedule": Kind(list[_Table], "a list of tables, each written [[schedule]]"),
    "ramp": _FLAG,
    "balance": Kind(_Table, "a table with sizes and total"),
    "batch_size": _POSITIVE,
    "batch_length": _ABOVE_0,
    "one_source": _FLAG,
    "steps_per_epoch": _POSITIVE,
    "until": Kind(Literal["longest", "shortest", "once"], '"longest", "shortest" or "once"'),
    "pad": _FLAG,
    "seed": _COUNT,
    "lanes": _POSITIVE,
    "rank": _COUNT,
    "world_size": _POSITIVE,
    "buffer": _SIZE,
    "by_source": _FLAG,
}
_FILES = {
    "urls": _TEXTS,
    "format": Kind(Literal["tar", "parquet", "jsonl"], '"tar", "parquet" or "jsonl"'),
    "columns": _TEXTS,
    "on_error": _ON_ERROR,
    "storage_options": _TABLE,
    "cache": Kind(_Text | _Table, "a folder, or a table with folder and size"),
    "limits": _TABLE,
}
SOURCE = _FILES | {
    "count": Kind(_COUNT.type, f"{_COUNT.words} (for other shares, use weight)"),
    "weight": _NUMBER,
    "shuffle": Kind(bool | _Table, "true or false, or a table such as { pool = 1000 }"),
    "index": Kind(bool | _Text, "true, false or the index's location"),
    "fields": _TEXTS,
    "join": Kind(_Table | list[_Table], "a table with the sidecars' urls, or a list of them"),
    "decode": Kind(bool | _Text | list[_Text] | _Table, 'true, a spec such as "audio", a list of specs, or a table'),
    "pack_tokens": Kind(_Table, "a table with length and field"),
    "sort_by": _POOLED,
    "group_by": _POOLED,
    "decode_image": Kind(_Table, "a table with field and size"),
}
JOIN = Table(
    _FILES | {"on": _NAME, "missing": Kind(Literal["raise", "drop", "keep"], '"raise", "drop" or "keep"')},
    ("urls",),
    'urls = "captions/*.parquet", on = "key"',
)
STAGES = {
    "decode": Table({"specs": _TEXTS, "only": _TEXTS, "threads": _POSITIVE, "on_error": _ON_ERROR}),
    "pack_tokens": Table(
        {
            "length": _POSITIVE,
            "field": _NAME,
            "separator": _COUNT,
            "also": Kind(dict[str, float], "a table with a filler for each field, such as { labels = -100 }"),
            "whole": _FLAG,
            "pad_token": Kind(int, "a whole number"),
        },
        ("length", "field"),
        'length = 4096, field = "ids"',
    ),
    "shuffle": Table({"pool": _POSITIVE}, ("pool",), "pool = 1000"),
    "sort_by": Table({"field": _NAME, "pool": _POSITIVE}, ("field",), 'field = "json.seconds", pool = 2000'),
    "group_by": Table({"field": _NAME, "pool": _POSITIVE}, ("field",), 'field = "json.bucket", pool = 2000'),
    "decode_image": Table(
        {
            "field": _NAME,
            "size": Kind(int | list[int] | _Word, "a side or [height, width] in pixels, or the field that holds one"),
            "to": _NAME,
            "box": _NAME,
            "crop": Kind(Literal["center", "random"], '"center" or "random"'),
            "scale": _BOUNDS,
            "ratio": _BOUNDS,
            "flip": _FLAG,
            "threads": _POSITIVE,
            "on_error": _ON_ERROR,
        },
        ("field", "size"),
        'field = "jpg;png", size = 224',
    ),
}
BALANCE = Table(
    {
        "sizes": Kind(dict[str, float], "a table with a number for each source"),
        "total": _ABOVE_0,
        "temperature": _ABOVE_0,
        "max_passes": Kind(float | dict[str, float], "a number, or a table with one for some sources"),
    },
    ("sizes", "total"),
    "sizes = { en = 900, sw = 100 }, total = 1000",
)
CACHE = {"folder": Kind(_Text, "a path"), "size": _SIZE}
LIMITS = {
    name: _SIZE if name.endswith("_bytes") else _NUMBER if isinstance(default, float) else _COUNT
    for name, default in vars(Limits()).items()
}
CHANGE = {"step": _COUNT, "counts": _TABLE, "weights": _TABLE, "balance": TOP["balance"]}

_CODE = ("map", "flat_map", "map_dict", "select", "rename", "to_tuple", "stages", "collate_fn", "allow_pickle")


def arguments_in(given: dict[str, Any], table: Table, place: str) -> dict[str, Any]:
    arguments = checked(given, table.keys, f"{place}.")
    if lacking := [key for key in table.needed if key not in given]:
        raise ConfigError(f"{place} needs {' and '.join(lacking)}, as in {{ {table.example} }}.")
    return arguments


def checked(table: dict[str, Any], kinds: Mapping[str, Kind], place: str) -> dict[str, Any]:
    for key, value in table.items():
        if key not in kinds:
            raise ConfigError(f"{place}{printable(key)} is not a known key. {_advice(key, kinds)}")
        check(value, kinds[key], place + printable(key))
    return dict(table)


def check(value: object, kind: Kind, place: str) -> None:
    try:
        msgspec.convert(value, kind.type, builtin_types=())
    except msgspec.ValidationError:
        # Tables and storage options may hold credentials.
        shown = f"a {type(value).__name__}" if place.endswith("storage_options") else _spelled(value)
        fix = ""
        if isinstance(value, str) and get_origin(kind.type) is Literal:
            fix = " " + nearest(value, get_args(kind.type))
        elif isinstance(value, str) and kind.words.startswith(("a whole number", "a number,", "true or")):
            fix = " Write it without quotes."
        raise ConfigError(f"{place} must be {kind.words}, but is {shown}.{fix}") from None


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        return "a table"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value[:3]))}{', ...' * (len(value) > 3)}]"
    return printable(f'"{redact(value):.80}"' if isinstance(value, str) else str(value).lower())


def _advice(key: str, kinds: Mapping[str, Kind]) -> str:
    if key in _CODE:
        return "A mix file runs no code: pass stages= or collate_fn= to Mix.from_file."
    if kinds is not TOP and key in TOP and not (key == "format" and kinds is not CHANGE):
        return "It belongs to the whole mix: move it to the top of the file, above the first [table]."
    if kinds is not SOURCE and kinds is not CHANGE and key in SOURCE:
        return "It belongs to a source: move it right under [sources.NAME]."
    tables = STAGES | {"join": JOIN} if kinds is SOURCE else {"balance": BALANCE} if kinds is TOP else {}
    if (homes := [name for name, table in tables.items() if key in table.keys]) and f"{key}s" not in kinds:
        return f"It belongs in {' or '.join(homes)} = {{ ... }}."
    return nearest(key, kinds)


def nearest(word: str, choices: Collection[str]) -> str:
    near = get_close_matches(word, choices, 1) or get_close_matches(word.lower(), choices, 1)
    return f"Did you mean {near[0]!r}?" if near else f"The choices are {printable(', '.join(choices))}."
