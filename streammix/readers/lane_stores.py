"""The stores that are read while stages run: by `fetch`, and by the lazy files in samples."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from streammix.storage.ranged_file import RangedFile
from streammix.storage.store import Access, Store, concurrently, shared_store

_CONTAINERS = (dict, list, tuple)


class LaneStores:
    """Those of one source in one lane. They stay open as long as the lane, since a pool may hold their files.

    Args:
        in_lane: outside a lane, as under random access, it prefers the stores that the process shares.
    """

    def __init__(self, in_lane: bool = False) -> None:
        self.has_lazy_files = False
        self._in_lane = in_lane
        self._stores: dict[int, Store] = {}  # by the id of their access, which they keep alive

    def open(self, access: Access, lazy: bool = False) -> Store:
        """`lazy` says that files which are built on the store will be put into samples."""
        self.has_lazy_files |= lazy
        if id(access) not in self._stores:
            is_own = self._in_lane or lazy  # a lazy file notes its faults on its store
            self._stores[id(access)] = Store(access) if is_own else shared_store(access)
        return self._stores[id(access)]

    def close(self) -> None:
        for store in list(self._stores.values()):
            store.close()

    @property
    def is_used(self) -> bool:
        return bool(self._stores)

    @property
    def fetched(self) -> int:
        return sum(store.fetched for store in self._stores.values())

    @property
    def retries(self) -> int:
        return sum(store.retries for store in self._stores.values())

    def raise_lazy_fault(self) -> None:
        """Raise the fault that a lazy file has met, if any. The stage that read it may have caught or replaced it."""
        if not self.has_lazy_files:
            return
        for store in list(self._stores.values()):
            fault = store.lazy_fault
            if fault is not None:
                raise type(fault)(*fault.args)

    def shrink_files_of(self, sample: Any) -> None:
        """For a sample that will wait in a pool, whose budget does not know what stages have read of its files."""
        if self.has_lazy_files:
            for file in _files_in(sample):
                file.shrink()

    def with_files_read(self, samples: Sequence[Any]) -> Sequence[Any]:
        """The samples as a batch holds them."""
        if not self.has_lazy_files:
            return samples
        self.raise_lazy_fault()
        return list(files_as_bytes(list(samples)))


def files_as_bytes(value: Any) -> Any:
    """A sample or a list of them, in which each lazy file has become its bytes."""
    files = _files_in(value)
    if not files:
        return value
    contents = iter(concurrently(lambda file: file.copy().getvalue(), files))
    return _replacing_files(value, lambda file: next(contents))


def with_own_files(sample: Any) -> Any:
    """The sample with copies of its lazy files, so that reading them moves no other sample's position."""
    return _replacing_files(sample, copy.copy)


def _files_in(value: Any) -> list[RangedFile]:
    files: list[RangedFile] = []

    def note(file: RangedFile) -> RangedFile:
        files.append(file)
        return file

    _replacing_files(value, note)
    return files


def _replacing_files(value: Any, replacement: Callable[[RangedFile], Any]) -> Any:
    """It looks through dicts, lists and tuples, and copies only those that hold a file."""
    if type(value) is RangedFile:
        return replacement(value)
    if not isinstance(value, _CONTAINERS):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    kinds = set(map(type, old))  # so that a long list of tokens costs little
    if not any(kind is RangedFile or issubclass(kind, _CONTAINERS) for kind in kinds):
        return value
    new = [_replacing_files(entry, replacement) for entry in old]
    if all(after is before for after, before in zip(new, old, strict=True)):
        return value

    if isinstance(value, dict):
        changed = copy.copy(value)
        changed.update(zip(value, new, strict=True))
        return changed
    if hasattr(value, "_make"):  # a named tuple
        return value._make(new)
    return type(value)(new)
