"""Batches as a WebDataset tar.

Each batch is a `__batch__` member, its samples, and a `__cursor__` member. Any tar reader gets the samples from the
headers. The manifest in `__batch__` says where each field lies, in "parts": runs of samples that fit the processor's
cache. It also holds what a tar name cannot: exact keys, field names and types. `RemoteMix` reads the compact form.
"""

import io
import json
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import msgspec
import numpy as np
import torch

from streammix.batching.raw_batch import RawBatch
from streammix.formats.tar.headers import RECORD
from streammix.service.protocol import Failure
from streammix.service.values import CODECS, Segments, codec_for, unsendable

Form = Literal["dict", "tuple", "value"]

CONTENT_TYPE = "application/x-tar"
END: Segments = [bytes(2 * RECORD)]
_CARRIED = "A tar's field holds bytes, text, JSON data, an array or a list of arrays; RemoteMix also takes these nested"
_PART_BYTES = 256 << 10
_INLINE = ("__key__", "__url__", "__source__")  # in the manifest, not in members
_SOURCE_FIELD = b"mix_source"
_PADDING = [bytes(-size % RECORD) for size in range(RECORD)]

# A ustar header: name; mode, owner and group; size; time; checksum; and the member's kind with all that follows.
_HEADER = struct.Struct("100s24s12s12s8s356s")
_LONGEST_NAME = 100
_OWNER = b"0000644\0" + 2 * b"0000000\0"
_TIME = b"0" * 11
_MAGIC = bytes(100) + b"ustar\x0000"
_FIXED_SUM = sum(_OWNER + _TIME + _MAGIC + b" " * 8)  # what these add to the checksum, which counts itself as spaces


class _Shape(NamedTuple):
    """What samples with the same fields share."""

    form: Form
    fields: list[tuple[str, str]]  # name, and codec or "inline"


def _header(name: bytes, size: int, kind: bytes = b"0") -> bytes:
    if len(name) > _LONGEST_NAME:
        return _pax_header(name) + _header(name[:_LONGEST_NAME], size)
    digits = b"%011o" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(digits) + kind[0])
    return _HEADER.pack(name, _OWNER, digits, _TIME, checksum, kind + _MAGIC)


def _pax_header(name: bytes) -> bytes:
    """The member that gives the next one a long name. Its record begins with its length, those digits included."""
    record = b" path=%b\n" % name
    digits = len(str(len(record)))
    digits = len(str(len(record) + digits))  # adding them may have carried over
    record = b"%d%b" % (len(record) + digits, record)
    return _header(b"pax", len(record), b"x") + record + _PADDING[len(record) % RECORD]


def member(name: bytes, data: bytes) -> Segments:
    return [_header(name, len(data)), data, _PADDING[len(data) % RECORD]]


def _escaped(text: str) -> str:
    """Percent-encoded, so that a name is never a path."""
    if text.isascii() and text.isalnum():
        return text
    return quote(text, safe="", errors="surrogateescape")


def _fields_of(sample: Any) -> tuple[Form, dict[Any, Any]]:
    if isinstance(sample, dict):
        return "dict", sample
    if type(sample) is tuple:
        return "tuple", {str(index): value for index, value in enumerate(sample)}
    return "value", {"value": sample}


def _is_list_of_arrays(value: Any) -> bool:
    """As a packed row's images are. An empty list is JSON data."""
    return type(value) is list and bool(value) and all(isinstance(one, np.ndarray | torch.Tensor) for one in value)


def _pack_npz(values: list[Any]) -> bytes:
    arrays = [value.numpy(force=True) if isinstance(value, torch.Tensor) else value for value in values]
    if any(array.dtype.hasobject for array in arrays):
        raise TypeError("an array of objects")
    packed = io.BytesIO()
    np.savez(packed, *arrays)
    return packed.getvalue()


