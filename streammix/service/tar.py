"""Batches as a WebDataset tar.

Each batch is a `__batch__` member, its samples, and a `__cursor__` member. Any tar reader gets the samples from the
headers. The manifest in `__batch__` says where each field lies, in *parts* that fit the processor's cache, and holds
what a tar name cannot: exact keys, field names and types. `RemoteMix` reads the compact form instead.
"""

import json
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import msgspec

from streammix.formats.tar.headers import RECORD
from streammix.runtime.lane import RawBatch
from streammix.service.protocol import Failure
from streammix.service.values import CODECS, Pieces, codec_for, unsendable

Form = Literal["dict", "tuple", "value"]

CONTENT_TYPE = "application/x-tar"
END: Pieces = [bytes(2 * RECORD)]
_CARRIED = "A tar's field holds bytes, text, JSON data, an array or a tensor; RemoteMix also takes these nested"
_PART_BYTES = 256 << 10
_INLINE = ("__key__", "__url__", "__source__")  # in the manifest, not in members
_SOURCE_FIELD = b"mix_source"
_PADDING = [bytes(-size % RECORD) for size in range(RECORD)]
_HEADER = struct.Struct("100s24s12s12s8s356s")
_OWNER, _TIME, _MAGIC = b"0000644\0" + 2 * b"0000000\0", b"0" * 11, bytes(100) + b"ustar\x0000"
_FIXED_SUM = sum(_OWNER + _TIME + _MAGIC + b" " * 8)


class _Shape(NamedTuple):
    """What samples with the same fields share."""

    form: Form
    fields: list[tuple[str, str]]  # name, and codec or "inline"


def _header(name: bytes, size: int, kind: bytes = b"0") -> bytes:
    if len(name) > 100:
        record = b" path=%b\n" % name
        record = b"%d%b" % (len(record) + len(str(len(record) + len(str(len(record))))), record)
        return _header(b"pax", len(record), b"x") + record + _PADDING[len(record) % RECORD] + _header(name[:100], size)
    digits = b"%011o" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(digits) + kind[0])
    return _HEADER.pack(name, _OWNER, digits, _TIME, checksum, kind + _MAGIC)


def member(name: bytes, data: bytes) -> Pieces:
    return [_header(name, len(data)), data, _PADDING[len(data) % RECORD]]


def _escaped(text: str) -> str:
    """Percent-encoded, so that a name is never a path."""
    return text if text.isascii() and text.isalnum() else quote(text, safe="", errors="surrogateescape")


def _fields_of(sample: Any) -> tuple[Form, dict[Any, Any]]:
    if isinstance(sample, dict):
        return "dict", sample
    if type(sample) is tuple:
        return "tuple", {str(place): value for place, value in enumerate(sample)}
    return "value", {"value": sample}


class _Packer:
    """Writes the samples of one shape."""

    def __init__(self, number: int, form: Form, fields: dict[Any, Any]) -> None:
        self.number = number
        self.shape = _Shape(form, [])
        self.members: list[tuple[bytes, Callable[[Any], bytes] | None]] = []
        taken = {_SOURCE_FIELD, *map(str.encode, _INLINE)}
        for field, value in fields.items():
            if not isinstance(field, str):
                raise TypeError(f"the field name {field!r}, which is not text")
            if field in _INLINE and type(value) is str:
                self.shape.fields.append((field, "inline"))
                self.members.append((b"", None))
                continue
            suffix, codec = _escaped(field).encode(), codec_for(type(value))
            while suffix.lower() in taken:
                suffix = b"_" + suffix
            taken.add(suffix.lower())
            self.shape.fields.append((field, codec))
            is_key = field == "__group__" and type(value) is tuple  # it becomes a list
            self.members.append((suffix, msgspec.json.encode if is_key else CODECS[codec].pack))


class _BatchWriter:
    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._written = 0
        self._size = _PART_BYTES
        self.packers: dict[object, _Packer] = {}
        self.pieces: Pieces = []
        # Each part's size and samples. A sample is its shape's number, then each field's text or its range in the part.
        self.contents: list[list[Any]] = []

    def add(self, source: bytes, sample: Any) -> None:
        """The hot loop: every sample that is served passes through here."""
        form, fields = _fields_of(sample)
        kinds = (form, *fields, *map(type, fields.values()))
        if (packer := self.packers.get(kinds)) is None:
            packer = self.packers[kinds] = _Packer(len(self.packers), form, fields)
        if self._size >= _PART_BYTES:
            self._size = 0
            self.contents.append([0, []])
        key = _escaped(str(fields.get("__key__", ""))).replace(".", "%2E")
        stem = b"%09d-%04d-%b." % (self._batch, self._written, key.encode())
        written, size, row = self.pieces, self._size, list[Any]((packer.number,))
        for (suffix, pack), value in zip(packer.members, fields.values(), strict=True):
            if pack is None:
                row.append(value)
                continue
            header, data, padding = pieces = member(stem + suffix, pack(value))
            written += pieces
            size += len(header) + len(data)
            row.append((size - len(data), size))
            size += len(padding)
        written += (pieces := member(stem + _SOURCE_FIELD, source))
        self._size = self.contents[-1][0] = size + sum(map(len, pieces))
        self.contents[-1][1].append(row)
        self._written += 1


def write_batch(batch: int, drawn: RawBatch, cursor: bytes) -> Pieces:
    writer = _BatchWriter(batch)
    for name, samples in drawn.samples.items():
        source = name.encode()
        for sample in samples:
            try:
                writer.add(source, sample)
            except (TypeError, ValueError) as error:
                raise unsendable(name, _fields_of(sample)[1].get("__key__"), error, _CARRIED) from error
    manifest = {
        "batch": batch,
        "counts": {name: len(samples) for name, samples in drawn.samples.items()},
        "shapes": [packer.shape for packer in writer.packers.values()],
        "parts": writer.contents,
    }
    # The standard library's JSON, since msgspec refuses the surrogates that stand for a key's undecodable bytes.
    text = json.dumps(manifest, separators=(",", ":"), check_circular=False).encode()
    # The cursor comes last, so whoever has it has the whole batch.
    return member(b"__batch__/%09d.json" % batch, text) + writer.pieces + member(b"__cursor__/%09d" % batch, cursor)


WAIT = member(b"__wait__", b"")  # shows that the server lives while a batch is slow to come


def write_failure(failure: Failure) -> Pieces:
    return member(b"__error__", msgspec.json.encode(failure))
