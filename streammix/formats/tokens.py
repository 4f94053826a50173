"""Flat token files: how wide a file's tokens are, and where they begin. All layouts are little-endian.

    NumPy's .npy             a header with the type and the shape
    llm.c, modded-nanogpt    a header of 256 int32: a magic number, a version and the number of tokens
    Megatron                 a bare .bin, whose type and sequences are in the .idx beside it
    datatrove                a bare .ds, whose width and number of tokens may be in the .ds.metadata beside it
    nanoGPT, OLMo, Dolma     bare, with nothing that states the width

The wrong width reads without any error, so a width that nothing states is held against the look of the values.
"""

import io
import re
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from streammix.errors import ConfigError, ShardError
from streammix.formats.token_widths import likelier_dtype
from streammix.storage.faults import MissingError
from streammix.storage.files import File, is_http, show
from streammix.storage.store import Store

HEAD_BYTES = 16 << 10  # of a file, which hold any header and enough tokens to judge their look

_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _LLMC_TYPES)
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_DATATROVE_METADATA = re.compile(rb"[^\n]*\|([24])\r?(?:\n(\d{1,18})\b|\n|$)")
_FAILED_DOWNLOAD = re.compile(rb"version https://git-lfs|<\?xml |<!doctype html|<html", re.IGNORECASE)
_LARGEST_FAILED_DOWNLOAD = 1 << 20  # bytes. A longer file that begins so is a corpus of web pages, in bytes.
_CONTAINERS = {
    "a file of torch.save, or another zip": re.compile(rb"PK\x03\x04"),
    "a pickle": re.compile(rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\x0a", re.DOTALL),
    "a safetensors file": re.compile(rb'.{3}\0{5}\{"', re.DOTALL),
    "an HDF5 file": re.compile(rb"\x89HDF\r\n"),
    "an Arrow file": re.compile(rb"ARROW1\0\0|\xff{4}.{2}\0\0\x10\0{5}\x0a\0", re.DOTALL),
}


class TokenLayout(NamedTuple):
    dtype: np.dtype[Any]
    offset: int = 0  # the bytes before the first token

    def __str__(self) -> str:
        if self.offset:
            return f"{self.dtype.name} after a header of {self.offset:,} bytes"
        return f"bare {self.dtype.name}"

    def tokens_in(self, file: File) -> int:
        tokens, rest = divmod(file.size - self.offset, self.dtype.itemsize)
        if rest or tokens < 0:
            raise ShardError(
                f"{show(file.url)} has {file.size:,} bytes, which is no whole number of tokens as {self}. Check "
                "dtype=, or copy the file again if it is cut."
            )
        return tokens


class _Statement(NamedTuple):
    """What a header or a file beside the tokens says of them."""

    by: str  # for messages
    layout: TokenLayout
    tokens: int | None


def checked_dtype(given: Any) -> np.dtype[Any] | None:
    """From the public argument: a name, or a type of NumPy's or torch's."""
    if given is None:
        return None
    spelled = given
    if type(given).__module__ == "torch":
        spelled = str(given).removeprefix("torch.")
    try:
        dtype: np.dtype[Any] | None = np.dtype(spelled)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        raise ConfigError(f'dtype must be an integer type, such as "uint16" or "uint32", but is {given!r:.80}.')
    return dtype


def layout_of(store: Store, file: File, head: bytes, dtype: np.dtype[Any] | None) -> TokenLayout:
    """Refuses a file that contradicts `dtype`, or its own header. `head` is its first `HEAD_BYTES`."""
    statement = _statement_of(store, file, head)
    if statement is None:
        return _bare_layout(file, head, dtype)

    by, layout, tokens = statement
    if layout.dtype.kind not in "iu":
        raise ConfigError(f"{show(file.url)} holds {layout.dtype.name}, says {by}, but tokens are integers.")
    if dtype is not None and dtype != layout.dtype:
        raise ConfigError(
            f"dtype is {dtype.name}, but {show(file.url)} holds {layout.dtype.name}, says {by}. Leave dtype= out."
        )
    if tokens is not None:
        stated_size = layout.offset + tokens * layout.dtype.itemsize
        if file.size != stated_size:
            how = "shorter" if file.size < stated_size else "longer"
            raise ShardError(
                f"{show(file.url)} is {how} than {by} says: it has {file.size:,} bytes, but {tokens:,} tokens as "
                f"{layout} take {stated_size:,}. Copy or write it again, or leave it out."
            )
    return layout


def _statement_of(store: Store, file: File, head: bytes) -> _Statement | None:
    if head.startswith(_MEGATRON_MAGIC):
        raise ConfigError(f"{show(file.url)} is Megatron's index, and holds no tokens. Name the .bin files.")
    if head.startswith(npy.MAGIC_PREFIX):
        return _numpy_header(file, head)
    if head.startswith(_LLMC_MAGICS) and len(head) >= 12:
        return _llmc_header(file, head)
    if file.shown.endswith(".bin"):
        return _megatron_index(store, file)
    if file.shown.endswith(".ds"):
        return _datatrove_metadata(store, file)
    return None


def _numpy_header(file: File, head: bytes) -> _Statement:
    stream = io.BytesIO(head)
    try:
        if npy.read_magic(stream) == (1, 0):
            shape, _, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, _, dtype = npy.read_array_header_2_0(stream)
    except Exception:  # NumPy evaluates the header as a literal, which fails in many ways
        raise ShardError(f"The NumPy header of {show(file.url)} is damaged. Copy or write the file again.") from None
    if len(shape) != 1:
        raise ConfigError(f"A token file has one axis, but {show(file.url)} has the shape {shape}. Save it flattened.")
    return _Statement("its header", TokenLayout(dtype, stream.tell()), shape[0])


def _llmc_header(file: File, head: bytes) -> _Statement:
    magic, version, tokens = struct.unpack_from("<iiI", head)
    if (magic, version) not in _LLMC_TYPES:
        raise ShardError(
            f"{show(file.url)} has llm.c's magic number {magic} with the version {version}, but only "
            f"{list(_LLMC_TYPES)} are known. Write it again with one of those."
        )
    return _Statement("its header", TokenLayout(np.dtype(_LLMC_TYPES[magic, version]), _LLMC_HEADER_BYTES), tokens)


def _megatron_index(store: Store, file: File) -> _Statement | None:
    """The .bin ends where the last sequence does, so two numbers from the index's tables are enough."""
    index = _file_beside(store, file, file.url.removesuffix(".bin") + ".idx")
    if index is None:
        return None
    header = store.read(index, 0, _MEGATRON_HEADER.size)
    if not header.startswith(_MEGATRON_MAGIC):
        return None
    _, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header.ljust(_MEGATRON_HEADER.size, b"\0"))
    lengths_end = _MEGATRON_HEADER.size + 4 * sequences
    offsets_end = lengths_end + 8 * sequences
    if version != 1 or code not in _MEGATRON_TYPES or index.size < offsets_end:
        raise ShardError(f"{show(index.url)} is cut or damaged. Copy it again, or remove it and pass dtype=.")

    dtype = np.dtype(_MEGATRON_TYPES[code])
    tokens = 0
    if sequences:
        [last_length] = struct.unpack("<i", store.read(index, lengths_end - 4, lengths_end))
        [last_offset] = struct.unpack("<q", store.read(index, offsets_end - 8, offsets_end))
        tokens = last_offset // dtype.itemsize + last_length
    return _Statement("its .idx", TokenLayout(dtype), tokens)


