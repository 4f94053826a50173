"""Tell what INPUT is, and find the files in it."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from streammix.catalog.finding import FoundShards, find_shards
from streammix.cli.shard.kinds import Input
from streammix.errors import ConfigError
from streammix.storage.files import SHARD_NAME, is_local
from streammix.storage.listing import look_up, normal_url
from streammix.storage.store import Store

_PACKED = r"(\.(gz|bz2|xz|zstd?))?$"
_NAMES = {
    Input.TARS: SHARD_NAME,
    Input.JSONL: re.compile(rf"\.(jsonl|ndjson|json){_PACKED}", re.IGNORECASE),
    Input.PARQUET: re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE),
}
_JSON = re.compile(rf"\.json{_PACKED}", re.IGNORECASE)  # rows, or one document
_ABOUT = re.compile(r"_.*|[^.]*|(readme|licen[cs]e)\b.*|dataset_infos?\.json|.*\.crc", re.IGNORECASE)  # beside a table
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}


def kind_of(inputs: list[str], out: str, store: Store) -> Input:
    """Refuses input that could be meant in two ways."""
    kinds = {word: _kind_of(word, out, store) for word in inputs}
    if other := next((word for word in inputs if kinds[word] != kinds[inputs[0]]), None):
        raise ConfigError(
            f"INPUT mixes {kinds[inputs[0]]} and {kinds[other]}. Write each kind by itself, with a --prefix of its own."
        )
    return kinds[inputs[0]]


def find_inputs(inputs: list[str], kind: Input, store: Store) -> FoundShards:
    """The tars or the files of rows that INPUT means, by the rule of `Shards`."""
    if kind is Input.TARS:
        return find_shards(inputs, store, "tar")
    if not all(map(is_local, inputs)):
        raise ConfigError("Rows are read from a disk, not from a URL. Download them first, or give the URL to Shards.")
    return find_shards(inputs, store, kind.value)


def walk(folder: Path, barred: set[Path]) -> Iterator[Path]:
    """Follows links, except into `barred`: the output, and the folders above, which would make a loop."""
    if (real := folder.resolve()) not in barred:
        for path in sorted(folder.iterdir()):
            yield from walk(path, barred | {real}) if path.is_dir() and not is_clutter(path.name) else [path]


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _kind_of(word: str, out: str, store: Store) -> Input:
    if is_local(word) and (folder := Path(normal_url(word))).is_dir():
        return _kind_in(folder, word, out)
    if kind := _by_name(word):
        return kind
    if not is_local(word):
        return Input.TARS
    if os.path.isfile(normal_url(word)):
        raise ConfigError(
            f"The name of {word} does not tell what it is. Add --from jsonl, parquet or tars. To store files as they "
            "are, give their folder."
        )
    kinds = (_by_name(file.url) for match in look_up(word, store) for file in match.files)
    return next(filter(None, kinds), Input.TARS)


def _kind_in(folder: Path, word: str, out: str) -> Input:
    paths = _data_in(folder, out)
    # Spark's _temporary/ and Delta's _delta_log/ do not make a folder of rows one of files.
    visible = [path for path in paths if "/_" not in f"/{path.relative_to(folder)}"]
    if all(_by_name(path.name) in (Input.JSONL, Input.PARQUET) for path in visible):
        paths = visible or paths
    stems = Counter((path.parent, path.name.partition(".")[0]) for path in paths)
    held: dict[Input, list[Path]] = {}
    for path in paths:
        kind = _by_name(path.name)
        is_field = stems[path.parent, path.name.partition(".")[0]] > 1  # of a sample, as 1.json is beside 1.jpg
        if kind and not (is_field and (path.parent != folder or _JSON.search(path.name))):
            held.setdefault(kind, []).append(path)
    documents = [path for path in held.get(Input.JSONL, []) if _JSON.search(path.name)]
    if documents and not any(map(_holds_rows, documents[:: len(documents) // 8 + 1])):
        held[Input.JSONL] = [path for path in held[Input.JSONL] if not _JSON.search(path.name)]
    for kind, found in held.items():
        if len(found) == len(paths):
            return kind
    for kind, found in held.items():
        if 2 * len(found) > len(paths) or any(path.parent == folder and path not in documents for path in found):
            below = "*/" * (len(found[0].relative_to(folder).parts) - 1)
            pattern = os.path.join(word, f"{below}*{(_NAMES[kind].search(found[0].name) or [''])[0]}")
            raise ConfigError(
                f"{word} holds {found[0].relative_to(folder)}. To import such files, give the pattern '{pattern}'. "
                "To store each file of the folder as it is, add --from files."
            )
    return Input.FILES


def _data_in(folder: Path, out: str) -> list[Path]:
    paths = walk(folder, {Path(out).resolve()} - {folder.resolve()})
    return [path for path in paths if not is_clutter(path.name) and not _ABOUT.fullmatch(path.name)]


def _by_name(name: str) -> Input | None:
    return next((kind for kind, pattern in _NAMES.items() if pattern.search(name)), None)


def _holds_rows(path: Path) -> bool:
    """Whether a .json file has an object on each line, or is a compressed array of objects."""
    from xopen import xopen

    try:
        with xopen(path, "rt", encoding="utf-8-sig", threads=0) as text:
            first, rest = text.readline(10_000_000), text.read(1000)
        if path.suffix.lower() != ".json" and re.match(r"\s*\[\s*\{", first + rest):
            return True
        return isinstance(json.loads(first), dict) and rest.lstrip().startswith("{")
    except Exception:  # each decompressor has its own class
        return False
