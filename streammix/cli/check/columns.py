"""What shows only when a field is compared across samples: rows that lack its file, and dicts that differ."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from streammix.cli.check.findings import Findings
from streammix.cli.payloads import extension, files_in, is_image, is_video, why_undecodable
from streammix.formats.json_limits import read_json
from streammix.media.images.pictures import image_extension_of
from streammix.media.kinds import holds_hub_files, is_hub_reference, is_sound
from streammix.settings import Limits

_MOST_PATHS = 1000
_KEYS_SHOWN = 8

Keys = frozenset[Any] | None  # of a dict. None stands for any other value


class _FileColumn:
    """A column's name need not tell what its bytes are. It holds images or sound if at least half its files do."""

    def __init__(self) -> None:
        self.rows = 0
        self.rows_with_file = 0
        self.is_hub_column = False
        self.files = 0
        self.media_files = 0
        self.if_media = Findings()  # these count only if it turns out to hold images or sound

    @property
    def holds_media(self) -> bool:
        return self.media_files > 0 and 2 * self.media_files >= self.files

    def merge(self, other: "_FileColumn") -> None:
        self.rows += other.rows
        self.rows_with_file += other.rows_with_file
        self.is_hub_column |= other.is_hub_column
        self.files += other.files
        self.media_files += other.media_files
        self.if_media.merge(other.if_media)


class ColumnCheck:
    """Of one shard, or of all. `decoding` holds the limits under which fields are decoded, if they are."""

    def __init__(self, decoding: Limits | None = None) -> None:
        self._decoding = decoding
        self.columns: dict[str, _FileColumn] = defaultdict(_FileColumn)
        # For each path into the samples, the first two sets of keys that were seen there, and where.
        self.keys_by_path: dict[str, dict[Keys, str]] = {}

    def inspect(self, sample: Mapping[str, Any], fields: Mapping[str, bytes], where: str, *, is_row: bool) -> None:
        """`fields` are the sample's payloads."""
        for field, data in fields.items():
            value = sample[field]
            if is_row and (field in self.columns or len(self.columns) < _MOST_PATHS):
                self._inspect_files(field, value, data, where)
            if self._decoding and type(value) is bytes and extension(field) in ("json", "jsn"):
                with suppress(ValueError):  # it is reported as undecodable
                    self._inspect_keys(field, read_json(value), where)
            elif not is_hub_reference(value):
                self._inspect_keys(field, value, where)

    def merge(self, other: "ColumnCheck") -> None:
        for field, column in other.columns.items():
            self.columns[field].merge(column)
        for path, seen in other.keys_by_path.items():
            for keys, where in seen.items():
                self._note_keys(path, keys, where)

    def report(self, findings: Findings) -> None:
        for field, column in self.columns.items():
            if column.holds_media:
                findings.merge(column.if_media)
            holds_files = column.holds_media or column.is_hub_column
            if holds_files and column.rows_with_file < column.rows:
                findings.add("absent-files", f"{field} has a file in {column.rows_with_file:,} of {column.rows:,} rows")
        for path, seen in self.keys_by_path.items():
            if len(seen) > 1:
                unlike = " but ".join(f"{_described(keys)} in {where}" for keys, where in seen.items())
                findings.add("uneven-dicts", f"{path} {unlike}")

    def _inspect_files(self, field: str, value: Any, data: bytes, where: str) -> None:
        column = self.columns[field]
        column.rows += 1
        listed = value if type(value) is list else [value]
        if any(map(is_hub_reference, listed[:1])):
            column.is_hub_column = True
        if not listed:  # an empty list lacks no file
            column.rows_with_file += 1
        if type(value) is not bytes and not holds_hub_files(value):
            return
        if not any(is_hub_reference(one) and one["bytes"] is None for one in listed):
            column.rows_with_file += 1
        for file in files_in(data):
            column.files += 1
            self._inspect_file(column, field, file, where)

    def _inspect_file(self, column: _FileColumn, field: str, file: bytes, where: str) -> None:
        is_media = is_image(field, file) or is_video(field, file) or is_sound(extension(field, file), file)
        if is_media:  # it is decoded, like any field
            column.media_files += 1
            return
        kind = image_extension_of(file)
        why = None
        if kind is None:
            why = f"unlike most of its column it is no image or sound, but begins with {file[:24]!r}"
        else:
            column.media_files += 1
            if self._decoding:
                why = why_undecodable(kind, file, self._decoding)
        if why and self._decoding:
            column.if_media.add("undecodable", f"{where}.{field} ({why})")

    def _inspect_keys(self, path: str, value: Any, where: str) -> None:
        if type(value) is not dict:
            self._note_keys(path, None, where)
            return
        self._note_keys(path, frozenset(value), where)
        if len(self.keys_by_path.get(path, ())) == 1:
            for key, entry in value.items():
                self._inspect_keys(f"{path}[{key!r}]", entry, where)

    def _note_keys(self, path: str, keys: Keys, where: str) -> None:
        if path in self.keys_by_path or len(self.keys_by_path) < _MOST_PATHS:
            seen = self.keys_by_path.setdefault(path, {})
            if len(seen) < 2:
                seen.setdefault(keys, where)


def _described(keys: Keys) -> str:
    if keys is None:
        return "is no dict"
    if len(keys) > _KEYS_SHOWN:
        return f"has {len(keys):,} keys"
    return f"has the keys {sorted(keys, key=str)}"
