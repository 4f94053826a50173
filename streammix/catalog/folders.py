"""Which files a folder means. Where it could mean several things, it is refused, with a pattern for each of them."""

import re
from collections import defaultdict
from urllib.parse import unquote

from streammix.catalog.lakes import refuse_versioned_tables
from streammix.catalog.partitions import is_partition
from streammix.catalog.suggesting import SPLIT, pattern_for
from streammix.errors import ConfigError
from streammix.formats.impostors import WHAT_IS_READ
from streammix.formats.protocol import ShardFormat
from streammix.formats.registry import FORMATS
from streammix.storage.backends import Listing
from streammix.storage.faults import MissingError
from streammix.storage.files import File, printable, show
from streammix.storage.globbing import list_folder
from streammix.storage.listing import Match
from streammix.storage.store import Store, concurrently

Format = type[ShardFormat]

# The search for shards in ordinary sub-folders ends here, since a tree of loose files may be of any size.
_MOST_FOLDERS_SEARCHED = 1000
_MOST_FILES_SEARCHED = 100_000
_FOLDERS_AT_ONCE = 32

_PLAIN_JSON = re.compile(r"(?<!/dataset_info)(?<!/dataset_infos)\.json$", re.IGNORECASE)


def shards_in_folder(folder: Match, store: Store, allowed: list[Format]) -> list[File]:
    """Its tars if it has any, and otherwise its files of the one format that it has.

    Args:
        allowed: all formats, or just the one that the user named.
    """
    below = _files_below(folder, store)
    inside = _by_format(folder.root, folder.files, allowed)
    deeper = _by_format(folder.root, below, allowed)
    if not inside and not deeper and [format.name for format in allowed] == ["jsonl"]:
        # By itself, the name .json does not tell lines from a single document. Here the user has told.
        inside = _by_format(folder.root, folder.files, allowed, _PLAIN_JSON)
        deeper = _by_format(folder.root, below, allowed, _PLAIN_JSON)
    if not inside and not deeper:
        raise _no_shards(folder, below, allowed)

    present = list(inside or deeper)
    format = present[0]
    if format.has_rows and len(present) > 1:
        formats = " and ".join(format.name for format in present)
        raise ConfigError(f"The folder {show(folder.root)} holds {formats} files. Pass format=, or use a pattern.")
    direct, nested = inside.get(format, []), deeper.get(format, [])
    refuse_versioned_tables(folder.root, direct + nested, store)

    names = _names_below(folder.root, direct + nested)
    is_table = format.has_rows and not direct and all(_lies_in_partitions(folder.root, file) for file in nested)
    _refuse_several_splits(folder.root, names)
    if nested and not is_table:
        raise _subfolder_refusal(folder.root, names)
    return direct or nested


def _files_below(folder: Match, store: Store) -> list[File]:
    """All files in its partitions, and those of its other sub-folders as far as the search goes. Sorted by name."""

    def list_ordinary(url: str) -> Listing:
        try:
            return list_folder(url, store)
        except MissingError:  # such as lost+found, which only root may open
            return Listing([], [])

    files: list[File] = []
    ordinary = [url for url in folder.subfolders if not is_partition(url)]
    partitions = [url for url in folder.subfolders if is_partition(url)]
    partitions_listed = 0
    while partitions:
        partitions_listed += len(partitions)
        if partitions_listed > store.limits.urls:
            raise ConfigError(f"{show(folder.root)} has over {store.limits.urls:,} partitions. Raise Limits(urls=...).")
        listings = concurrently(lambda url: list_folder(url, store), partitions)
        files += [file for listing in listings for file in listing.files]
        subfolders = [url for listing in listings for url in listing.folders]
        ordinary += [url for url in subfolders if not is_partition(url)]
        partitions = [url for url in subfolders if is_partition(url)]

    folders_searched, most_files = 0, len(files) + _MOST_FILES_SEARCHED
    while ordinary and folders_searched < _MOST_FOLDERS_SEARCHED and len(files) < most_files:
        batch, ordinary = ordinary[:_FOLDERS_AT_ONCE], ordinary[_FOLDERS_AT_ONCE:]
        folders_searched += len(batch)
        for listing in concurrently(list_ordinary, batch):
            files += listing.files
            ordinary += listing.folders
    return sorted(files)


def _by_format(
    root: str, files: list[File], allowed: list[Format], names: re.Pattern[str] | None = None
) -> dict[Format, list[File]]:
    """The files that are named like each format, or like `names`."""
    found = {}
    for format in allowed:
        shards = [file for file in files if (names or format.names).search(file.shown)]
        if format.has_rows:  # Spark's _temporary/ and the like
            shards = [file for file in shards if "/_" not in file.url[len(root) :]]
        if shards:
            found[format] = shards
    return found


def _lies_in_partitions(root: str, file: File) -> bool:
    folder = file.url.rpartition("/")[0]
    while len(folder) > len(root) and is_partition(folder):
        folder = folder.rpartition("/")[0]
    return len(folder) <= len(root)


def _names_below(root: str, files: list[File]) -> list[str]:
    depth = root.count("/") + 1  # not its length, since a link may spell the same folder in another way
    return [file.url.split("/", depth)[-1] for file in files]


def _refuse_several_splits(root: str, names: list[str]) -> None:
    """Held-out files, such as `test-0.parquet`, beside any others."""
    splits = defaultdict(list)
    for name in names:
        split = SPLIT.search(unquote(name))  # a link may spell split=test as split%3Dtest
        splits[split[0].lower() if split else "the rest"].append(name)
    is_any_held_out = any(not split.startswith(("train", "the rest")) for split in splits)
    if is_any_held_out and len(splits) > 1:
        choices = [f"{pattern_for(root, wanted, names)} for {split}" for split, wanted in splits.items()]
        raise ConfigError(
            f"The folder {show(root)} holds several splits, so held-out samples would be trained on. Pass "
            f"{', '.join(choices)}, or {pattern_for(root, names, names)} for all."
        )


def _subfolder_refusal(root: str, names: list[str]) -> ConfigError:
    direct = [name for name in names if "/" not in name]
    example = printable(next(name for name in names if "/" in name))
    everything = pattern_for(root, names, names)
    if direct:
        return ConfigError(
            f"The folder {show(root)} has shards both in it and below it, such as {example}. Pass {everything} for "
            f"all of them, or {pattern_for(root, direct, names)} for those directly in it."
        )
    return ConfigError(
        f"The folder {show(root)} has shards only in its sub-folders, such as {example}. Pass {everything} for all of "
        "them, or name a sub-folder."
    )


def _no_shards(folder: Match, below: list[File], allowed: list[Format]) -> ConfigError:
    root, files = folder.root, folder.files or below
    if not files:
        return ConfigError(f"The folder {show(root)} holds no files. Check the path.")
    json_names = _names_below(root, [file for file in files if _PLAIN_JSON.search(file.url)])
    last = _names_below(root, files)[-1:]
    if allowed != FORMATS:
        return ConfigError(
            f"No file in {show(root)} is named like {allowed[0].name}. If they are named otherwise, use a pattern, "
            f"such as {pattern_for(root, last, [])}."
        )
    if 2 * len(json_names) > len(files):
        return ConfigError(
            f"The folder {show(root)} holds .json files, whose names do not tell what they are. If they have one "
            'object a line, pass format="jsonl". If each is one sample, write them as tars with `streammix shard`.'
        )
    return ConfigError(
        f"The folder {show(root)} holds no shards, only files such as {printable(last[0])}. {WHAT_IS_READ}."
    )
