"""Give a PNG the closing chunk that it lacks, if all its pixels are there."""

import struct
import zlib

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_CHUNK_OVERHEAD = 12  # its length, name and checksum
_INFLATED_AT_ONCE = 1 << 12
_MOST_BYTES_A_PIXEL = 10  # four channels of 16 bits, and each row's filter byte


def with_closing_chunk(data: bytes, most_pixels: int) -> bytes:
    """Any other file, and a PNG that is cut inside its pixels, is returned as it is."""
    if not data.startswith(_SIGNATURE) or data.endswith(_END):
        return data
    pixel_chunks = []
    at = len(_SIGNATURE)
    while at + _CHUNK_OVERHEAD <= len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        end = at + _CHUNK_OVERHEAD + size
        if name == b"IEND":
            return data
        if end > len(data) or not name.isalpha():
            break
        if name == b"IDAT":
            pixel_chunks.append(data[at + 8 : end - 4])
        at = end
    if not _is_whole_stream(b"".join(pixel_chunks), most_pixels * _MOST_BYTES_A_PIXEL):
        return data
    return data[:at] + _END


def _is_whole_stream(compressed: bytes, most_bytes: int) -> bool:
    inflater = zlib.decompressobj()
    size = 0
    for start in range(0, len(compressed), _INFLATED_AT_ONCE):
        try:
            size += len(inflater.decompress(compressed[start : start + _INFLATED_AT_ONCE]))
        except zlib.error:
            return False
        if inflater.eof or size > most_bytes:
            break
    return inflater.eof
