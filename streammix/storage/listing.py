"""Turn paths, folders, globs and brace patterns into files of known size."""

import glob
import os
import posixpath
import re
import string
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

from braceexpand import braceexpand

from streammix.errors import ConfigError
from streammix.storage import copies
from streammix.storage.faults import DeniedError, MissingError
from streammix.storage.files import SHARD_NAME, File, is_http, is_local, origin_of, printable, redact
from streammix.storage.filesystems import idle_options
from streammix.storage.store import Access, Store, concurrently

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_WORTH_A_LISTING = 16  # named files in one folder of a bucket
_FILE_URL = re.compile(r"(?:file|local):(?://|(?=/))|file:", re.IGNORECASE)
_VERSION = re.compile(r"\?(versionId|versionid|generation)=.*")
_VARIABLE = re.compile(r"\$(\{[A-Za-z_]\w*\}|[A-Za-z_]\w*)")


def list_files(urls: Urls, store: Store) -> list[File]:
    """The files that `urls` names, in its order; the matches of a folder or glob are sorted by name."""
    patterns = [urls] if isinstance(urls, str | os.PathLike) or not isinstance(urls, Iterable) else list(urls)
    names: list[str] = []
    for pattern in patterns:
        names += _expand(pattern, store.limits.urls, len(names))
    if not names:
        raise ConfigError("urls is empty. Give a path, folder, glob, brace pattern or URL, or a list of them.")
    known = _list_folders(names, store)

    def find(name: str) -> list[File]:
        variable = _VARIABLE.search(redact(name))
        if not (variable and not is_local(name) and variable[0] in origin_of(name)):
            with suppress(MissingError, ConfigError) if variable else nullcontext():
                return [known[name]] if name in known else _find(name, store)
        raise ConfigError(
            f"{_show(name)} names no shard: variables such as {variable and variable[0]} are not expanded. Write "
            "its value there, or pass os.path.expandvars(urls)."
        )

    found = map(find, names) if all(map(is_local, names)) else concurrently(find, names, 64)
    files = [file for group in found for file in group]
    [(url, times)] = Counter(file.url for file in files).most_common(1)
    if times > 1:
        raise ConfigError(f"{_show(url)} is named {times} times, which would repeat its samples. Name it once.")
    if len(files) > store.limits.urls:
        raise ConfigError(f"urls names more than {store.limits.urls:,} files. Check it, or raise Limits(urls=...).")
    return _with_ranges_settled(files, store)


def warn_of_idle_options(urls: Iterable[str], access: Access) -> None:
    """Of the `storage_options` that reading none of these URLs would use."""
    if access.options:
        examples = {"" if is_local(url) else origin_of(url): url for url in urls}
        if idle := set.intersection(*(idle_options(url, access.options) for url in examples.values())):
            why = "reads are of exact ranges, and its client must know the name" if any(examples) else "it is local"
            shown = _show(next(iter(examples.values())))
            warnings.warn(f"storage_options {sorted(idle)} have no effect on {shown}: {why}.", stacklevel=4)


def normal_url(url: str | os.PathLike[str]) -> str:
    """A remote URL as it is, and a local one as an absolute path."""
    url = os.fspath(url)
    if (scheme := _FILE_URL.match(url)) and not os.path.exists(url):
        url = _path_in(url[scheme.end() :], has_host=scheme[0].endswith("//"))
    return os.path.abspath(os.path.expanduser(url)) if is_local(url) else url


def relative_names(files: Sequence[File]) -> tuple[str, list[str]]:
    """The files' common folder and their names below it, which stay the same when the files move."""
    shown = [file.shown for file in files]
    folder = os.path.commonprefix(shown).rpartition("/")[0]  # noqa: RUF071 (commonpath would fold "://")
    names = [url[len(folder) + 1 :] for url in shown]
    if len(set(names)) < len(names):  # they differ only in their queries
        names = [f"{name}#{place}" for place, name in enumerate(names)]
    return folder, names


