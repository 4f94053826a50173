"""The errors that streammix raises.

Each is built from its message alone, which is how torch rebuilds an error from a worker process.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

__all__ = ["ConfigError", "SampleError", "ShardError", "StateError", "StorageError", "StreamMixError"]


class StreamMixError(Exception):
    """The base of every error that streammix raises."""


class ConfigError(StreamMixError, ValueError):
    """An argument or a mix file is wrong."""


class StorageError(StreamMixError):
    """A file is missing, forbidden or changed, or stayed unreachable past the retry budget. Never skipped."""


class ShardError(StreamMixError):
    """A shard or its index is damaged, or is not laid out as WebDataset requires."""


class SampleError(StreamMixError):
    """A sample lacks a field or failed in a stage, or a source has no usable sample.

    `source`, `url` and `key` tell which sample, as far as that is known. A plain DataLoader's workers lose them.
    """

    source: str | None = None
    url: str | None = None
    key: Any = None


class StateError(StreamMixError, ValueError):
    """A saved state is damaged, or does not fit this mix."""


def about(error: SampleError, url: str | None, key: Any, source: str | None = None) -> SampleError:
    """The error, with the sample that it is about noted on it."""
    error.source = source
    error.url = url
    error.key = key
    return error


@contextmanager
def placed(place: str | None) -> Iterator[None]:
    """Put a place, such as a source's name, before the messages of our errors that are raised within."""
    try:
        yield
    except StreamMixError as error:
        if place is not None:
            error.args = (f"{place}: {error}",)
            if isinstance(error, SampleError):
                error.source = error.source or place
        raise
