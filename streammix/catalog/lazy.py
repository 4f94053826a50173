"""What `lazy=` asks of a source's shards, and whether it has them counted."""

from collections.abc import Iterable, Sequence

from streammix.errors import ConfigError
from streammix.fields import Fields
from streammix.formats.protocol import ShardFormat
from streammix.formats.tar.lazy import LazyTar, not_plain
from streammix.storage.files import SHARD_NAME, File

Lazy = str | Iterable[str] | None

# Counting takes a request for each sample. With so many shards that is a long wait, and lanes can take whole ones.
MOST_SHARDS_COUNTED = 999


def lazy_format(lazy: str | Iterable[str], kind: type[ShardFormat], files: Sequence[File]) -> LazyTar:
    choices = Fields.of(lazy, "lazy").choices
    if kind.has_rows:
        raise ConfigError(
            f"lazy= is for the members of tars, but these shards are read as {kind.name}, where a value cannot be "
            "fetched apart from its row. Store the large files on their own, and name them for fetch(..., lazy=True)."
        )
    for file in files:
        extension = SHARD_NAME.search(file.shown)
        if not file.ranges or (extension and extension[0].lower() != ".tar"):
            raise not_plain(file)
    return LazyTar(tuple(sorted({name.lower() for choice in choices for name in choice})))
