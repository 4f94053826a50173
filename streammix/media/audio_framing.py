"""What FFmpeg does not report of a sound file: whether it is whole, and where files that were joined meet.

FFmpeg plays what it can. A recording that has silently lost a part no longer fits its transcript.
"""

import re
import struct
import zlib

_OGG_PAGE = struct.Struct("<4sxB8xIIIB")  # mark, flags, stream, page number, checksum, count of segments
_OGG_LAST_PAGE = 4
_MIRRORED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_UNKNOWN_SIZE = 0x7FFF0000  # and above, in 32 bits: what a WAV's header says if it was written to a pipe

_MP3_TAG = re.compile(rb"\0*(ID3|TAG|APETAGEX|LYRICSBEGIN)")
# Each of the patterns below begins with plain bytes, which makes the search fast.
_XING_FRAMES = [re.compile(mark + rb"\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f](.{4})", re.DOTALL) for mark in (b"Xing", b"Info")]
_HEADERS = {  # by the name of FFmpeg's demuxer
    "aiff": re.compile(rb"FORM.{4}AIF[FC]", re.DOTALL),
    "asf": re.compile(rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11\xa6\xd9"),
    "au": re.compile(rb"\.snd\0\0\0[\x18-\xff].{4}\0\0\0[\1-\x1b]", re.DOTALL),
    "caf": re.compile(rb"caff\0\x01\0\0desc"),
    "mov": re.compile(rb"ftyp(?<=\0\0\0.ftyp)", re.DOTALL),
    "nistsphere": re.compile(rb"NIST_1A\n"),
    "voc": re.compile(rb"Creative Voice File\x1a"),
    "w64": re.compile(rb"riff\x2e\x91\xcf\x11\xa5\xd6"),
    "wav": re.compile(rb"WAVE(?<=R(?:IFF|IFX|F64).{4}WAVE)", re.DOTALL),
}


def is_ogg(data: bytes) -> bool:
    return data.startswith(b"OggS", _after_id3(data, 0))


def ogg_links(data: bytes) -> list[bytes]:
    """The Ogg files that were chained to make this one. Raises ValueError if a page is damaged or missing."""
    links: list[bytes] = []
    next_page: dict[int, int] = {}  # of each stream that has begun and not ended
    link_start = at = _after_id3(data, 0)
    while at + _OGG_PAGE.size <= len(data):
        mark, flags, stream, number, checksum, segments = _OGG_PAGE.unpack_from(data, at)
        body = at + _OGG_PAGE.size + segments
        end = body + sum(data[body - segments : body])
        if mark != b"OggS" or _ogg_checksum(data[at:end]) != checksum:
            break
        if number != next_page.get(stream, number):
            break
        next_page[stream] = number + 1
        if flags & _OGG_LAST_PAGE:
            del next_page[stream]
        at = end
        if not next_page:
            links.append(data[link_start:at])
            at = data.find(b"OggS", at)  # there may be a tag between them, or at the end
            if at < 0:
                return links
            link_start = at
    raise ValueError(f"the file is cut off or damaged: it lacks a sound Ogg page at byte {at:,}")


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order, and without its inversions."""
    blanked = page[:22] + bytes(4) + page[26:]
    mirrored = zlib.crc32(blanked.translate(_MIRRORED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRRORED_BITS), "big")


def _wav_is_cut(data: bytes) -> bool:
    """Whether a WAV or RF64 file holds fewer bytes of samples than its header says."""
    order = ">" if data.startswith(b"RIFX") else "<"
    at = 12
    large_size = None  # RF64 has its size in a chunk of its own
    while at + 8 <= len(data):
        name, size = struct.unpack_from(f"{order}4sI", data, at)
        at += 8
        if name == b"ds64":
            large_size = int.from_bytes(data[at + 8 : at + 16], "little", signed=True)
        elif name == b"data":
            if large_size is not None:
                was_never_closed = large_size <= 0 and at < len(data)
                return was_never_closed or at + large_size > len(data) + 1
            missing: int = at + size - len(data)
            return size < _UNKNOWN_SIZE and missing > 1  # some writers count a byte that they leave out
        at += size + size % 2
    return False


def _w64_is_cut(data: bytes) -> bool:
    return int.from_bytes(data[16:24], "little", signed=True) > len(data) + 7  # chunks are padded to 8 bytes


def _caf_is_cut(data: bytes) -> bool:
    at = 8
    while at + 12 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 12], signed=True)
        if size < 0:  # written to a pipe
            return False
        at += 12 + size
    return at > len(data)


# For the kinds whose length FFmpeg takes from the file's size, by the name of its demuxer.
CUT_CHECKS = {"wav": _wav_is_cut, "w64": _w64_is_cut, "caf": _caf_is_cut}


def has_second_header(data: bytes, demuxer: str) -> bool:
    """Whether files were joined whose kind does not allow it. FFmpeg would stop after the first, or play a header."""
    if demuxer not in _HEADERS:
        return False
    if demuxer == "wav" and int.from_bytes(data[4:8], "little") + 8 == len(data):  # the usual case needs no search
        return False
    return _HEADERS[demuxer].search(data, _after_id3(data, 0) + 12) is not None


def mp3_is_cut(data: bytes, frames: int) -> bool:
    """Whether its Xing frames, of which each joined file may have one, state more frames than there are."""
    start = _after_id3(data, 0)
    marks = sorted((found.start(), found[1]) for mark in _XING_FRAMES for found in mark.finditer(data, start))
    stated = [int.from_bytes(count) for _, count in marks]
    slack = 2 * len(stated)  # encoders differ in what they count
    first_counts_all = bool(stated) and abs(frames - stated[0]) <= slack  # as after a tool has mended joined files
    return frames + slack < sum(stated) and not first_counts_all


def mp3_after_tags(data: bytes, at: int) -> int | None:
    """If tags begin at this byte of an MP3, where they end. In joined files, the next one's frames begin there."""
    end = None
    while tag := _MP3_TAG.match(data, at):
        at = tag.start(1)
        if tag[1] == b"ID3":
            at = _after_id3(data, at)
        elif tag[1] == b"TAG":
            at += 128
        elif tag[1] == b"APETAGEX":
            at += 32 + int.from_bytes(data[at + 12 : at + 16], "little")
        else:
            at = len(data) - len(data[at:].partition(b"LYRICS200")[2])
        end = at
    return end


def _after_id3(data: bytes, at: int) -> int:
    if not data.startswith(b"ID3", at):
        return at
    size = 0
    for byte in data[at + 6 : at + 10]:
        size = size << 7 | byte
    return at + 10 + size
