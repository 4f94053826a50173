"""What FFmpeg does not report of a video file: whether it is whole, and whether packets were passed over.

FFmpeg plays what it can. Where frames are lost, the one before them would seem to stay on screen.
"""

import struct
from typing import NamedTuple

from streammix.media.video.reading import VideoFile

_BOX = struct.Struct(">I4sQ")  # of an mp4: its size, its name, and the size again if the first is 1
_MOST_BOXES = 64

# Matroska's elements, by their ids
_SEGMENT = 0x18538067
_CLUSTER = 0x1F43B675
_BLOCK_GROUP = 0xA0
_BLOCKS = (0xA1, 0xA3)
_BESIDE_CLUSTERS = (0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367)
_BESIDE_BLOCKS = (0xE7, 0x5854, 0xA7, 0xAB, 0xBF, 0xEC, 0x75A1, 0x9B, 0xFA, 0xFB, 0xA4, 0x75A2, 0x8E)


def cut_error(file: VideoFile, stated: int) -> ValueError:
    return ValueError(f"the file is cut off: it has {file.size:,} bytes of at least {stated:,}")


def check_mp4_is_whole(file: VideoFile) -> None:
    """By the sizes of its boxes, as far as FFmpeg has read them. Fragments are left to the index."""
    at = 0
    missing = {b"moov", b"mdat"}
    for _ in range(_MOST_BOXES):
        size, name, large_size = _BOX.unpack(file.read_at(at, _BOX.size).ljust(_BOX.size, b"\0"))
        if size == 1:
            size = large_size
        if at + size > file.size:
            raise cut_error(file, at + size)
        missing.discard(name)
        if size < 8 or not missing:
            return
        at += size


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
