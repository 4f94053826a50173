"""Decode no more of a JPEG than a crop needs: at the smallest scale that covers it, and down to its last row.

Take a picture of 2000 x 3000, and a crop of 1000 x 1000 from row 200 on that is wanted at 224 x 224. At 1/4 of the
scale the crop still has 250 x 250 pixels, so that scale is decoded, and only the picture's first 1208 rows.

The decoder has no option for stopping early, so it is handed a header that claims fewer rows. It runs strictly, since
otherwise it paints a damaged file grey. The header is rebuilt from the segments that decoding needs, so that the
harmless faults which cameras leave in the others are not taken for damage.

Where the optional wheel `turbojpeg` is installed, the rows above the crop and the columns beside it are only parsed.
The pixels are the same.
"""

import math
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

START = b"\xff\xd8"
_END = b"\xff\xd9"
_JFIF = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"

# A header is a run of segments. Each has 0xFF, one of these markers, and (mostly) two bytes of length.
_SCAN = 0xDA
_RESTARTS = 0xDD
_APP0 = 0xE0
_APP1 = 0xE1
_TABLES = {0xC4, 0xCC, 0xDB, _RESTARTS, 0xEE}  # also Huffman, arithmetic and quantisation tables, and Adobe's colours
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = (0xC0, 0xC1)
_PROGRESSIVE = 0xC2
_NO_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xD9)}

# In columns. The decoder blends colours in another way at an edge, and in a narrow strip.
_MARGIN = 4
_LEAST_CROPPED = 32

