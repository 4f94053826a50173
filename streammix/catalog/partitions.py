"""The columns that Spark and pyarrow keep in the names of folders, read as `pyarrow.parquet.read_table` reads them.

The rows of `table/lang=de/year=2024/0.parquet` have the columns `{"lang": "de", "year": 2024}`.
"""

import os
import re
from urllib.parse import unquote

from streammix.formats.protocol import Sample
from streammix.storage.files import is_http, redact
from streammix.storage.listing import Match

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,30}")


def is_partition(folder: str) -> bool:
    return bool(_pairs_in(folder, start=folder.rfind("/")))


def partition_columns(matches: list[Match]) -> dict[str, Sample]:
    """By a file's folder. Empty if no folder is a partition."""
    roots = {file.shown.rpartition("/")[0]: redact(match.root) for match in matches for file in match.files}
    # Partitions that are listed one by one, as in `table/lang={de,en}`, keep the column that tells them apart.
    common = os.path.commonprefix([f"{root}/" for root in roots.values()]).rfind("/")  # noqa: RUF071
    texts = {folder: _pairs_in(folder, common) for folder in roots}
    are_alike = len({frozenset(pairs) for pairs in texts.values()}) == 1
    if not are_alike:
        texts = {folder: _pairs_in(folder, len(root)) for folder, root in roots.items()}

    columns: dict[str, Sample] = {}
    for name in dict.fromkeys(name for pairs in texts.values() for name in pairs):
        values = {folder: pairs[name] for folder, pairs in texts.items() if pairs.get(name, _NULL) != _NULL}
        are_numbers = all(map(_is_int32, values.values()))
        for folder in texts:
            value: str | int | None = values.get(folder)
            if value is not None and are_numbers:
                value = int(value)
            columns.setdefault(folder, {})[name] = value
    return columns


def _pairs_in(folder: str, start: int) -> dict[str, str]:
    """The names and values in the path from `start` on."""
    path = folder[start + 1 :]
    if is_http(folder):  # a link is quoted once more than the name on the server's disk
        path = unquote(path)
    pairs = [part.partition("=") for part in path.split("/")]
    return {unquote(name): unquote(value) for name, equals, value in pairs if name and equals}


def _is_int32(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and -(2**31) <= int(text) < 2**31
