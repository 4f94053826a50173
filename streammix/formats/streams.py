"""Decompress xz and bzip2 files of several streams, as `cat a.xz b.xz` and pbzip2 make them.

Python's own readers take a later stream that fails at its start for trailing junk, and end without a word.
"""

from bz2 import BZ2Decompressor
from lzma import FORMAT_XZ, LZMADecompressor
from typing import BinaryIO

_INPUT_STEP = 8 << 10


class Streams:
    """Zeros may pad a stream. Anything else that follows one must be a sound stream."""

    def __init__(self, stored: BinaryIO, compression: str) -> None:
        self._stored = stored
        self._compression = compression
        self._decompressor = self._new_decompressor()

    def read1(self, most: int) -> bytes:
        """Empty only at the end."""
        while True:
            data = b""
            if self._decompressor.eof:
                data = self._start_of_next_stream()
                if not data:
                    return b""
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input:
                data = self._stored.read(_INPUT_STEP)
                if not data:
                    raise EOFError("the file ends inside a compressed stream")
            part = self._decompressor.decompress(data, most)
            if part:
                return part

    def _new_decompressor(self) -> BZ2Decompressor | LZMADecompressor:
        if self._compression == "xz":
            return LZMADecompressor(FORMAT_XZ)
        return BZ2Decompressor()

    def _start_of_next_stream(self) -> bytes:
        data = self._decompressor.unused_data.lstrip(b"\0")
        while not data:
            following = self._stored.read(_INPUT_STEP)
            if not following:
                break
            data = following.lstrip(b"\0")
        return data
