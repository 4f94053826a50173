"""A source's token files, cut into rows. They are counted from their sizes, so there is no index.

Rows are numbered through all the files. With rows of 100, files of 1,050 and 420 tokens have 10 and 4 rows, and
`firsts` is [0, 10, 14]. After `split(0.5, 1)` they have their rows 5 to 9 and 2 to 3, and `firsts` is [0, 5, 7].
"""

import copy
import math
import posixpath
import re
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any, Self

import numpy as np

from streammix.catalog.frozen import files_of
from streammix.catalog.splits import by_split
from streammix.catalog.suggesting import pattern_for
from streammix.checkpoint.difference import folder_mark
from streammix.checkpoint.listing import FrozenTable, Listing, Shard
from streammix.errors import ConfigError
from streammix.formats.protocol import digest_of
from streammix.formats.registry import formats_of
from streammix.formats.tokens import HEAD_BYTES, TokenLayout, checked_dtype, layout_of
from streammix.order.source_info import SourceInfo
from streammix.settings import whole_number
from streammix.storage.files import File, is_local, printable, relative_to, show
from streammix.storage.globbing import list_folder
from streammix.storage.listing import Match, Urls, look_up, ready_to_read, relative_names
from streammix.storage.options import check_storage_options
from streammix.storage.store import Access, Store, concurrently

# What the writers put beside their tokens. Megatron caches its sample order as *_index.npy, and OLMo keeps masks.
_SIDE_FILE = re.compile(
    r"(\.(idx|index|metadata|loss|csv(\.gz|\.zst)?|json|ya?ml|toml|txt|md|log|pkl|py|sh|model|lock|md5|sha256)"
    r"|-(document|sample|shuffle|dataset|dataset_sample)_index\.npy|_(doc|sample|shuffle)_idx\.npy"
    r"|labels?_mask[^/]*\.npy|/(_[A-Z]+|README|LICENSE))$"
)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zstd?|zip|npz)$")
_FILES_CHECKED_AT_FIRST = 16  # the others are checked by each lane before it first serves a row of theirs
_SMALLEST_CHECKED_AT_FIRST = 8  # beside those, since a file that is cut to less than a row is never read
_WHOLE = Fraction(0), Fraction(1)
_MOST_LEFT_OUT = 0.01  # of the tokens
_BOOKKEEPING_BYTES = 256  # of memory for each row of a window: its numbers, and the arrays that order them


