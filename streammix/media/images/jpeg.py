"""Decode no more of a JPEG than a crop needs: at the smallest scale that covers it, and down to its last row.

The decoder has no option for stopping early, so it is handed a header that claims fewer rows. It runs strictly, since
otherwise it paints a damaged file grey. The header is rebuilt from the segments that decoding needs, so that the
harmless faults which cameras leave in the others are not taken for damage.

Where the optional wheel `turbojpeg` is installed, the rows above the crop and the columns beside it are only parsed.
The pixels are the same.
"""

import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from streammix.internals import turbojpeg
from streammix.media.images.crops import EXIF_ORIENTATIONS, EXIF_TAG, UPRIGHT, Box, Orientation, Size

try:
    import simplejpeg
except ImportError:  # no wheel for this platform
    simplejpeg = None

START, _END = b"\xff\xd8", b"\xff\xd9"
_JFIF = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
_SCAN, _RESTARTS, _APP0, _APP1 = 0xDA, 0xDD, 0xE0, 0xE1
_TABLES = {0xC4, 0xCC, 0xDB, _RESTARTS, 0xEE}  # also Huffman, arithmetic and quantisation tables, and Adobe's colours
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_NO_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xD9)}
_MARGIN, _LEAST_CROPPED = 4, 32  # columns; the decoder blends colours in another way at an edge, and in a narrow strip
_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")  # any but a restart, so it ends a scan's coded pixels
_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(?!d[0-7])")
_MOST_TRIMS = 10  # the decoder does not count the spare bytes that it has read ahead, which are 8 at most
_ENDING_ZEROS = 4  # so many may be the codes of flat colour
_ZEROS_AND_END = bytes(_ENDING_ZEROS + 1) + _END
# Each channel's sampling factors, for grey, colour and CMYK.
_SAMPLINGS = {
    bytes(factors)
    for first in (0x11, 0x21, 0x12, 0x22, 0x41)
    for factors in ([first], [first, 0x11, 0x11], [first, 0x11, 0x11, first])
}


