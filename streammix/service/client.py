"""The batches of `streammix serve`. All planning happens here; a server only reads a lane from a cursor."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streammix import randomness
from streammix.errors import ConfigError, placed
from streammix.pipeline.chain import each_through
from streammix.pipeline.items import Context, Item
from streammix.pipeline.stage import Pipeline, Stage
from streammix.plan.blueprint import Blueprint
from streammix.plan.deal import Piece, Place, Window
from streammix.plan.order import derive
from streammix.plan.state import State
from streammix.readers.crew import Crew
from streammix.run.collator import CollateFn, Collator
from streammix.run.iterable import BatchStream, Job
from streammix.run.lane import Drawn, Lane, Names
from streammix.run.ranks import Ranks
from streammix.service.connection import Endpoint
from streammix.service.protocol import Start
from streammix.service.replicas import Subscription, describe
from streammix.settings import Limits
from streammix.storage.store import Access

Transform = Callable[[Any], Any]

_LIMITS = ("retry_seconds", "stall_seconds", "member_bytes")
_NO_DROP = "that would leave the batch short. Return the sample, and filter at the server with select."


class RemoteMix(BatchStream):
    """The batches of `streammix serve`, used like a `Mix`. It reconnects by itself, to any replica.

    >>> import subprocess, sys
    >>> command = [sys.executable, "-m", "streammix", "serve", "shards/printed:42", "--port", "0"]
    >>> server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    >>> mix = RemoteMix(server.stdout.readline())
    >>> len(next(iter(mix))["png"])
    42
    >>> server.terminate()
    >>> server.wait()
    0

    Args:
        url: a server's address, or a list of replicas' addresses, over which the lanes are spread.
        token: the server's bearer token. By default STREAMMIX_TOKEN or, on loopback, the one that your servers use.
        transform: a function of one sample, or a dict of them by source name. It runs here, with the random numbers
            that `map` would have in a local mix. It cannot drop a sample.
        collate_fn, by_source, rank, world_size: as for `Mix`. The server's own are not used.
        limits: its `retry_seconds` and `stall_seconds` apply to the connections, and `member_bytes` to a batch.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        token: str | None = None,
        transform: Transform | Mapping[str, Transform] | None = None,
        collate_fn: CollateFn | Mapping[str, CollateFn] | None = None,
        by_source: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        limits: Limits | None = None,
    ) -> None:
        ranks = Ranks(rank, world_size)
        limits = Access.of(None, None, limits).limits
        if not (urls := list(url) if isinstance(url, list | tuple) else [str(url)]):
            raise ConfigError("url is an empty list. Give at least one server's address.")
        endpoints = [Endpoint.of(one, token, limits) for one in urls]
        if limits != Limits(**{name: getattr(limits, name) for name in _LIMITS}):
            warnings.warn(f"Only {', '.join(_LIMITS)} apply here. Set other limits at the server.", stacklevel=2)
        description = describe(endpoints)
        names = description.blueprint.recipe.names
        if not isinstance(transform, Mapping):
            transform = {} if transform is None else dict.fromkeys(names, transform)
        if unknown := [name for name in transform if name not in names]:
            raise ConfigError(f"transform names {unknown[0]!r}, but the sources are {list(names)}.")
        transforms = {name: Pipeline((Stage.of("transform", fn),)) for name, fn in transform.items()}
        supply = _RemoteSupply(endpoints, description.id, description.blueprint, transforms)
        super().__init__(Job(supply, Collator(collate_fn, by_source, names), ranks))


@dataclass(frozen=True)
class _RemoteSupply:
    replicas: list[Endpoint]
    mix_id: str
    blueprint: Blueprint
    transforms: dict[str, Pipeline]

    def __repr__(self) -> str:
        urls = [replica.url for replica in self.replicas]
        return repr(urls[0] if len(urls) == 1 else urls)

    def blueprint_for(self, saved: State) -> Blueprint:
        return self.blueprint.as_saved(saved)

    def open(self, state: State, crew: Crew) -> Lane:
        start = Start(self.mix_id, state.only([state.batch % state.lanes]))
        return _RemoteLane(self.replicas, start, self.transforms)


class _RemoteLane:
    def __init__(self, replicas: list[Endpoint], start: Start, transforms: dict[str, Pipeline]) -> None:
        self._subscription, self._state, self._transforms = Subscription(replicas, start), start.state, transforms
        self._batch = start.state.batch

    def draw(self) -> Drawn:
        drawn = self._subscription.receive()
        if self._transforms:
            with randomness.borrowed():
                for name, samples in drawn.samples.items():
                    if name in self._transforms:
                        randomness.reseed(derive(derive(self._state.seed, name), "stages", self._batch))
                        with placed(name):
                            samples[:] = _transformed(self._transforms[name], samples, drawn.names[name])
        self._batch += self._state.lanes
        return drawn

    def close(self) -> None:
        self._subscription.close()


def _transformed(transform: Pipeline, samples: list[Any], names: Names) -> list[Any]:
    window = Window(Place(), Piece(0, 0, 0), 0)
    items = [Item(sample, window, 0, url, key) for sample, url, key in zip(samples, *names, strict=True)]
    return each_through(transform, items, Context(remedy="Mend it, or leave such samples out at the server."), _NO_DROP)