class TokenFiles:
    """Lists the files at once, and looks into a few of them."""

    def __init__(self, urls: Urls, access: Access, length: int, dtype: Any = None) -> None:
        self.access = access
        self.length = whole_number("length", length, 1)
        self._given_dtype = checked_dtype(dtype)
        self.part = _WHOLE
        self.holes: list[int] = []  # the files of a frozen table that are gone
        with Store(access) as store:
            self.files = _find_token_files(urls, store)
            check_storage_options([file.url for file in self.files], access.options)
            self.folder, self.names = relative_names(self.files)
            self.layout, self._contents, self.checked = self._look_into_some(store)
        self.tokens = np.array([self.layout.tokens_in(file) for file in self.files])  # of each file
        self._refuse_long_tails()
        self._count_rows()

    @classmethod
    def of(cls, source: Mapping[str, Any]) -> Self:
        """From the arguments of `Tokens`."""
        access = Access.of(source.get("storage_options"), source.get("cache"), source.get("limits"))
        return cls(source["urls"], access, source["length"], source.get("dtype"))

    def __repr__(self) -> str:
        return f"{len(self.files):,} file(s) in {show(self.folder)}"

    @property
    def rows(self) -> int:
        return int(self.firsts[-1])

    @property
    def row_bytes(self) -> int:
        return self.length * self.layout.dtype.itemsize

    @property
    def is_local(self) -> bool:
        return is_local(self.files[0].url) and is_local(self.files[-1].url)

    def split(self, start: float, stop: float) -> Self:
        """That part of each file's rows."""
        if self.part != _WHOLE:
            raise ConfigError("This source is split already. Call split once, on the whole source.")
        are_numbers = all(isinstance(end, Real) and not isinstance(end, bool) for end in (start, stop))
        if not (are_numbers and 0 <= start < stop <= 1):
            raise ConfigError(f"split needs 0 <= start < stop <= 1, such as (0, 0.99), but got ({start!r}, {stop!r}).")
        part = copy.copy(self)
        part.part = Fraction(str(start)), Fraction(str(stop))  # as written, so that 0.29 of 100 rows is 29
        part._count_rows()  # noqa: SLF001
        if not part.rows:
            raise ConfigError(f"split({start}, {stop}) holds none of the {self.rows:,} rows. Make it wider.")
        return part

    def info(self, shuffle: bool) -> SourceInfo:
        """What planning needs. States hold the fingerprint, so it must not change."""
        sizes = [file.size for file in self.files]
        listing = digest_of(ascii(list(zip(self.names, sizes, strict=True))).encode())
        fingerprint = (
            f"{len(self.files):,} token file(s) of {sum(sizes):,} bytes, names and sizes {listing}, "
            f"contents {self._contents}, {self.settings}, shuffle={shuffle}"
        )
        return SourceInfo(
            kind="counted",
            fingerprint=fingerprint,
            samples=self.rows,
            shards=len(self.files),
            size=self.rows * self.row_bytes,
            typical=self.row_bytes + _BOOKKEEPING_BYTES,
        )

    def listing(self, shuffle: bool) -> Listing:
        rows = np.diff(self.firsts).tolist()
        shards = list(map(Shard, map(printable, self.names), [file.size for file in self.files], rows))
        folder = folder_mark(printable(self.folder))
        return Listing(shards, f"shuffle={shuffle}", self.settings, self._contents, folder=folder)

    def frozen(self, table: FrozenTable) -> Self:
        frozen = copy.copy(self)
        frozen.files = files_of(table, self.files, self.folder)
        frozen.holes = list(table.holes)
        frozen.checked = frozenset()
        frozen.tokens = np.array([self.layout.tokens_in(file) for file in frozen.files])
        frozen._count_rows()  # noqa: SLF001
        return frozen.named_from(self.folder)

    def named_from(self, folder: str) -> Self:
        named = copy.copy(self)
        named.names = [relative_to(file.shown, folder) for file in self.files]
        return named

    @property
    def settings(self) -> str:
        """All but the files that decides what the rows are."""
        text = f"length={self.length}, dtype={self.layout.dtype.name}"
        if self.part != _WHOLE:
            text += f", split({float(self.part[0])}, {float(self.part[1])})"
        return text

    def check(self, store: Store, file: File) -> None:
        """Refuse a file that is cut, or is not laid out as the first one is."""
        layout = layout_of(store, file, store.read(file, 0, HEAD_BYTES), self._given_dtype)
        self._refuse_other_layout(file, layout, self.layout)

    def _look_into_some(self, store: Store) -> tuple[TokenLayout, str, frozenset[int]]:
        """Their layout, a digest of their first tokens, and their numbers."""
        spread = np.linspace(0, len(self.files) - 1, _FILES_CHECKED_AT_FIRST)
        smallest = np.argsort([file.size for file in self.files], kind="stable")[:_SMALLEST_CHECKED_AT_FIRST]
        numbers = sorted({*spread.round().astype(int).tolist(), *smallest.tolist()})

        def look_into(number: int) -> tuple[TokenLayout, bytes]:
            head = store.read(self.files[number], 0, HEAD_BYTES)
            return layout_of(store, self.files[number], head, self._given_dtype), head

        layouts, heads = zip(*concurrently(look_into, numbers), strict=True)
        for number, layout in zip(numbers, layouts, strict=True):
            self._refuse_other_layout(self.files[number], layout, layouts[0])
        return layouts[0], digest_of(*heads), frozenset(numbers)

    def _refuse_other_layout(self, file: File, layout: TokenLayout, first_layout: TokenLayout) -> None:
        if layout != first_layout:
            raise ConfigError(
                f"A source's files must be laid out alike, but {show(file.url)} is {layout}, and "
                f"{show(self.files[0].url)} is {first_layout}. Give each kind a Tokens of its own."
            )

    def _refuse_long_tails(self) -> None:
        total = int(self.tokens.sum())
        if not total:
            raise ConfigError(f"There is no token in the {self}. Check the path.")
        left_out = int((self.tokens % self.length).sum())
        if left_out > _MOST_LEFT_OUT * total:
            raise ConfigError(
                f"Rows do not cross files, so length={self.length:,} would leave out {left_out / total:.1%} of the "
                f"tokens, at the ends of the {self}, and at most {_MOST_LEFT_OUT:.0%} may be. Join them into files "
                f"of over {100 * self.length:,} tokens, or choose a shorter length."
            )

    def _count_rows(self) -> None:
        rows = (self.tokens // self.length).tolist()
        starts, stops = (np.array([math.floor(count * end) for count in rows]) for end in self.part)
        self.skipped = starts  # of each file, the rows before its part
        self.firsts = np.append(0, np.cumsum(stops - starts))  # each file's first row, then the total


def _find_token_files(urls: Urls, store: Store) -> list[File]:
    files = ready_to_read([file for match in look_up(urls, store) for file in _token_files_of(match, store)], store)
    shard_formats = formats_of(files)
    if shard_formats:
        raise ConfigError(f"Tokens reads flat token files, but got {shard_formats[0].name}. Read that with Shards.")
    for file in files:
        if _COMPRESSED.search(file.shown):
            raise ConfigError(f"{show(file.url)} is compressed, so it cannot be entered at a row. Decompress it.")
        if not file.ranges:
            raise ConfigError(f"{show(file.url)} is on a server that ignores ranges. Copy the files to a disk.")
    return files


def _token_files_of(match: Match, store: Store) -> list[File]:
    """Without the indexes and metadata that a pattern or a folder takes in."""
    files = _without_side_files(match.files)
    if match.kind == "folder":
        _refuse_ambiguous_folder(match, files, store)
    if not files:
        raise ConfigError(
            f"{show(match.name)} names no token file, at most indexes and metadata. Name the .bin, .ds or .npy files."
        )
    by_extension = {posixpath.splitext(file.shown)[1].rstrip("0123456789"): file for file in files}
    if len(by_extension) > 1:
        one, other, *_ = (show(file.url) for file in by_extension.values())
        raise ConfigError(
            f"{show(match.name)} takes in files of several kinds, such as {one} and {other}, and nothing tells which "
            "hold tokens. Name those by their extension, as in *.bin, or by a list of such patterns."
        )
    return files


def _without_side_files(files: list[File]) -> list[File]:
    return [file for file in files if not _SIDE_FILE.search(file.shown)]


def _refuse_ambiguous_folder(folder: Match, files: list[File], store: Store) -> None:
    """A folder means the files directly in it, unless that would leave some out or take held-out ones in."""
    root = folder.root
    for listing in concurrently(lambda url: list_folder(url, store), folder.subfolders):
        for file in _without_side_files(listing.files):
            extension = posixpath.splitext(file.shown)[1]
            if extension in (".bin", ".ds", ".npy"):
                raise ConfigError(
                    f"The folder {show(root)} has token files below it, such as {show(file.url)}. Pass "
                    f"'{show(root)}/**/*{extension}' for all of them, or a narrower pattern."
                )
    names = [posixpath.basename(file.url) for file in files]
    splits = by_split(names) if names else {}
    if splits:
        choices = [f"{pattern_for(root, wanted, names)} for {printable(split)}" for split, wanted in splits.items()]
        raise ConfigError(
            f"The folder {show(root)} holds several splits, so held-out tokens would be trained on. Pass "
            f"{', or '.join(choices)}."
        )