class _ShapeWriter:
    """Knows how each field of the samples of one shape is written."""

    def __init__(self, number: int, form: Form, fields: dict[Any, Any]) -> None:
        self.number = number
        self.shape = _Shape(form, [])
        # For each field, its name's suffix and the function that packs it, or None if it is inline.
        self.members: list[tuple[bytes, Callable[[Any], bytes] | None]] = []
        taken = {_SOURCE_FIELD, *map(str.encode, _INLINE)}
        for field, value in fields.items():
            if not isinstance(field, str):
                raise TypeError(f"the field name {field!r}, which is not text")
            if field in _INLINE and type(value) is str:
                self.shape.fields.append((field, "inline"))
                self.members.append((b"", None))
                continue
            suffix = _escaped(field).encode()
            while suffix.lower() in taken:
                suffix = b"_" + suffix
            taken.add(suffix.lower())

            codec = codec_for(type(value))
            pack = CODECS[codec].pack
            if field == "__group__" and type(value) is tuple:
                pack = msgspec.json.encode  # it becomes a list
            elif _is_list_of_arrays(value):
                codec = "npz"
                pack = _pack_npz
            self.shape.fields.append((field, codec))
            self.members.append((suffix, pack))


class _BatchWriter:
    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._written = 0
        self._part_size = _PART_BYTES  # as if full, so that the first sample begins a part
        self.shape_writers: dict[object, _ShapeWriter] = {}
        self.segments: Segments = []
        # Each part's size and samples. A sample is its shape's number, then each field's text or its range in the part.
        self.parts: list[list[Any]] = []

    def add(self, source: bytes, sample: Any) -> None:
        """The hot loop: every sample that is served passes through here."""
        form, fields = _fields_of(sample)
        shape_key: tuple[Any, ...] = (form, *fields, *map(type, fields.values()))
        if list in shape_key:
            shape_key += tuple(map(_is_list_of_arrays, fields.values()))
        shape_writer = self.shape_writers.get(shape_key)
        if shape_writer is None:
            shape_writer = _ShapeWriter(len(self.shape_writers), form, fields)
            self.shape_writers[shape_key] = shape_writer
        if self._part_size >= _PART_BYTES:
            self._part_size = 0
            self.parts.append([0, []])

        key = _escaped(str(fields.get("__key__", ""))).replace(".", "%2E")
        stem = b"%09d-%04d-%b." % (self._batch, self._written, key.encode())
        segments = self.segments
        size = self._part_size
        row: list[Any] = [shape_writer.number]
        for (suffix, pack), value in zip(shape_writer.members, fields.values(), strict=True):
            if pack is None:
                row.append(value)
                continue
            field_member = member(stem + suffix, pack(value))
            segments += field_member
            header, data, padding = field_member
            size += len(header) + len(data)
            row.append((size - len(data), size))
            size += len(padding)
        source_member = member(stem + _SOURCE_FIELD, source)
        segments += source_member

        self._part_size = size + sum(map(len, source_member))
        part = self.parts[-1]
        part[0] = self._part_size
        part[1].append(row)
        self._written += 1


def write_batch(batch: int, raw: RawBatch, cursor: bytes) -> Segments:
    writer = _BatchWriter(batch)
    for name, samples in raw.samples.items():
        source = name.encode()
        for sample in samples:
            try:
                writer.add(source, sample)
            except (TypeError, ValueError) as error:
                _, fields = _fields_of(sample)
                raise unsendable(name, fields.get("__key__"), error, _CARRIED) from error
    manifest = {
        "batch": batch,
        "counts": {name: len(samples) for name, samples in raw.samples.items()},
        "shapes": [shape_writer.shape for shape_writer in writer.shape_writers.values()],
        "parts": writer.parts,
    }
    # The standard library's JSON, since msgspec refuses the surrogates that stand for a key's undecodable bytes.
    text = json.dumps(manifest, separators=(",", ":"), check_circular=False).encode()
    # The cursor comes last, so whoever has it has the whole batch.
    return member(b"__batch__/%09d.json" % batch, text) + writer.segments + member(b"__cursor__/%09d" % batch, cursor)


WAIT = member(b"__wait__", b"")  # shows that the server lives while a batch is slow to come


def write_failure(failure: Failure) -> Segments:
    return member(b"__error__", msgspec.json.encode(failure))
