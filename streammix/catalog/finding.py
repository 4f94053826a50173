"""The one rule for which files a path, a folder or a pattern means, and for their format.

- A file that is named is always read.
- A pattern means its matches. Among files of rows, a wildcard skips names that begin with `_`, as pyarrow does.
- A folder means its files of one format, or those in its partitions (`lang=de/`). See `folders.py`.
"""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from streammix.catalog.folders import shards_in_folder
from streammix.catalog.lakes import refuse_versioned_tables
from streammix.catalog.partitions import partition_columns
from streammix.errors import ConfigError
from streammix.formats.protocol import Sample, ShardFormat
from streammix.formats.registry import FORMATS, formats_of
from streammix.storage.files import File, show
from streammix.storage.listing import Match, Urls, look_up, ready_to_read
from streammix.storage.store import Store


class FoundShards(NamedTuple):
    files: list[File]
    format: type[ShardFormat]
    partitions: dict[str, Sample]  # by a file's folder, the columns that its path gives to its rows


def find_shards(urls: Urls, store: Store, format_name: str | None = None) -> FoundShards:
    allowed = [format for format in FORMATS if format_name in (None, format.name)]
    if not allowed:
        raise ConfigError(f"format must be one of {[format.name for format in FORMATS]}, but is {format_name!r}.")
    matches = []
    for match in look_up(urls, store):
        if match.kind == "folder":
            match = match._replace(files=shards_in_folder(match, store, allowed))
        matches.append(match)

    without_leftovers = [_without_underscored(match) for match in matches]
    named = formats_of(_files_of(without_leftovers)) or formats_of(_files_of(matches))
    format = next((format for format in named if format in allowed), allowed[0])
    partitions = {}
    if format.has_rows:
        matches = without_leftovers
        for match in matches:
            if not match.files:
                raise ConfigError(
                    f"{show(match.name)} matches only names that begin with '_', which a wildcard skips among files of "
                    "rows. Spell the '_' out in the pattern, or list the files."
                )
            if match.kind == "pattern":
                refuse_versioned_tables(match.root, match.files, store)
        partitions = partition_columns(matches)
    return FoundShards(ready_to_read(_files_of(matches), store), format, partitions)


def _files_of(matches: list[Match]) -> list[File]:
    return [file for match in matches for file in match.files]


def _without_underscored(match: Match) -> Match:
    """Without Spark's `_SUCCESS`, `_temporary/` and the like, unless the pattern itself spells the `_`."""
    if match.kind != "pattern":
        return match
    spelled = [part for part in match.name[len(match.root) :].split("/") if part.startswith("_")]

    def is_wanted(file: File) -> bool:
        underscored = re.findall(r"/(_[^/]*)", file.url[len(match.root) :])
        return all(any(fnmatchcase(name, part) for part in spelled) for name in underscored)

    return match._replace(files=[file for file in match.files if is_wanted(file)])
