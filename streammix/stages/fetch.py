"""The fetch stage: it replaces the paths in a field with the files that they name."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from streammix.errors import ConfigError, StorageError
from streammix.fields import Fields, field_in
from streammix.media.kinds import is_hub_reference
from streammix.stages.items import Context
from streammix.storage.faults import NotFoundError
from streammix.storage.files import show
from streammix.storage.options import check_storage_options
from streammix.storage.ranged_file import RangedFile
from streammix.storage.root_folder import RootFolder
from streammix.storage.store import Access, Store

_FIRST_READ = 8 << 20  # a file of up to so many bytes takes one request
_MISSING_BEFORE_ANY_IS_FOUND = 500  # files, after which a root that could not be checked is taken to be wrong


@dataclass(frozen=True)
class Fetch:
    """The stage's settings. Each lane opens it, and so has connections and figures of its own."""

    field: str
    root: RootFolder
    access: Access
    lazy: bool
    threads: int

    @classmethod
    def of(cls, field: str, root: str | os.PathLike[str], access: Access, lazy: bool, threads: int) -> "Fetch":
        """From the public arguments. It looks the root up, so a wrong one fails here."""
        if not isinstance(field, str) or len(Fields.of(field, "fetch").choices) > 1:
            raise ConfigError(f'fetch takes one field, such as "image", but got {field!r}. Call it for each.')
        if not isinstance(lazy, bool):
            raise ConfigError(f"fetch's lazy must be True or False, but is {lazy!r}.")
        folder = RootFolder(root)
        check_storage_options([folder.url], access.options)
        with Store(access) as store:
            folder.check(store)
        return cls(field, folder, access, lazy, threads)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Outside a lane."""
        with closing(Context()) as context:
            return self.open(context)(sample)

    def open(self, context: Context) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        threads_for_lists = ThreadPoolExecutor(self.threads, "streammix-fetch")
        context.on_close.append(lambda: threads_for_lists.shutdown(wait=False, cancel_futures=True))
        return _OpenFetch(self, context.stores.open(self.access, self.lazy), threads_for_lists)


class _OpenFetch:
    """Threads may share it."""

    def __init__(self, settings: Fetch, store: Store, threads_for_lists: ThreadPoolExecutor) -> None:
        self._settings = settings
        self._store = store
        self._threads_for_lists = threads_for_lists
        self._has_found_a_file = False
        self._missing = 0

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        try:
            field = field_in(sample, self._settings.field)
        except LookupError as error:
            default = {self._settings.field: None}
            raise LookupError(f"{error}; if some rows have no file, write .map(lambda row: {default} | row)") from None
        paths = list(_paths_in(sample[field], field))
        files: Iterator[dict[str, Any]]
        if len(paths) > 1:
            files = self._threads_for_lists.map(self._file_at, paths)
        else:
            files = map(self._file_at, paths)
        return {**sample, field: _with_files(sample[field], files)}

    def _file_at(self, path: str) -> dict[str, Any]:
        url = self._settings.root.url_of(path)
        try:
            contents = self._contents_of(url)
        except NotFoundError as error:
            if error.is_of_bucket:
                raise
            self._check_root()
            raise FileNotFoundError(f"there is no file {show(url)}") from None
        self._has_found_a_file = True
        return {"bytes": contents, "path": path}

    def _contents_of(self, url: str) -> bytes | RangedFile:
        store = self._store
        largest = store.limits.member_bytes
        file, first_bytes = store.stat_and_read(url, 0 if self._settings.lazy else min(_FIRST_READ, largest))
        if file is None:
            raise IsADirectoryError(f"{show(url)} is a folder, not a file")
        if file.size > largest:
            raise ValueError(f"{show(url)} has {file.size:,} bytes, which is over Limits(member_bytes={largest})")
        if self._settings.lazy:
            return RangedFile(store, file)
        return first_bytes + store.read(file, len(first_bytes), file.size)

    def _check_root(self) -> None:
        """A missing file is its sample's fault only while the root is there."""
        root = self._settings.root
        is_known_to_exist = root.check(self._store)
        self._missing += 1
        if not (is_known_to_exist or self._has_found_a_file) and self._missing >= _MISSING_BEFORE_ANY_IS_FOUND:
            raise StorageError(
                f"None of the first {_MISSING_BEFORE_ANY_IS_FOUND} files is under fetch's root, {root}. Check the "
                "address, or leave those samples out with select."
            )


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_done(value: Any) -> bool:
    """Whether there is nothing to fetch: a row has no file, or holds its bytes itself."""
    return value is None or (is_hub_reference(value) and value["bytes"] is not None)


def _paths_in(value: Any, field: str) -> Iterator[str]:
    if _is_done(value):
        return
    if _is_list(value):
        for entry in value:
            yield from _paths_in(entry, field)
        return
    if is_hub_reference(value):
        value = value["path"]
    if isinstance(value, bytes):
        raise TypeError(f"its field {field!r} is bytes, not a path; if they spell one, decode them first")
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"its field {field!r} holds a {type(value).__name__}, not a path or a list of paths")
    yield str(os.fspath(value))


def _with_files(value: Any, files: Iterator[dict[str, Any]]) -> Any:
    """`value`, with the next of `files` for each of its paths."""
    if _is_done(value):
        return value
    if _is_list(value):
        return [_with_files(entry, files) for entry in value]
    return next(files)
