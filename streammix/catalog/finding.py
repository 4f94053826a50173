"""List a source's shards and tell their format."""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress

from streammix.errors import ConfigError, StorageError
from streammix.formats.protocol import ShardFormat
from streammix.formats.registry import FORMATS, kinds_of
from streammix.storage.files import File, printable, redact
from streammix.storage.listing import Urls, list_files
from streammix.storage.store import Store

Kind = type[ShardFormat]


def find_shards(urls: Urls, store: Store, name: str | None) -> tuple[list[File], Kind]:
    """A folder means its files of the named format, or else of the first format, or else of the one that it has."""
    if not (kinds := [kind for kind in FORMATS if name in (None, kind.name)]):
        raise ConfigError(f"format must be one of {[kind.name for kind in FORMATS]}, but is {name!r}.")
    patterns = [urls] if isinstance(urls, str | os.PathLike) or not isinstance(urls, Iterable) else list(urls)
    try:
        files = list_files(patterns, store)  # to which a folder means its files of the first format
    except ConfigError:
        if kinds == FORMATS[:1] or not (found := _in_folders(patterns, store, kinds)):
            raise
        files = found
    else:
        if FORMATS[0] not in kinds and FORMATS[0] in kinds_of(files):
            files = _in_folders(patterns, store, kinds) or files
    return files, next((kind for kind in kinds_of(files) if kind in kinds), kinds[0])


def _in_folders(patterns: list[str | os.PathLike[str]], store: Store, kinds: list[Kind]) -> list[File] | None:
    """None if no pattern names a folder with such files."""
    found = {pattern: _inside(pattern, store, kinds) for pattern in patterns if isinstance(pattern, str | os.PathLike)}
    if not any(found.values()):
        return None
    files = [file for pattern in patterns for file in found.get(pattern) or list_files(pattern, store)]
    if len({file.url for file in files}) < len(files):
        raise ConfigError("urls names a file twice, which would repeat its samples. Name it once.")
    return files


def _inside(pattern: str | os.PathLike[str], store: Store, kinds: list[Kind]) -> list[File]:
    folder, files = os.fspath(pattern), []
    if os.path.isdir(folder):
        folder = glob.escape(folder)
    elif not folder or glob.has_magic(folder) or any(kind.names.search(folder) for kind in FORMATS):
        return []
    with suppress(ConfigError):
        try:
            files = list_files(f"{folder.rstrip('/')}/*", store)
        except StorageError:
            if not store.stat(folder):  # else it is a file
                raise
    present, shown = [kind for kind in kinds_of(files) if kind in kinds], printable(redact(os.fspath(pattern)))
    if len(present) > 1 and FORMATS[0] not in present:
        raise ConfigError(
            f"The folder {shown} holds {' and '.join(kind.name for kind in present)} files. Pass format=."
        )
    if files and not present and len(kinds) == 1:
        example = printable(os.path.splitext(files[-1].shown)[1])
        raise ConfigError(f"No file in {shown} is named like {kinds[0].name}. Use a pattern, such as '*{example}'.")
    return [file for file in files if present and present[0].names.search(file.shown)]
