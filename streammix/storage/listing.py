"""Look up the paths, folders and patterns that a user gave. `catalog/finding.py` decides which files they mean."""

import glob
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple
from urllib.parse import unquote

from streammix.errors import ConfigError
from streammix.storage import copies
from streammix.storage.braces import expand_braces
from streammix.storage.faults import DeniedError, MissingError
from streammix.storage.files import File, is_http, is_local, origin_of, redact, show
from streammix.storage.globbing import fixed_part, list_folder, match_wildcards, with_sizes
from streammix.storage.store import Store, concurrently

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_WORTH_A_LISTING = 16  # named files in one folder of a bucket
_FILE_SCHEME = re.compile(r"(?:file|local):(?://|(?=/))|file:", re.IGNORECASE)
_VERSION = re.compile(r"\?(versionId|versionid|generation)=.*")
_VARIABLE = re.compile(r"\$(\{[A-Za-z_]\w*\}|[A-Za-z_]\w*)")


class Match(NamedTuple):
    """What was found under one name."""

    name: str  # with its braces expanded
    kind: Literal["file", "folder", "pattern"]
    root: str  # the file's folder, the folder itself, or the pattern's fixed part
    files: list[File]  # of a folder, those directly in it. Their sizes may be unknown yet
    subfolders: Sequence[str] = ()


def look_up(urls: Urls, store: Store) -> list[Match]:
    """One match for each name in `urls`, in their order."""
    names = _names_in(urls, store.limits.urls)
    known = _list_crowded_folders(names, store)

    def find(name: str) -> Match:
        if name in known:
            return _file_match(name, known[name])
        return _find_unless_variable(name, store)

    if all(map(is_local, names)):
        return [find(name) for name in names]
    return concurrently(find, names, threads=64)


def ready_to_read(files: list[File], store: Store) -> list[File]:
    """A source's files with their sizes, and with how their servers treat ranges."""
    if len(files) > store.limits.urls:
        raise ConfigError(f"urls names more than {store.limits.urls:,} files. Check it, or raise Limits(urls=...).")
    for url, times in Counter(file.url for file in files).most_common(1):
        if times > 1:
            raise ConfigError(f"{show(url)} is named {times} times, which would repeat its samples. Name it once.")
    return _mark_servers_without_ranges(with_sizes(files, store), store)


def normal_url(url: str | os.PathLike[str]) -> str:
    """A remote URL as it is, and a local one as an absolute path."""
    url = os.fspath(url)
    scheme = _FILE_SCHEME.match(url)
    if scheme and not os.path.exists(url):
        url = _path_in_file_url(url[scheme.end() :], has_host=scheme[0].endswith("//"))
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url))
    return url


def relative_names(files: Sequence[File]) -> tuple[str, list[str]]:
    """The files' common folder and their names below it, which stay the same when the files move."""
    urls = [file.shown for file in files]
    folder = os.path.commonprefix(urls).rpartition("/")[0]  # noqa: RUF071 (commonpath would fold "://")
    names = [url[len(folder) + 1 :] for url in urls]
    differ_only_in_queries = len(set(names)) < len(names)
    if differ_only_in_queries:
        names = [f"{name}#{place}" for place, name in enumerate(names)]
    return folder, names


def _path_in_file_url(rest: str, has_host: bool) -> str:
    """fsspec takes what follows `file:` as it is. webdataset drops a host, and decodes `%20`. What exists decides."""
    host, path = "", rest
    if has_host:
        host = rest.partition("/")[0]
        path = rest[len(host) :]
    decoded = unquote(path, errors="surrogateescape")
    usual = decoded if host == "localhost" else host + decoded
    if rest == usual == decoded:
        return usual
    for spelling in (rest, usual, decoded):
        if os.path.exists(spelling) or glob.glob(spelling):
            return spelling
    return usual