class Jpeg(NamedTuple):
    size: Size
    orientation: Orientation
    before_height: bytes
    after_height: bytes  # up to the coded pixels
    coded: memoryview
    is_common: bool  # so that `decoder` takes it
    is_one_scan: bool
    can_stop: bool
    can_crop: bool
    unit_width: int  # of the blocks that are coded together

    @classmethod
    def of(cls, data: bytes) -> Self:
        kept, place, at, orientation, restarts = [START], 0, 2, None, False
        try:
            while True:
                at = data.index(b"\xff", at)
                if (marker := data[at + 1]) in _NO_LENGTH:
                    at += 1
                    continue
                start, at = at, at + 2 + (data[at + 2] << 8 | data[at + 3])
                if marker in _TABLES:
                    kept.append(data[start:at])
                    restarts = restarts or (marker == _RESTARTS and any(data[start + 4 : at]))
                elif marker in _FRAMES:
                    place = len(kept)
                    kept.append(data[start:at])
                elif marker == _APP0 and data.startswith(b"JFIF\0", start + 4):
                    kept.append(_JFIF)
                elif marker == _APP1 and data.startswith(b"Exif\0", start + 4):
                    orientation = orientation or _orientation(data[start + 10 : at])
                elif marker == _SCAN:
                    break
            kind, bits, height, width, channels = struct.unpack_from(">xB2xBHHB", frame := kept[place])
            is_one_scan = kind in _SEQUENTIAL and data[start + 4] == channels
        except (ValueError, IndexError, struct.error):
            raise ValueError("the JPEG is cut or damaged in its header") from None
        scan = data[start : at - 3] + b"\0\x3f\0" if is_one_scan else data[start:at]  # some phones leave these three 0
        # The zeros of an unfinished download would decode to a pattern.
        may_be_unfinished = is_one_scan and (not data.endswith(_END) or data.endswith(_ZEROS_AND_END))
        return cls(
            (height, width),
            orientation or UPRIGHT,
            b"".join([*kept[:place], frame[:5]]),
            b"".join([frame[7:], *kept[place + 1 :], scan]),
            _without_zeros(data[at:].removesuffix(_END)) if may_be_unfinished else memoryview(data)[at:],
            simplejpeg is not None and kind <= _PROGRESSIVE and bits == 8 and frame[11::3] in _SAMPLINGS,
            is_one_scan,
            # The complaint about the rows left over also comes of damage between restarts, and CMYK is not
            # converted after it.
            is_one_scan and not restarts and channels < 4,
            is_one_scan and channels < 4,
            8 * (int.from_bytes(frame[11:12]) >> 4),
        )

    def count_scans(self, most: int) -> int:
        """Each scan is a pass over the whole picture, though it may take only a few bytes. It stops above `most`."""
        scans, at = 1, 0
        while not self.is_one_scan and scans <= most:
            marker = _MARKER.search(self.coded, at)
            if marker is None or marker[0] == _END:
                break
            scans += marker[0][1] == _SCAN
            at = marker.end()
            if marker[0][1] not in _NO_LENGTH:
                at += int.from_bytes(self.coded[at : at + 2])
        return scans

    def for_pillow(self) -> bytes:
        """Pillow notices that pixels are missing only if no end marker follows. Its decoder looks 8 bytes ahead."""
        if not self.is_one_scan:
            return self._header(self.size[0]) + self.coded
        marker = _MARKER.search(self.coded)
        return self._header(self.size[0]) + self.coded[: marker.start() if marker else None] + b"\xff\0" * 8

    def decoder(self, part: Box, shrink: int) -> Callable[[], np.ndarray]:
        """What gives that part of the picture at 1 / `shrink` of its size, as RGB with any strides."""
        rows, right = self.size[0], -(-self.size[1] // shrink)
        if self.can_crop and right >= _LEAST_CROPPED and turbojpeg.library():
            unit = self.unit_width // shrink
            top, left = part.top, max(0, min(part.left - _MARGIN, right - _LEAST_CROPPED)) // unit * unit
            bottom, right = top + part.height, min(right, max(part.left + part.width + _MARGIN, _LEAST_CROPPED))
            strictly = partial(turbojpeg.decode_part, top=top, left=left, shrink=shrink)
        else:
            if self.can_stop:  # a little lower, since colours are blended from the row below
                rows = min(rows, ((part.top + part.height + 2) * shrink + 7) // 8 * 8)
            top, left, bottom = 0, 0, -(-rows // shrink)
            least = {"min_height": bottom, "min_width": right} if shrink > 1 else {}
            strictly = partial(simplejpeg.decode_jpeg, strict=True, **least)
        shape = bottom - top, right - left, 3
        wanted = Box(part.top - top, part.left - left, part.height, part.width).slices
        header, is_whole = self._header(rows), rows == self.size[0]

        def decode() -> np.ndarray:
            pixels, coded = np.empty(shape, np.uint8), self.coded
            for _ in range(_MOST_TRIMS):
                try:
                    strictly(header + coded, buffer=pixels)
                    return pixels[wanted]
                except ValueError as error:  # its first complaint, raised after the last row
                    complaint = str(error)
                if not is_whole and "extraneous bytes" in complaint:  # the rows that were left out
                    return pixels[wanted]
                trimmed = self._without_spare_bytes(bytes(coded), complaint)
                if trimmed is None:
                    break
                coded = trimmed
            raise ValueError(f"the JPEG is cut or damaged ({complaint})")

        return decode

    def _without_spare_bytes(self, coded: bytes, complaint: str) -> memoryview | None:
        """Some encoders leave bytes between the last pixel and the end marker. None if the complaint is of others."""
        last_scan = 0 if self.is_one_scan else coded.partition(_END)[0].rfind(b"\xff\xda") + 2
        marker = _MARKER.search(coded, last_scan)
        if marker is None:
            return None
        if marker[0] != _END and self.is_one_scan:  # spare bytes that look like a marker
            return _without_zeros(coded[: marker.start()])
        spare = _SPARE_BYTES.search(complaint)
        return _without_zeros(coded[: marker.start() - int(spare[1])]) if spare else None

    def _header(self, rows: int) -> bytes:
        return self.before_height + rows.to_bytes(2) + self.after_height


def _without_zeros(coded: bytes) -> memoryview:
    return memoryview(coded[: len(coded.rstrip(b"\0")) + _ENDING_ZEROS] + _END)


def _orientation(tiff: bytes) -> Orientation | None:
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):  # viewers, too, show a picture whose EXIF is broken as it is stored
        (first,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, first)
        for entry in range(first + 2, first + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == EXIF_TAG:
                return EXIF_ORIENTATIONS.get(struct.unpack_from(order + "HI"[kind == 4], tiff, entry + 8)[0])
    return None