def _path_in(rest: str, has_host: bool) -> str:
    """fsspec takes what follows `file:` as it is. webdataset drops a host, and decodes `%20`. What exists decides."""
    host, slash, path = rest.partition("/") if has_host else ("", "", rest)
    decoded = unquote(slash + path, errors="surrogateescape")
    usual = decoded if host == "localhost" else host + decoded
    spellings = dict.fromkeys([rest, usual, decoded])
    return next((one for one in spellings if len(spellings) > 1 and (os.path.exists(one) or glob.glob(one))), usual)


def _with_ranges_settled(files: list[File], store: Store) -> list[File]:
    """Only a source that is too large to copy is planned around a server that ignores ranges, and only on proof."""
    by_server = defaultdict(list)
    for file in files:
        if is_http(file.url):
            by_server[origin_of(file.url)].append(file)
    whole = {
        server
        for server, held in by_server.items()
        if sum(file.size for file in held) > copies.LARGEST_SOURCE
        and all(file.sent_whole for file in held if file.size > 1)
        and store.ignores_ranges(min((file for file in held if file.size > 1), key=lambda file: file.size))
    }
    return [file._replace(ranges=origin_of(file.url) not in whole) for file in files] if whole else files


def _show(url: str) -> str:
    return printable(redact(url))


def _expand(pattern: object, limit: int, so_far: int) -> list[str]:
    if not isinstance(pattern, str | os.PathLike) or not os.fspath(pattern):
        raise ConfigError(f"urls must be a path or URL, or a list of them, but holds {pattern!r}.")
    text = os.fspath(pattern)
    if text.startswith("pipe:"):
        url = re.search(r"\w+://[^\s'\"]+", text)
        fix = f"{_show(url[0])!r}" + " with its query" * ("?" in url[0]) if url else "the shards' own path or URL"
        raise ConfigError(f"streammix runs no shell, so it does not read 'pipe:' commands. Pass {fix} instead.")
    if is_local(text) and re.search("[{}]|::", text) and os.path.exists(text):
        return [normal_url(text)]
    if "::" in re.sub(r"\[[0-9a-fA-F:]+\]|\?.*", "", text):
        raise ConfigError(
            f"'::' is ambiguous in {_show(text)}. Give several patterns as a list, and cache= for a local copy."
        )
    if so_far + _expansions(text) > limit:
        raise ConfigError(f"{_show(text)} expands to more than {limit:,} URLs. Check it, or raise Limits(urls=...).")
    try:
        return [normal_url(url) for url in braceexpand(text, escape=False)]
    except (ValueError, OverflowError, RecursionError):
        raise ConfigError(f"The braces in {_show(text)} do not pair up. Write a range as {{000..099}}.") from None


def _expansions(pattern: str) -> int:
    """How many URLs a brace pattern gives, without making them: braceexpand holds them all before its first."""
    levels = [[0, 1]]  # for each open brace: the alternatives so far, and the product within this one
    for token in re.finditer(r"\{(-?\d{1,99}|[a-zA-Z])\.\.(-?\d{1,99}|[a-zA-Z])(?:\.\.-?(\d{1,99}))?\}|[{},]", pattern):
        if token[1]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group(1, 2))
            levels[-1][1] *= abs(last - first) // max(1, int(token[3] or 1)) + 1
        elif token[0] == "{":
            levels.append([0, 1])
        elif len(levels) > 1 and token[0] == ",":
            levels[-1] = [sum(levels[-1]), 1]
        elif len(levels) > 1:
            alternatives = sum(levels.pop())
            levels[-1][1] *= alternatives
    return levels[0][1]


