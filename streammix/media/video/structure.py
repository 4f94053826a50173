"""What FFmpeg does not report of a video file: whether it is whole, and whether packets were passed over.

FFmpeg plays what it can. Where frames are lost, the one before them would seem to stay on screen.
"""

import struct
from typing import NamedTuple

from streammix.media.video.reading import VideoFile

_BOX = struct.Struct(">I4sQ")  # of an mp4: its size, its name, and the size again if the first is 1
_LONGEST_SIDX = 1 << 20
_H264_SLICES = range(1, 6)  # the types of the units that hold a picture
_SHORT_HOLE = bytes(16)
_LONG_HOLE = bytes(2048)

# Matroska's elements, by their ids
_SEGMENT = 0x18538067
_CLUSTER = 0x1F43B675
_BLOCK_GROUP = 0xA0
_BLOCKS = (0xA1, 0xA3)
_BESIDE_CLUSTERS = (0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367)
_BESIDE_BLOCKS = (0xE7, 0x5854, 0xA7, 0xAB, 0xBF, 0xEC, 0x75A1, 0x9B, 0xFA, 0xFB, 0xA4, 0x75A2, 0x8E)


def cut_error(file: VideoFile, stated: int) -> ValueError:
    return ValueError(f"the file is cut off: it has {file.size:,} bytes of at least {stated:,}")


def check_mp4_is_whole(file: VideoFile, is_fragmented: bool) -> None:
    """By the sizes of its boxes. Fragments are many, so they are not walked if the box that closes them is there."""
    walks_all = is_fragmented and file.read_at(max(0, file.size - 12), 4) != b"mfro"
    awaited = {b"moov", b"mdat"}
    at = 0
    while at < file.size and (awaited or walks_all):
        head = file.read_at(at, _BOX.size)
        size, name, large_size = _BOX.unpack(head.ljust(_BOX.size, b"\0"))
        if size == 1:
            size = large_size
        end = at + max(size, 8)
        if name == b"sidx" and end <= file.size:
            end += _bytes_listed_in(file.read_at(at + 8, min(size, _LONGEST_SIDX)))
        if end > file.size or (name == b"moof" and end == file.size):
            raise cut_error(file, max(end, file.size + 1))
        if size < 8:  # the box takes the rest of the file
            return
        awaited.discard(name)
        at = end


def _bytes_listed_in(sidx: bytes) -> int:
    """How far the fragments reach that this index lists, from its own end."""
    width = 4 if sidx.startswith(b"\0") else 8  # of its times and offsets, by its version
    offset = int.from_bytes(sidx[12 + width : 12 + 2 * width])
    table = 16 + 2 * width
    count = int.from_bytes(sidx[table - 2 : table])
    return offset + sum(int.from_bytes(sidx[at : at + 4]) & 0x7FFFFFFF for at in range(table, table + 12 * count, 12))


def is_spoilt(packet: bytes, codec: str) -> bool:
    """Damage of which decoders often make a picture: zeros, as an unfinished download leaves them, or a lost frame."""
    if codec in ("vp8", "vp9", "libdav1d"):
        return _LONG_HOLE in packet.rstrip(b"\0")
    if codec not in ("h264", "hevc"):
        return False
    units = _units_in(packet)
    if codec == "h264" and units and not any(unit[0] & 0x1F in _H264_SLICES for unit in units):
        return True
    # A unit may be padded with zeros, but never has three in a row within it.
    return any(_SHORT_HOLE in unit.rstrip(b"\0") for unit in units)


def _units_in(packet: bytes) -> list[bytes]:
    """Those of H.264 or HEVC, each of which has its length before it. Nothing if they are framed in another way."""
    units = []
    at = 0
    while at < len(packet):
        end = at + 4 + int.from_bytes(packet[at : at + 4])
        if end > len(packet):
            return []
        if end == at + 4:  # padding, or a hole that the decoder refuses
            break
        units.append(packet[at + 4 : end])
        at = end
    return units


class _Element(NamedTuple):
    id: int
    start: int  # of its content
    size: int | None  # a recording that is written live does not know it
    first_byte: bytes  # of a block, this is its track


def _element_at(file: VideoFile, at: int) -> _Element:
    """The id and the size are numbers whose first set bit tells their length in bytes."""
    head = file.read_at(at, 18).ljust(19, b"\0")
    id_length = 9 - head[0].bit_length()
    size_length = 9 - head[id_length].bit_length()
    length = id_length + size_length
    unknown = (1 << 7 * size_length) - 1
    size = int.from_bytes(head[id_length:length]) & unknown
    known_size = None if size == unknown else size
    return _Element(int.from_bytes(head[:id_length]), at + length, known_size, head[length : length + 1])


def check_matroska_is_whole(file: VideoFile) -> None:
    header = _element_at(file, 0)
    segment = _element_at(file, header.start + (header.size or 0))
    if segment.id == _SEGMENT and segment.start + (segment.size or 0) > file.size:
        raise cut_error(file, segment.start + (segment.size or 0))


class MatroskaTrail:
    """Follows FFmpeg from the start of a cluster, since after damage it silently goes on at the next one."""

    def __init__(self, file: VideoFile, cluster: int) -> None:
        self._file = file
        self._at = cluster
        self._track: bytes | None = None

    def advance_to(self, position: int) -> None:
        """Raises ValueError unless the video's next block is at `position`, which may be the end of the file."""
        while self._at < position:
            element = _element_at(self._file, self._at)
            if element.id in (_CLUSTER, _BLOCK_GROUP):
                self._at = element.start
                continue
            is_block = element.id in _BLOCKS
            if element.size is None or not (is_block or element.id in _BESIDE_BLOCKS + _BESIDE_CLUSTERS):
                break
            if is_block and element.start == position:
                self._track = element.first_byte
                self._at = element.start + element.size
                return
            if is_block and element.first_byte == self._track:
                break
            self._at = element.start + element.size
        if not self._at == position == self._file.size:
            raise ValueError(f"the file is cut off or damaged near byte {min(self._at, position):,}")
