"""Any other iterable as a source."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from streammix.errors import ConfigError
from streammix.readers.stream import StreamData
from streammix.runtime.ranks import Ranks
from streammix.sources.staged import Staged
from streammix.sources.streamed import Streamed
from streammix.stages.source import Source
from streammix.stages.stage import Pipeline


class Stream(Streamed):
    """A generator function or an iterable, such as a webdataset pipeline, as a source of a `Mix`.

    It is started again whenever it ends. It resumes through its `state_dict` if it has one, and else by replay.

    >>> from streammix import Mix
    >>> squares = Stream(lambda: ({"n": n * n} for n in range(3)), split=True)
    >>> next(iter(Mix([squares], [5], steps_per_epoch=10)))["n"]
    tensor([0, 1, 4, 0, 1])

    Args:
        split: True has every lane run all of it and keep its share of the items, so it must give the same order each
            time. False says that it already splits itself among ranks and workers.
        rank, world_size: for iterating it alone, as for `Mix`.
    """

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        split: bool,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        gives_items = isinstance(source, Iterable) or callable(source)
        if not gives_items or isinstance(source, Staged | str | bytes | Mapping):
            raise ConfigError(
                f"Stream takes a generator function or a foreign iterable, but got a {type(source).__name__}."
            )
        if isinstance(source, Iterator) and not hasattr(source, "load_state_dict") and _runs_once(source):
            raise ConfigError(
                f"A {type(source).__name__} can be read only once, but a source is started again when it ends. "
                "Pass the function that makes it: Stream(make_items, split=...)."
            )
        if not isinstance(split, bool):
            raise ConfigError(f"split must be True or False, but is {split!r}.")
        ranks = Ranks(rank, world_size)
        super().__init__(Source(StreamData(source, split), Pipeline()), ranks)


def _runs_once(iterator: Iterator[Any]) -> bool:
    """Generators and the built-in iterators run only once. A class of the user's may well rewind in `__iter__`."""
    return type(iterator).__module__ in ("builtins", "itertools", "_io")