_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")  # any but a restart, so it ends a scan's coded pixels
_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(?!d[0-7])")
_TIFF_LONG = 4  # the type of an EXIF entry of 32 bits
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
    """A file with its rebuilt header, which is split around the two bytes that give the height."""

    size: Size
    orientation: Orientation
    before_height: bytes
    after_height: bytes  # up to the coded pixels
    coded: memoryview
    is_common: bool  # so that `decoder` takes it; the others are left to Pillow
    is_one_scan: bool
    can_stop: bool  # after any row
    can_crop: bool  # with turbojpeg
    unit_width: int  # of the blocks that are coded together

    @classmethod
    def of(cls, data: bytes) -> Self:
        try:
            segments, frame_index, scan_start, scan_end, orientation, has_restarts = _read_header(data)
            frame = segments[frame_index]
            kind, bits, height, width, channels = struct.unpack_from(">xB2xBHHB", frame)
            is_one_scan = kind in _SEQUENTIAL and data[scan_start + 4] == channels
        except (ValueError, IndexError, struct.error):
            raise ValueError("the JPEG is cut or damaged in its header") from None

        scan_header = data[scan_start:scan_end]
        coded = memoryview(data)[scan_end:]
        if is_one_scan:
            scan_header = data[scan_start : scan_end - 3] + b"\0\x3f\0"  # some phones leave these three 0
            may_be_unfinished = not data.endswith(_END) or data.endswith(_ZEROS_AND_END)
            if may_be_unfinished:  # the zeros of an unfinished download would decode to a pattern
                coded = _without_zeros(data[scan_end:].removesuffix(_END))

        before_height = b"".join([*segments[:frame_index], frame[:5]])
        after_height = b"".join([frame[7:], *segments[frame_index + 1 :], scan_header])
        sampling = frame[11::3]
        is_common = simplejpeg is not None and kind <= _PROGRESSIVE and bits == 8 and sampling in _SAMPLINGS
        can_crop = is_one_scan and channels < 4
        # Stopping makes the decoder complain of the rows left over. Damage between restarts gives the same complaint,
        # and CMYK is not converted after it.
        can_stop = can_crop and not has_restarts
        unit_width = 8 * (int.from_bytes(sampling[:1]) >> 4)
        return cls(
            (height, width),
            orientation or UPRIGHT,
            before_height,
            after_height,
            coded,
            is_common,
            is_one_scan,
            can_stop,
            can_crop,
            unit_width,
        )

    def count_scans(self, most: int) -> int:
        """Each scan is a pass over the whole picture, though it may take only a few bytes. It stops above `most`."""
        scans = 1
        at = 0
        while not self.is_one_scan and scans <= most:
            found = _MARKER.search(self.coded, at)
            if found is None or found[0] == _END:
                break
            marker = found[0][1]
            if marker == _SCAN:
                scans += 1
            at = found.end()
            if marker not in _NO_LENGTH:
                at += int.from_bytes(self.coded[at : at + 2])
        return scans

    def for_pillow(self) -> bytes:
        """Pillow notices that pixels are missing only if no end marker follows. Its decoder looks 8 bytes ahead."""
        header = self._header(self.size[0])
        if not self.is_one_scan:
            return header + self.coded
        coded = self.coded
        marker = _MARKER.search(coded)
        if marker:
            coded = coded[: marker.start()]
        return header + coded + b"\xff\0" * 8

    def decoder(self, part: Box, shrink: int) -> Callable[[], np.ndarray]:
        """A function that decodes that part of the picture at 1 / `shrink` of its size, as RGB with any strides.

        The library decodes the region from `top`, `left` to `bottom`, `right`, and the part is cut from that.
        """
        claimed_rows = self.size[0]
        width = math.ceil(self.size[1] / shrink)
        if self.can_crop and width >= _LEAST_CROPPED and turbojpeg.library():
            unit = self.unit_width // shrink
            top = part.top
            bottom = top + part.height
            left = max(0, min(part.left - _MARGIN, width - _LEAST_CROPPED)) // unit * unit
            right = min(width, max(part.left + part.width + _MARGIN, _LEAST_CROPPED))
            decode_strictly = partial(turbojpeg.decode_part, top=top, left=left, shrink=shrink)
        else:
            if self.can_stop:
                needed_rows = (part.top + part.height + 2) * shrink  # colours are blended from the row below
                claimed_rows = min(claimed_rows, math.ceil(needed_rows / 8) * 8)
            top = left = 0
            bottom = math.ceil(claimed_rows / shrink)
            right = width
            least_size = {"min_height": bottom, "min_width": right} if shrink > 1 else {}
            decode_strictly = partial(simplejpeg.decode_jpeg, strict=True, **least_size)
        shape = bottom - top, right - left, 3
        wanted = Box(part.top - top, part.left - left, part.height, part.width).slices
        header = self._header(claimed_rows)
        stops_early = claimed_rows != self.size[0]

        def decode() -> np.ndarray:
            pixels = np.empty(shape, np.uint8)
            coded = self.coded
            for _ in range(_MOST_TRIMS):
                try:
                    decode_strictly(header + coded, buffer=pixels)
                    return pixels[wanted]
                except ValueError as error:  # its first complaint, raised after the last row
                    complaint = str(error)
                if stops_early and "extraneous bytes" in complaint:  # the rows that were left out
                    return pixels[wanted]
                trimmed = self._without_spare_bytes(bytes(coded), complaint)
                if trimmed is None:
                    break
                coded = trimmed
            raise ValueError(f"the JPEG is cut or damaged ({complaint})")

        return decode

    def _without_spare_bytes(self, coded: bytes, complaint: str) -> memoryview | None:
        """Some encoders leave bytes between the last pixel and the end marker. None if the complaint is of others."""
        last_scan = 0
        if not self.is_one_scan:
            last_scan = coded.partition(_END)[0].rfind(b"\xff\xda") + 2
        marker = _MARKER.search(coded, last_scan)
        if marker is None:
            return None
        if marker[0] != _END and self.is_one_scan:  # spare bytes that look like a marker
            return _without_zeros(coded[: marker.start()])
        spare = _SPARE_BYTES.search(complaint)
        if spare is None:
            return None
        return _without_zeros(coded[: marker.start() - int(spare[1])])

    def _header(self, rows: int) -> bytes:
        return self.before_height + rows.to_bytes(2) + self.after_height


def _read_header(data: bytes) -> tuple[list[bytes], int, int, int, Orientation | None, bool]:
    """Walk the segments up to the first scan's. Raises ValueError or IndexError if the file ends before.

    Returns:
        The segments that decoding needs, the frame's index among them, where the scan's segment starts and ends, the
        EXIF orientation, and whether there are restart markers. A plain tuple, since it is made for every image.
    """
    segments = [START]
    frame_index = 0
    orientation = None
    has_restarts = False
    at = len(START)
    while True:
        at = data.index(b"\xff", at)
        marker = data[at + 1]
        if marker in _NO_LENGTH:
            at += 1
            continue
        start = at
        at += 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _TABLES:
            segments.append(data[start:at])
            if marker == _RESTARTS and any(data[start + 4 : at]):
                has_restarts = True
        elif marker in _FRAMES:
            frame_index = len(segments)
            segments.append(data[start:at])
        elif marker == _APP0 and data.startswith(b"JFIF\0", start + 4):
            segments.append(_JFIF)
        elif marker == _APP1 and data.startswith(b"Exif\0", start + 4):
            orientation = orientation or _orientation(data[start + 10 : at])
        elif marker == _SCAN:
            return segments, frame_index, start, at, orientation, has_restarts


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
                number_format = "I" if kind == _TIFF_LONG else "H"
                (value,) = struct.unpack_from(order + number_format, tiff, entry + 8)
                return EXIF_ORIENTATIONS.get(value)
    return None
