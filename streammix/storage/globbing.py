"""List folders and match wildcards, alike on a disk, in a bucket and on a web server's index pages.

As in a shell, hidden files are left out: an index, a partial upload, the `._` files of macOS.

A bucket's listing tells the files' sizes. Elsewhere each size costs a look-up, so files are listed with
`UNKNOWN_SIZE`, and the caller passes those that it wants to `with_sizes`.
"""

import glob
import os
import posixpath
import string
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

from streammix.errors import ConfigError
from streammix.storage.backends import Listing
from streammix.storage.faults import MissingError
from streammix.storage.files import UNKNOWN_SIZE, File, is_http, is_local, show
from streammix.storage.store import Store, concurrently


def list_folder(folder: str, store: Store) -> Listing:
    """Its files and sub-folders, each sorted by name."""
    listing = _list_index_page(folder, store) if is_http(folder) else store.listing(folder)
    files = sorted(file for file in listing.files if _matches(file.url, "*"))
    folders = sorted(url for url in listing.folders if _matches(url, "*"))
    return Listing(files, folders)


def match_wildcards(pattern: str, store: Store) -> list[File]:
    """The files that match, sorted by name."""
    if is_local(pattern):
        paths = sorted(glob.glob(pattern, recursive=True))
        return [File(path, UNKNOWN_SIZE) for path in paths if not os.path.isdir(path)]
    if not is_http(pattern):
        return sorted(set(_match_in_bucket(pattern, store)))
    folder, _, name = pattern.rpartition("/")
    if glob.has_magic(folder):
        raise ConfigError(f"Over HTTP only the file's name may hold wildcards, unlike in {show(pattern)}. Use braces.")
    links = _list_index_page(folder, store).files
    return sorted(link for link in links if _matches(unquote(link.url), unquote(name)))


def fixed_part(pattern: str) -> str:
    """The folder above the first wildcard: `data` for `data/*/*.tar`."""
    parts = pattern.split("/")
    first_wildcard = next(place for place, part in enumerate(parts) if glob.has_magic(part))
    return "/".join(parts[:first_wildcard])


def with_sizes(files: list[File], store: Store) -> list[File]:
    """Looks up the files of unknown size. A link that turns out to lead to a folder is left out."""

    def look_up(file: File) -> File | None:
        return store.stat(file.url) if file.size == UNKNOWN_SIZE else file

    if any(file.size == UNKNOWN_SIZE and not is_local(file.url) for file in files):
        found = concurrently(look_up, files, threads=64)
    else:
        found = [look_up(file) for file in files]
    return [file for file in found if file]


def _list_index_page(folder: str, store: Store) -> Listing:
    page = quote(folder, safe=string.punctuation) + "/"  # only links that begin like it are kept
    try:
        return store.listing(page)
    except MissingError as error:
        raise type(error)(f"{error} Without an index page, name the shards, as in {{000..099}}.tar.") from None


def _matches(url: str, pattern: str) -> bool:
    name = posixpath.basename(url)
    if name.startswith(".") and not pattern.startswith("."):
        return False
    return fnmatchcase(name, pattern)


def _match_in_bucket(pattern: str, store: Store) -> Iterator[File]:
    """One retried listing for each folder, and all folders of one depth at once.

    fsspec's own glob is no use here: it takes a folder whose listing fails, with a 503 for one, for an empty folder.
    """
    root = fixed_part(pattern)
    parts = pattern[len(root) + 1 :].split("/")
    last = len(parts) - 1
    level = {root: {0}}  # for each folder: the numbers of the parts that its entries may match
    while level:
        next_level: dict[str, set[int]] = defaultdict(set)
        listings = concurrently(store.listing, level)
        for places, listing in zip(level.values(), listings, strict=True):
            # `**` may stand for no folder at all, so the part after it is tried too.
            after_stars = {place + 1 for place in places if parts[place] == "**" and place < last}
            for place in places | after_stars:
                part = parts[place]
                if place == last:
                    yield from (file for file in listing.files if _matches(file.url, part))
                for folder in listing.folders:
                    if not _matches(folder, part):
                        continue
                    if part == "**":
                        next_level[folder].add(place)
                    elif place < last:
                        next_level[folder].add(place + 1)
        level = next_level
