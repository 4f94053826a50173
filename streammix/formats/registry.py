"""The shard formats."""

from collections.abc import Sequence

from streammix.formats.protocol import ShardFormat
from streammix.formats.tar.format import Tar
from streammix.storage.files import File

FORMATS: list[type[ShardFormat]] = [Tar]


def format_of(files: Sequence[File]) -> ShardFormat:
    """The first format that some file's name shows, or else the first of all."""
    return next((one for one in FORMATS if any(one.names.search(file.shown) for file in files)), FORMATS[0])()