def _names_in(urls: Urls, limit: int) -> list[str]:
    patterns: Iterable[object] = [urls]
    if isinstance(urls, Iterable) and not isinstance(urls, str | os.PathLike):
        patterns = urls
    names: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, str | os.PathLike) or not os.fspath(pattern):
            raise ConfigError(f"urls must be a path or URL, or a list of them, but holds {pattern!r}.")
        names += map(normal_url, expand_braces(os.fspath(pattern), limit, len(names)))
    if not names:
        raise ConfigError("urls is empty. Give a path, folder, glob, brace pattern or URL, or a list of them.")
    return names


def _list_crowded_folders(names: list[str], store: Store) -> dict[str, File]:
    """In a bucket, one listing gives the sizes of a thousand files, where each would take a request of its own."""
    in_buckets = [name for name in names if not (is_local(name) or is_http(name) or glob.has_magic(name))]
    counts = Counter(map(posixpath.dirname, in_buckets))

    def files_in(folder: str) -> list[File]:
        try:
            return store.listing(folder).files
        except MissingError:  # reading may be allowed where listing is not
            return []

    crowded = [folder for folder, count in counts.items() if count >= _WORTH_A_LISTING]
    return {file.url: file for files in concurrently(files_in, crowded) for file in files}


def _find_unless_variable(name: str, store: Store) -> Match:
    """`$DATA/0.tar` is most likely a variable, but a file may really be called so."""
    variable = _VARIABLE.search(redact(name))
    if not variable:
        return _find(name, store)
    is_in_host = not is_local(name) and variable[0] in origin_of(name)
    if not is_in_host:
        with suppress(MissingError, ConfigError):
            return _find(name, store)
    raise ConfigError(
        f"{show(name)} names no shard: variables such as {variable[0]} are not expanded. Write its value there, or "
        "pass os.path.expandvars(urls)."
    )


def _find(name: str, store: Store) -> Match:
    if _is_pattern(name):
        files = match_wildcards(name, store)
        if not files:
            raise ConfigError(f"{show(name)} matches no file. Check the pattern.")
        return Match(name, "pattern", fixed_part(name), files)
    try:
        file = store.stat(name)
    except DeniedError:
        if is_local(name) or is_http(name) or _VERSION.search(name):
            raise
        # A policy that allows only what lies under a folder refuses a look-up of the folder's own name.
        with suppress(MissingError):
            match = _folder_match(name, store)
            if match.files or match.subfolders:
                return match
        raise
    if file:
        return _file_match(name, file)
    return _folder_match(name, store)


def _is_pattern(name: str) -> bool:
    if is_local(name):
        return glob.has_magic(name) and not os.path.exists(name)
    if is_http(name):
        path = name.partition("?")[0].split("/", 3)[-1]
        return glob.has_magic(path)
    return glob.has_magic(_VERSION.sub("", name))


def _file_match(name: str, file: File) -> Match:
    return Match(name, "file", file.shown.rpartition("/")[0], [file])


def _folder_match(name: str, store: Store) -> Match:
    root = name.rstrip("/")
    listing = list_folder(root, store)
    return Match(name, "folder", root, listing.files, listing.folders)


def _mark_servers_without_ranges(files: list[File], store: Store) -> list[File]:
    """Only a source that is too large to copy is planned around a server that ignores ranges, and only on proof."""
    by_server = defaultdict(list)
    for file in files:
        if is_http(file.url):
            by_server[origin_of(file.url)].append(file)
    servers = {server for server, held in by_server.items() if _must_be_read_from_the_front(held, store)}
    if not servers:
        return files
    return [file._replace(ranges=origin_of(file.url) not in servers) for file in files]


def _must_be_read_from_the_front(files: list[File], store: Store) -> bool:
    if sum(file.size for file in files) <= copies.LARGEST_SOURCE:
        return False
    telling = [file for file in files if file.size > 1]  # a look-up asks for one byte
    if not all(file.sent_whole for file in telling):
        return False
    return store.ignores_ranges(min(telling, key=lambda file: file.size))
