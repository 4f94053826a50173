"""The errors that streammix raises.

Each is built from its message alone, which is how torch rebuilds an error from a worker process.
"""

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


class placed:
    """Put a place, such as a source's name, before the messages of our errors that are raised within.

    It is entered for every batch, where a generator's context would cost several times as much.
    """

    def __init__(self, place: str | None) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._place is not None and isinstance(error, StreamMixError):
            error.args = (f"{self._place}: {error}",)
            if isinstance(error, SampleError):
                error.source = error.source or self._place
