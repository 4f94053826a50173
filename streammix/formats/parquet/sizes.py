"""Tell how much memory a row group's rows take before they are decoded.

A footer gives encoded sizes, and an encoding stores what repeats only once: 10 million zeros in a list take 500 bytes,
and so do 4,000 rows that refer to one text in the column's dictionary.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

_NUMBER_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
_OBJECT_BYTES = 64
_INDEX_BYTES = 4  # the most that a reference to a dictionary takes in a data page
_PAGE_HEADERS_BYTES = 16 << 10
_HARMLESS_BATCH = 32 << 20  # bytes
_BEARABLE_BATCH = 256 << 20
_DICTIONARY_HEADER_BYTES = 32
_LIST_LEVEL = re.compile(r"\.list\.\w+$")

# In Thrift's compact form: the page's type, its two sizes, perhaps a checksum, and the number of entries.
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_DICTIONARY_HEADER = re.compile(rb"\x15\x04\x15(%b)\x15%b(?:\x15%b\x3c|\x4c)\x15(%b)" % ((_VARINT,) * 4))


def list_bytes(chunk: Any, rows: int) -> int:
    """Of the values in a column chunk's lists. In a list of numbers they lie in an array; else each is an object."""
    is_bare_list = "." not in _LIST_LEVEL.sub("", chunk.path_in_schema)
    value_bytes = _OBJECT_BYTES
    if is_bare_list:
        value_bytes = _NUMBER_BYTES.get(chunk.physical_type, _OBJECT_BYTES)
    return max(0, int(chunk.num_values) - rows) * value_bytes


def may_repeat_long_values(chunk: Any, share: float, read: Callable[[int, int], bytes]) -> bool:
    """Whether this share of a column chunk's rows could be decoded to far more memory than the footer suggests."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return False
    values_at_once = chunk.num_values * min(1, share)
    if values_at_once * chunk.total_uncompressed_size <= _HARMLESS_BATCH:
        return False
    start = chunk.dictionary_page_offset
    data_page_bytes = chunk.total_compressed_size - (chunk.data_page_offset - start)
    if data_page_bytes > _INDEX_BYTES * chunk.num_values + _PAGE_HEADERS_BYTES:
        return False  # the writer gave up on the dictionary, and wrote the values out
    header = _DICTIONARY_HEADER.match(read(start, start + _DICTIONARY_HEADER_BYTES))
    if not header:
        return False
    dictionary_bytes, entries = map(_number, header.groups())
    repeats = chunk.num_values - entries
    worst = min(repeats, values_at_once) * dictionary_bytes
    if repeats > entries:
        return bool(worst > _HARMLESS_BATCH)
    return bool(worst > _BEARABLE_BATCH)  # looking decodes the dictionary twice, which a few repeats are not worth


def text_bytes(column: Any) -> Any:
    """The bytes that each row's references stand for. The column has one leaf, which was read as a dictionary."""
    from pyarrow import compute, types

    if types.is_dictionary(column.type):
        return compute.binary_length(column.dictionary).take(column.indices).fill_null(0).to_numpy()
    if types.is_struct(column.type):
        return text_bytes(column.flatten()[0])
    rows = compute.list_parent_indices(column).to_numpy()
    return np.bincount(rows, text_bytes(column.flatten()), minlength=len(column))


def _number(varint: bytes) -> int:
    """Thrift's: seven bits to a byte, the lowest first, and the very lowest is the sign."""
    return sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(varint)) >> 1
