"""The batches of a `streammix serve` process. All planning happens here; the server only reads a lane from a cursor."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import msgspec

from streammix import randomness
from streammix.errors import ConfigError, StorageError, placed
from streammix.pipeline.chain import each_through
from streammix.pipeline.items import Context, Item
from streammix.pipeline.ledger import Tally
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
from streammix.service.connection import Answer, Endpoint
from streammix.service.protocol import FORMAT, CursorWriter, Description, Start
from streammix.service.wire import read_batch
from streammix.settings import Limits
from streammix.storage.files import printable
from streammix.storage.store import Access, Store

Transform = Callable[[Any], Any]

_NO_DROP = "that would leave the batch short. Return the sample, and filter at the server with select."


class RemoteMix(BatchStream):
    """The batches of a `streammix serve` process, used like a `Mix`. It reconnects by itself, to any replica.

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
        token: the server's bearer token. By default, STREAMMIX_TOKEN.
        transform: a function of one sample, or a dict of them by source name. It runs here, with the random numbers
            that `map` would have in a local mix. It cannot drop a sample.
        collate_fn, by_source, rank, world_size: as for `Mix`. The server's own are not used.
        limits: its `retry_seconds` and `stall_seconds` apply to the connection.
    """

    def __init__(
        self,
        url: str,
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
        endpoint = Endpoint.of(url, token, Access.of(None, None, limits).limits)
        if endpoint.limits != Limits(
            retry_seconds=endpoint.limits.retry_seconds, stall_seconds=endpoint.limits.stall_seconds
        ):
            warnings.warn(
                "Only retry_seconds and stall_seconds apply here. Set other limits at the server.", stacklevel=2
            )
        description = _describe(endpoint)
        names = description.blueprint.recipe.names
        if not isinstance(transform, Mapping):
            transform = {} if transform is None else dict.fromkeys(names, transform)
        if unknown := [name for name in transform if name not in names]:
            raise ConfigError(f"transform names {unknown[0]!r}, but the sources are {list(names)}.")
        transforms = {name: Pipeline((Stage.of("transform", fn),)) for name, fn in transform.items()}
        supply = _RemoteSupply(endpoint, description.id, description.blueprint, transforms)
        super().__init__(Job(supply, Collator(collate_fn, by_source, names), ranks))


@dataclass(frozen=True)
class _RemoteSupply:
    endpoint: Endpoint
    identity: str
    blueprint: Blueprint
    transforms: dict[str, Pipeline]

    def __repr__(self) -> str:
        return repr(self.endpoint.url)

    def blueprint_for(self, saved: State) -> Blueprint:
        return self.blueprint

    def open(self, state: State, crew: Crew) -> Lane:
        start = Start(self.identity, state.only([state.batch % state.lanes]))
        return _RemoteLane(self.endpoint, start, self.transforms)


class _Versioned(msgspec.Struct):
    format: int


def _describe(endpoint: Endpoint) -> Description:
    def fetch() -> bytes:
        with closing(Answer(endpoint, "/v1/mix")) as answer:
            return answer.read_all()

    text, shown = Store(Access(limits=endpoint.limits)).retrying(endpoint.url, fetch), printable(endpoint.url)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise StorageError(
                f"{shown} speaks format {version}; this release speaks up to {FORMAT}. Upgrade streammix."
            )
        return msgspec.json.decode(text, type=Description)
    except (msgspec.DecodeError, UnicodeError):
        raise StorageError(f"{shown} does not describe a mix. Pass the address of a `streammix serve`.") from None


class _RemoteLane:
    """Holds the cursor after the last whole batch, and asks again from there after any fault."""

    def __init__(self, endpoint: Endpoint, start: Start, transforms: dict[str, Pipeline]) -> None:
        self._endpoint, self._state, self._transforms = endpoint, start.state, transforms
        self._store = Store(Access(limits=endpoint.limits))  # for its retries
        self._batch = start.state.batch
        self._cursor = CursorWriter(start).first
        self._answer: Answer | None = None
        self._earlier = self._tallies = dict.fromkeys(start.state.sources, Tally())

    def draw(self) -> Drawn:
        drawn, self._cursor = self._store.retrying(self._endpoint.url, self._receive)
        self._tallies = {name: tally.plus(self._earlier[name]) for name, tally in drawn.tallies.items()}
        if self._transforms:
            with randomness.borrowed():
                for name, samples in drawn.samples.items():
                    if name in self._transforms:
                        randomness.reseed(derive(derive(self._state.seed, name), "stages", self._batch))
                        with placed(name):
                            samples[:] = _transformed(self._transforms[name], samples, drawn.names[name])
        self._batch += self._state.lanes
        return drawn._replace(tallies=self._tallies)

    def _receive(self) -> tuple[Drawn, bytes]:
        try:
            if self._answer is None:
                self._earlier = self._tallies  # the server counts from 0 on each connection
                self._answer = Answer(self._endpoint, "/v1/stream", self._cursor)
            return read_batch(self._answer.read, self._batch)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer = None


def _transformed(transform: Pipeline, samples: list[Any], names: Names) -> list[Any]:
    window = Window(Place(), Piece(0, 0, 0), 0)
    items = [Item(sample, window, 0, url, key) for sample, url, key in zip(samples, *names, strict=True)]
    return each_through(transform, items, Context(remedy="Mend it, or leave such samples out at the server."), _NO_DROP)
