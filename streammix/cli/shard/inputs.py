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

_COMPRESSED = r"(\.(gz|bz2|xz|zstd?))?$"
_NAMES = {
    Input.TARS: SHARD_NAME,
    Input.JSONL: re.compile(rf"\.(jsonl|ndjson|json){_COMPRESSED}", re.IGNORECASE),
    Input.PARQUET: re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE),
}
_JSON = re.compile(rf"\.json{_COMPRESSED}", re.IGNORECASE)  # rows, or one document
# Files that lie beside a table and only describe it.
_ABOUT = re.compile(r"_.*|[^.]*|(readme|licen[cs]e)\b.*|dataset_infos?\.json|.*\.crc", re.IGNORECASE)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}


def kind_of(inputs: list[str], out: str, store: Store) -> Input:
    """Refuses input that could be meant in two ways."""
    first, *others = [_kind_of(word, out, store) for word in inputs]
    for other in others:
        if other != first:
            raise ConfigError(
                f"INPUT mixes {first} and {other}. Write each kind by itself, with a --prefix of its own."
            )
    return first


def find_inputs(inputs: list[str], kind: Input, store: Store) -> FoundShards:
    """The tars or the files of rows that INPUT means, by the rule of `Shards`."""
    if kind is Input.TARS:
        return find_shards(inputs, store, "tar")
    if not all(map(is_local, inputs)):
        raise ConfigError("Rows are read from a disk, not from a URL. Download them first, or give the URL to Shards.")
    return find_shards(inputs, store, kind.value)


def walk(folder: Path, barred: set[Path]) -> Iterator[Path]:
    """Follows links, except into `barred`: the output, and the folders above, which would make a loop."""
    real = folder.resolve()
    if real in barred:
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not is_clutter(path.name):
            yield from walk(path, barred | {real})
        else:
            yield path


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _kind_of(word: str, out: str, store: Store) -> Input:
    if is_local(word) and os.path.isdir(normal_url(word)):
        return _kind_in(Path(normal_url(word)), word, out)
    kind = _by_name(word)
    if kind:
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
    """A folder holds tars or rows if it holds nothing else, and plain files if it holds hardly any of those."""
    paths = _data_in(folder, out)
    containers = _containers_among(paths, folder)
    for kind, found in containers.items():
        if len(found) == len(paths):
            return kind
    for kind, found in containers.items():
        are_most = 2 * len(found) > len(paths)
        lie_on_top = any(path.parent == folder and not _JSON.search(path.name) for path in found)
        if are_most or lie_on_top:
            example = found[0].relative_to(folder)
            pattern = _pattern_like(example, kind, word)
            raise ConfigError(
                f"{word} holds {example}. To import such files, give the pattern '{pattern}'. "
                "To store each file of the folder as it is, add --from files."
            )
    return Input.FILES


def _data_in(folder: Path, out: str) -> list[Path]:
    everything = walk(folder, {Path(out).resolve()} - {folder.resolve()})
    paths = [path for path in everything if not is_clutter(path.name) and not _ABOUT.fullmatch(path.name)]
    # Spark's _temporary/ and Delta's _delta_log/ do not make a folder of rows one of files.
    visible = [path for path in paths if "/_" not in f"/{path.relative_to(folder)}"]
    if visible and all(_by_name(path.name) in (Input.JSONL, Input.PARQUET) for path in visible):
        return visible
    return paths


def _containers_among(paths: list[Path], folder: Path) -> dict[Input, list[Path]]:
    """The tars and the files of rows, by kind. One that is a sample's field, as 1.json is beside 1.jpg, is neither."""
    stems = Counter(_stem(path) for path in paths)
    containers: dict[Input, list[Path]] = {}
    for path in paths:
        kind = _by_name(path.name)
        has_siblings = stems[_stem(path)] > 1
        is_field = has_siblings and (path.parent != folder or _JSON.search(path.name))
        if kind and not is_field:
            containers.setdefault(kind, []).append(path)

    json_files = [path for path in containers.get(Input.JSONL, []) if _JSON.search(path.name)]
    tried = json_files[:: len(json_files) // 8 + 1]
    if tried and not any(map(_holds_rows, tried)):
        containers[Input.JSONL] = [path for path in containers[Input.JSONL] if not _JSON.search(path.name)]
    return containers


def _stem(path: Path) -> tuple[Path, str]:
    return path.parent, path.name.partition(".")[0]


def _pattern_like(example: Path, kind: Input, folder: str) -> str:
    """For the files as deep in the folder as `example`, and with its extension."""
    extension = _NAMES[kind].search(example.name)
    assert extension is not None
    sub_folders = "*/" * (len(example.parts) - 1)
    return os.path.join(folder, f"{sub_folders}*{extension[0]}")


def _by_name(name: str) -> Input | None:
    return next((kind for kind, pattern in _NAMES.items() if pattern.search(name)), None)


def _holds_rows(path: Path) -> bool:
    """Whether a .json file has an object on each line, or is a compressed array of objects."""
    from xopen import xopen

    try:
        with xopen(path, "rt", encoding="utf-8-sig", threads=0) as text:
            first = text.readline(10_000_000)
            rest = text.read(1000)
        if path.suffix.lower() != ".json" and re.match(r"\s*\[\s*\{", first + rest):
            return True
        return isinstance(json.loads(first), dict) and rest.lstrip().startswith("{")
    except Exception:  # each decompressor has its own class
        return False
