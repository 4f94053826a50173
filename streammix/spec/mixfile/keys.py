"""The keys that each table of a mix file may have."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec

from streammix.settings import Limits
from streammix.spec.mix_spec import options_in_files
from streammix.spec.value_types import (
    BOUNDS,
    COUNT,
    FIELD_NAME,
    FLAG,
    NUMBER,
    POSITIVE_COUNT,
    POSITIVE_NUMBER,
    SIZE,
    TABLE,
    TEXTS,
    Table,
    Text,
    ValueType,
    one_of,
)


class Signature(NamedTuple):
    """A table that holds the arguments of the function that it is named after."""

    keys: Mapping[str, ValueType]
    required: tuple[str, ...] = ()
    example: str = ""


def _type_of_limit(name: str, default: object) -> ValueType:
    if name.endswith("_bytes"):
        return SIZE
    if isinstance(default, float):
        return NUMBER
    return COUNT


_Word = Annotated[str, msgspec.Meta(pattern=r"^\D")]  # not a number in quotes
_ON_ERROR = one_of("raise", "skip")
_POOLED = ValueType(Text | Table, "a field's name, or a table with field and pool")

TOP = {
    "format": POSITIVE_COUNT,
    "sources": ValueType(Table, "a table for each source, written [sources.NAME]"),
    "schedule": ValueType(list[Table], "a list of tables, each written [[schedule]]"),
    "ramp": FLAG,
    "balance": ValueType(Table, "a table with sizes and total"),
    **options_in_files(),
}
_FILES = {
    "urls": TEXTS,
    "format": one_of("tar", "parquet", "jsonl"),
    "columns": TEXTS,
    "on_error": _ON_ERROR,
    "storage_options": TABLE,
    "cache": ValueType(Text | Table, "a folder, or a table with folder and size"),
    "limits": TABLE,
}
SOURCE = _FILES | {
    "count": ValueType(COUNT.type, f"{COUNT.description} (for other shares, use weight)"),
    "weight": NUMBER,
    "shuffle": ValueType(bool | Table, "true or false, or a table such as { pool = 1000 }"),
    "index": ValueType(bool | Text, "true, false or the index's location"),
    "lazy": TEXTS,
    "fields": TEXTS,
    "tokens": ValueType(Table, "a table such as { length = 4096 }"),
    "join": ValueType(Table | list[Table], "a table with the sidecars' urls, or a list of them"),
    "split": ValueType(Table, "a table such as { start = 0, stop = 0.99 }"),
    "fetch": ValueType(Table | list[Table], "a table with field and root, or a list of them"),
    "decode": ValueType(bool | Text | list[Text] | Table, 'true, a spec such as "audio", a list of specs, or a table'),
    "pack_tokens": ValueType(Table, "a table with length and field"),
    "sort_by": _POOLED,
    "group_by": _POOLED,
    "decode_image": ValueType(Table | list[Table], "a table with field and size, or a list of them"),
    "decode_video": ValueType(Table | list[Table], "a table with field, size and frames, or a list of them"),
}
JOIN = Signature(
    _FILES | {"on": FIELD_NAME, "missing": one_of("raise", "drop", "keep")},
    ("urls",),
    'urls = "captions/*.parquet", on = "key"',
)
TOKENS = Signature(
    {
        "length": POSITIVE_COUNT,
        "dtype": ValueType(Text, 'an integer type, such as "uint16"'),
        "separator": COUNT,
        "field": FIELD_NAME,
        "targets": FIELD_NAME,
    },
    ("length",),
    'length = 4096, dtype = "uint16"',
)
ONLY_FOR_SHARDS = ("format", "columns", "on_error", "index", "lazy", "fields", "join")
_DECODER = {  # what images and videos share
    "field": FIELD_NAME,
    "size": ValueType(int | list[int] | _Word, "a side or [height, width] in pixels, or the field that holds one"),
    "to": FIELD_NAME,
    "keep": FLAG,
    "box": FIELD_NAME,
    "crop": one_of("center", "random"),
    "scale": BOUNDS,
    "ratio": BOUNDS,
    "flip": FLAG,
    "threads": POSITIVE_COUNT,
    "on_error": _ON_ERROR,
}
STAGES = {
    "fetch": Signature(
        {
            "field": FIELD_NAME,
            "root": ValueType(Text, "a folder's path or URL"),
            "lazy": FLAG,
            "threads": POSITIVE_COUNT,
            "storage_options": TABLE,
            "cache": _FILES["cache"],
            "on_error": _ON_ERROR,
        },
        ("field", "root"),
        'field = "image", root = "images"',
    ),
    "split": Signature({"start": NUMBER, "stop": NUMBER, "by": FIELD_NAME}, ("start", "stop"), "start = 0, stop = 0.9"),
    "decode": Signature({"specs": TEXTS, "only": TEXTS, "threads": POSITIVE_COUNT, "on_error": _ON_ERROR}),
    "pack_tokens": Signature(
        {
            "length": POSITIVE_COUNT,
            "field": FIELD_NAME,
            "separator": COUNT,
            "also": ValueType(dict[str, float], "a table with a filler for each field, such as { labels = -100 }"),
            "whole": FLAG,
            "pad_token": ValueType(int, "a whole number"),
            "targets": FIELD_NAME,
            "keep": TEXTS,
        },
        ("length", "field"),
        'length = 4096, field = "ids"',
    ),
    "shuffle": Signature({"pool": POSITIVE_COUNT}, ("pool",), "pool = 1000"),
    "sort_by": Signature(
        {"field": FIELD_NAME, "pool": POSITIVE_COUNT}, ("field",), 'field = "json.seconds", pool = 2000'
    ),
    "group_by": Signature(
        {"field": FIELD_NAME, "pool": POSITIVE_COUNT}, ("field",), 'field = "json.bucket", pool = 2000'
    ),
    "decode_image": Signature(
        {
            **_DECODER,
            "max_pixels": POSITIVE_COUNT,
            "multiple": POSITIVE_COUNT,
            "views": POSITIVE_COUNT,
            "mask": FIELD_NAME,
        },
        ("field",),
        'field = "jpg;png", size = 224',
    ),
    "decode_video": Signature(
        {
            **_DECODER,
            "frames": POSITIVE_COUNT,
            "fps": POSITIVE_NUMBER,
            "start": ValueType(_Word, '"first", "center", "random", or the field that holds the seconds'),
        },
        ("field", "size", "frames"),
        'field = "mp4;webm", size = 224, frames = 16',
    ),
}
BALANCE = Signature(
    {
        "sizes": ValueType(dict[str, float], "a table with a number for each source"),
        "total": POSITIVE_NUMBER,
        "temperature": POSITIVE_NUMBER,
        "max_passes": ValueType(float | dict[str, float], "a number, or a table with one for some sources"),
    },
    ("sizes", "total"),
    "sizes = { en = 900, sw = 100 }, total = 1000",
)
CACHE = {"folder": ValueType(Text, "a path"), "size": SIZE}
LIMITS = {name: _type_of_limit(name, default) for name, default in vars(Limits()).items()}
CHANGE = {"step": COUNT, "counts": TABLE, "weights": TABLE, "balance": TOP["balance"]}
