"""The shard formats."""

from collections.abc import Sequence

from streammix.formats.jsonl import JsonLines
from streammix.formats.parquet.format import Parquet
from streammix.formats.protocol import ShardFormat
from streammix.formats.tar.format import Tar
from streammix.storage.files import File

FORMATS: list[type[ShardFormat]] = [Tar, Parquet, JsonLines]


def formats_of(files: Sequence[File]) -> list[type[ShardFormat]]:
    """The formats that the files' names show."""
    shown = [file.shown for file in files]
    return [format for format in FORMATS if any(map(format.names.search, shown))]