def _list_folders(names: list[str], store: Store) -> dict[str, File]:
    """One listing gives the sizes of a thousand files, where each would take a request of its own."""
    folders = defaultdict(list)
    for name in names:
        if not is_local(name) and not is_http(name) and not glob.has_magic(name):
            folders[posixpath.dirname(name)].append(name)

    def listed(folder: str) -> list[File]:
        with suppress(MissingError):  # reading may be allowed where listing is not
            return store.listing(folder).files
        return []

    crowded = [folder for folder, inside in folders.items() if len(inside) >= _WORTH_A_LISTING]
    return {file.url: file for files in concurrently(listed, crowded) for file in files}


def _find(name: str, store: Store) -> list[File]:
    path = name.partition("?")[0].split("/", 3)[-1] if is_http(name) else _VERSION.sub("", name)
    if glob.has_magic(path) and not (is_local(name) and os.path.exists(name)):
        if files := _glob(name, store):
            return files
        raise ConfigError(f"{_show(name)} matches no file. Check the pattern.")
    everything = posixpath.join(glob.escape(name) if is_local(name) else name, "*")
    try:
        if file := store.stat(name):
            return [file]
    except DeniedError:
        if is_local(name) or is_http(name) or path != name:
            raise
        # A policy that allows only what lies under a folder refuses a look-up of the folder's own name.
        with suppress(MissingError):
            if files := _glob(everything, store, SHARD_NAME):
                return files
        raise
    if files := _glob(everything, store, SHARD_NAME):
        return files
    deeper = "name each, as in '{a,b}/*.tar'" if is_http(name) else "use a pattern such as '**/*.tar'"
    raise ConfigError(
        f"The folder {_show(name)} holds no tar shards. For sub-folders {deeper}, and for loose files use "
        "`streammix shard`."
    )


def _glob(pattern: str, store: Store, wanted: re.Pattern[str] = re.compile("")) -> list[File]:
    """Like a shell, this leaves out hidden files: an index, a partial upload, macOS's `._` twins."""
    if is_local(pattern):
        found = (store.stat(path) for path in sorted(glob.glob(pattern, recursive=True)) if wanted.search(path))
        return [file for file in found if file]
    # fsspec's own globs take a folder whose listing fails, with a 503 for one, for an empty folder.
    if not is_http(pattern):
        return sorted({file for file in _walk(pattern, store) if wanted.search(file.url)})
    folder, _, last = pattern.rpartition("/")
    if glob.has_magic(folder):
        raise ConfigError(f"Over HTTP only the file's name may hold wildcards, unlike in {_show(pattern)}. Use braces.")
    page = quote(folder, safe=string.punctuation) + "/"  # links are kept only if they begin like it
    try:
        links = [link.url for link in store.listing(page).files]
    except MissingError as error:
        raise type(error)(f"{error} Without an index page, name the shards, as in {{000..099}}.tar.") from None
    urls = sorted({url for url in links if _matches(unquote(url), unquote(last)) and wanted.search(url)})
    return [file for file in concurrently(store.stat, urls) if file]


def _matches(url: str, pattern: str) -> bool:
    name = posixpath.basename(url)
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def _walk(pattern: str, store: Store) -> Iterator[File]:
    """A bucket's files that match, by one retried listing for each folder. The folders of a level go at once."""
    parts = pattern.split("/")
    fixed = next(place for place, part in enumerate(parts) if glob.has_magic(part))

    level = {"/".join(parts[:fixed]): {fixed}}  # for each folder: the parts of the pattern that its entries may match
    while level:
        deeper: dict[str, set[int]] = defaultdict(set)
        listings = concurrently(store.listing, level)
        for places, (files, folders) in zip(level.values(), listings, strict=True):
            for place in places | {place + 1 for place in places if parts[place] == "**" and parts[place + 1 :]}:
                part, last = parts[place], place + 1 == len(parts)
                yield from (file for file in files if last and _matches(file.url, part))
                for folder in folders:
                    if _matches(folder, part) and (part == "**" or not last):
                        deeper[folder].add(place if part == "**" else place + 1)
        level = deeper
