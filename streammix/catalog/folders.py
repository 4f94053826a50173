"""Which files a folder means. Where it could mean several things, it is refused, with a pattern for each of them."""

import re

from streammix.catalog.lakes import refuse_versioned_tables
from streammix.catalog.partitions import is_partition
from streammix.catalog.splits import by_split
from streammix.catalog.suggesting import pattern_for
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

_HUB_METADATA = re.compile(r"/dataset_infos?\.json$", re.IGNORECASE)
_PLAIN_JSON = re.compile(r"(?<!/dataset_info)(?<!/dataset_infos)\.json$", re.IGNORECASE)


def shards_in_folder(folder: Match, store: Store, allowed: list[Format]) -> list[File]:
    """Its tars if it has any, and otherwise its files of the one format that it has.

    Args:
        allowed: all formats, or just the one that the user named.
    """
    root = folder.root
    below = _files_below(folder, store)
    files = folder.files + below
    shards = _by_format(root, files, allowed)
    metadata = _names_below(root, [file for file in files if _HUB_METADATA.search(file.shown)])
    if [format.name for format in allowed] == ["jsonl"]:
        # By itself, the name .json does not tell lines from a single document. Here the user has told.
        plain = _by_format(root, files, allowed, _PLAIN_JSON)
        if shards and plain:
            raise _json_refusal(root, shards[allowed[0]], plain[allowed[0]], metadata)
        shards = shards or plain
    if not shards:
        raise _no_shards(folder, below, allowed)

    at_top = set(folder.files)
    format = _the_format(root, shards, at_top)
    direct = [file for file in shards[format] if file in at_top]
    nested = [file for file in shards[format] if file not in at_top]
    refuse_versioned_tables(root, direct + nested, store)

    names = _names_below(root, direct + nested)
    is_table = format.has_rows and not direct and all(_lies_in_partitions(root, file) for file in nested)
    _refuse_several_splits(root, names, metadata)
    if nested and not is_table:
        raise _subfolder_refusal(root, names, metadata)
    return direct or nested


def _the_format(root: str, shards: dict[Format, list[File]], at_top: set[File]) -> Format:
    """The only one, or tars at the top, since rows beside those are their metadata. A partitioned table is not."""
    first, *others = shards
    if not others:
        return first
    has_tars_at_top = not first.has_rows and not at_top.isdisjoint(shards[first])
    rows_below = [file for format in others for file in shards[format] if file not in at_top]
    if has_tars_at_top and not any(_lies_in_partitions(root, file) for file in rows_below):
        return first

    choices = [_choices(root, _names_below(root, files), format.name, []) for format, files in shards.items()]
    formats = " and ".join(format.name for format in shards)
    raise ConfigError(f"The folder {show(root)} holds {formats} files. Pass format=, or {', or '.join(choices)}.")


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


def _choices(root: str, names: list[str], meaning: str, unwanted: list[str]) -> str:
    """A pattern for the names, or one for each of their splits, so that no advice mixes those unawares."""
    known = names + unwanted
    splits = by_split(names)
    if not splits:
        return f"{pattern_for(root, names, known)} for {meaning}"
    return ", ".join(f"{pattern_for(root, wanted, known)} for {meaning} ({split})" for split, wanted in splits.items())


def _json_refusal(root: str, lines: list[File], plain: list[File], metadata: list[str]) -> ConfigError:
    line_names = _names_below(root, lines)
    plain_names = _names_below(root, plain)
    return ConfigError(
        f"The folder {show(root)} holds .json files beside its JSON Lines, such as {printable(plain_names[0])}, which "
        f"may be data or metadata. Pass {_choices(root, line_names, 'the JSON Lines alone', metadata)}, or "
        f"{_choices(root, line_names + plain_names, 'both', metadata)}."
    )


def _refuse_several_splits(root: str, names: list[str], metadata: list[str]) -> None:
    splits = by_split(names)
    if splits:
        known = names + metadata
        choices = [f"{pattern_for(root, wanted, known)} for {split}" for split, wanted in splits.items()]
        raise ConfigError(
            f"The folder {show(root)} holds several splits, so held-out samples would be trained on. Pass "
            f"{', '.join(choices)}, or {pattern_for(root, names, known)} for all."
        )


def _subfolder_refusal(root: str, names: list[str], metadata: list[str]) -> ConfigError:
    known = names + metadata
    direct = [name for name in names if "/" not in name]
    example = printable(next(name for name in names if "/" in name))
    everything = pattern_for(root, names, known)
    if direct:
        return ConfigError(
            f"The folder {show(root)} has shards both in it and below it, such as {example}. Pass {everything} for "
            f"all of them, or {pattern_for(root, direct, known)} for those directly in it."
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
    data = [file for file in files if not _HUB_METADATA.search(file.shown)]
    last = _names_below(root, data or files)[-1:]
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
