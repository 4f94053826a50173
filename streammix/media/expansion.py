"""Decoders of fields that can be far larger in memory than they are stored, each with a bound."""

import gzip
import io
import math
import re
import zipfile
from contextlib import suppress

import numpy as np

_READ_BYTES = 1 << 16
_KEPT_UNMEASURED = 64 << 20
_NPY_PREFIX_BYTES = 10
# Version 1, as `numpy.save` writes it for numbers along one axis.
_USUAL_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(?P<size>..)\{'descr': '(?P<dtype>[<>|][biuf][1248])', 'fortran_order': False, "
    rb"'shape': \((?P<length>[1-9][0-9]{0,11}),\), \} *\n",
    re.DOTALL,
)


def expansion_error(most: int) -> ValueError:
    return ValueError(f"it expands to over {most:,} bytes; the shards' Limits(expanded_bytes=...) allows more")


def check_expansion(size: int, most: int) -> None:
    if size > most:
        raise expansion_error(most)


def check_zip(data: bytes, most: int) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        packed = [one.file_size for one in archive.infolist() if one.compress_type != zipfile.ZIP_STORED]
    check_expansion(sum(packed), most)


def gunzip(data: bytes, most: int) -> bytes:
    """A large field is expanded twice, first to measure it, so that a refusal costs little memory."""
    parts = []
    size = 0
    with gzip.open(io.BytesIO(data)) as stream:
        while part := stream.read(_READ_BYTES):
            size += len(part)
            check_expansion(size, most)
            if size <= _KEPT_UNMEASURED:
                parts.append(part)
        if size <= _KEPT_UNMEASURED:
            return b"".join(parts)
        stream.seek(0)
        return stream.read(size)


def read_npy(data: bytes) -> np.ndarray:
    """The usual header is read here. NumPy parses it as Python's source, which takes far longer than the rest."""
    header = _USUAL_NPY_HEADER.match(data)
    if header and header.end() == _NPY_PREFIX_BYTES + int.from_bytes(header["size"], "little"):
        with suppress(ValueError, TypeError):  # NumPy's own reader then tells what is wrong
            dtype = np.dtype(header["dtype"].decode())
            return np.frombuffer(data, dtype, int(header["length"]), header.end()).copy()
    try:
        return np.lib.format.read_array(io.BytesIO(data))
    except MemoryError as error:
        _blame_header(error, len(data))
        raise


def read_npz(data: bytes, most: int) -> dict[str, np.ndarray]:
    check_zip(data, most)
    try:
        return dict(np.load(io.BytesIO(data)))
    except MemoryError as error:
        _blame_header(error, max(most, len(data)))
        raise


def _blame_header(error: MemoryError, most_in_file: int) -> None:
    """NumPy allocates what a header claims before it reads. If the file can hold that much, memory is really short."""
    shape = getattr(error, "shape", ())
    dtype = np.dtype(getattr(error, "dtype", np.uint8))
    claimed = math.prod(shape) * dtype.itemsize
    if claimed > most_in_file:
        raise ValueError(f"the array is cut or damaged: its header claims {claimed:,} bytes") from None
