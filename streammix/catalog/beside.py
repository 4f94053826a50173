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
    sizes = cache(lambda folder: _table(store, f"{folder}/sizes.json"))

    def count(file: File) -> int | None:
        folder, _, name = file.url.rpartition("/")
        if is_http(file.url) and "?" in file.url:  # a signature opens one file only
            return None
        if (found := sizes(folder).get(name)) is None and SHARD_NAME.search(name):
            found = _table(store, f"{SHARD_NAME.sub('', file.url)}_stats.json").get("successes")
        found = int(found) if isinstance(found, str) and found.isdecimal() and len(found) < 20 else found
        return found if type(found) is int and 0 <= found <= file.size else None

    if count(files[0]) is None or None in (counts := concurrently(count, files, _AT_ONCE)):
        return None
    return sum(filter(None, counts)) or None


def _table(store: Store, url: str) -> dict[str, Any]:
    """Empty if it is missing or is something else. Web hosts answer a missing path with any status, or a page."""
    with suppress(StorageError if is_http(url) else MissingError, ValueError, RecursionError):
        if (file := store.stat(url)) and file.size <= _LARGEST:
            return table if isinstance(table := json.loads(store.read(file, 0, file.size)), dict) else {}
    return {}