def _datatrove_metadata(store: Store, file: File) -> _Statement | None:
    metadata = _file_beside(store, file, f"{file.url}.metadata")
    if metadata is None:
        return None
    found = _DATATROVE_METADATA.match(store.read(metadata, 0, HEAD_BYTES))
    if found is None:  # early releases wrote only the tokenizer's name
        return None
    tokens = int(found[2]) if found[2] else None
    return _Statement("its .metadata", TokenLayout(np.dtype(f"<u{int(found[1])}")), tokens)


def _file_beside(store: Store, file: File, url: str) -> File | None:
    is_signed = is_http(file.url) and "?" in file.url
    if is_signed:  # a signature opens one file only
        return None
    try:
        return store.stat(url)
    except MissingError:
        return None


def _bare_layout(file: File, head: bytes, dtype: np.dtype[Any] | None) -> TokenLayout:
    _refuse_other_content(file, head)
    if dtype is None:
        raise ConfigError(
            f"Nothing states how wide the tokens of {show(file.url)} are: it has no header, .idx or .metadata. Pass "
            'the dtype that it was written with, which is "uint16" for most vocabularies up to 65,536, else "uint32".'
        )
    layout = TokenLayout(dtype)
    layout.tokens_in(file)
    likelier = likelier_dtype(head, dtype)
    if likelier:
        first = np.frombuffer(head, dtype, 6).tolist()
        raise ConfigError(
            f'dtype is {dtype.name}, but the tokens of {show(file.url)} look like "{likelier}": as {dtype.name} they '
            f"begin with {first}. Pass that dtype. If these values are meant, save them with numpy.save."
        )
    return layout


def _refuse_other_content(file: File, head: bytes) -> None:
    if _FAILED_DOWNLOAD.match(head) and file.size <= _LARGEST_FAILED_DOWNLOAD:
        raise ShardError(f"{show(file.url)} is a Git LFS pointer or a web page, and holds no tokens. Fetch it again.")
    for kind, start in _CONTAINERS.items():
        if start.match(head):
            raise ConfigError(
                f"{show(file.url)} is {kind}, whose bookkeeping would be read as tokens. Load its array, and write "
                "that with numpy.save."
            )
