"""Counts that publishers put beside their shards. Nothing checks them, so only an epoch's length rests on them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from streammix.errors import StorageError
from streammix.storage.faults import MissingError
from streammix.storage.files import SHARD_NAME, File, is_http
from streammix.storage.store import Store, concurrently

_LARGEST = 256 << 20
_AT_ONCE = 64


def count_beside(store: Store, files: Sequence[File]) -> int | None:
    """From open_clip's `sizes.json` or img2dataset's `NAME_stats.json`. None unless every shard has a count."""
    sizes_in = cache(lambda folder: _json_object(store, f"{folder}/sizes.json"))

    def count(file: File) -> int | None:
        is_signed = is_http(file.url) and "?" in file.url
        if is_signed:  # a signature opens one file only
            return None
        folder, _, name = file.url.rpartition("/")
        stated = sizes_in(folder).get(name)
        if stated is None and SHARD_NAME.search(name):
            stated = _json_object(store, f"{SHARD_NAME.sub('', file.url)}_stats.json").get("successes")
        return _plausible_count(stated, file)

    if count(files[0]) is None:  # most sources have no counts, and the first file tells
        return None
    counts = concurrently(count, files, _AT_ONCE)
    if None in counts:
        return None
    return sum(filter(None, counts)) or None


def _plausible_count(stated: Any, file: File) -> int | None:
    if isinstance(stated, str) and stated.isdecimal() and len(stated) < 20:
        stated = int(stated)
    if type(stated) is int and 0 <= stated <= file.size:
        return stated
    return None


def _json_object(store: Store, url: str) -> dict[str, Any]:
    """Empty if the file is missing or is something else."""
    missing: type[Exception] = MissingError
    if is_http(url):  # web hosts answer a missing path with any status, or with a page
        missing = StorageError
    with suppress(missing, ValueError, RecursionError):
        file = store.stat(url)
        if file and file.size <= _LARGEST:
            content = json.loads(store.read(file, 0, file.size))
            if isinstance(content, dict):
                return content
    return {}
