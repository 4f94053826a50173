"""The batches of `streammix serve`. All planning happens here; a server only reads a lane from a cursor."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from streammix import randomness
from streammix.batching.collator import CollateFn, Collator
from streammix.batching.raw_batch import RawBatch
from streammix.checkpoint.resume import plan_as_saved
from streammix.checkpoint.state import State
from streammix.errors import ConfigError, StateError, placed
from streammix.hashing import derive
from streammix.order.cursor import Place
from streammix.order.layout import Layout
from streammix.order.work import Window, WorkRange
from streammix.plan import MixPlan, Topology
from streammix.readers.thread_pools import ThreadPools
from streammix.runtime.batch_stream import BatchStream, Job
from streammix.runtime.lane import Lane
from streammix.runtime.ranks import Ranks
from streammix.service.connection import Endpoint
from streammix.service.protocol import Start
from streammix.service.replicas import Subscription, describe
from streammix.settings import Limits
from streammix.stages.chain import each_through
from streammix.stages.items import Context, Item, Names
from streammix.stages.stage import Pipeline, Stage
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
        replicas = [Endpoint.of(address, token, limits) for address in _addresses(url)]
        if limits != Limits(**{name: getattr(limits, name) for name in _LIMITS}):
            warnings.warn(f"Only {', '.join(_LIMITS)} apply here. Set other limits at the server.", stacklevel=2)

        description = describe(replicas)
        names = description.plan.weight_schedule.names
        transforms = _transforms_by_source(transform, names)
        lane_factory = _RemoteLaneFactory(replicas, description.id, description.plan, description.tables, transforms)
        super().__init__(Job(lane_factory, Collator(collate_fn, by_source, names), ranks))


def _addresses(url: str | Sequence[str]) -> list[str]:
    if not isinstance(url, list | tuple):
        return [str(url)]
    if not url:
        raise ConfigError("url is an empty list. Give at least one server's address.")
    return list(url)


def _transforms_by_source(
    transform: Transform | Mapping[str, Transform] | None, names: Sequence[str]
) -> dict[str, Pipeline]:
    if transform is None:
        return {}
    if not isinstance(transform, Mapping):
        transform = dict.fromkeys(names, transform)
    for name in transform:
        if name not in names:
            raise ConfigError(f"transform names {name!r}, but the sources are {list(names)}.")
    return {name: Pipeline((Stage.of("transform", function),)) for name, function in transform.items()}


@dataclass(frozen=True)
class _RemoteLaneFactory:
    replicas: list[Endpoint]
    mix_id: str
    plan: MixPlan
    tables: dict[str, tuple[Layout, str]]
    transforms: dict[str, Pipeline]

    def __repr__(self) -> str:
        urls = [replica.url for replica in self.replicas]
        if len(urls) == 1:
            return repr(urls[0])
        return repr(urls)

    def plan_for(self, saved: State) -> MixPlan:
        return plan_as_saved(self.plan, saved)

    def plan_on(self, topology: Topology) -> MixPlan:
        return self.plan

    def on_present_data(self, plan: MixPlan, saved: State) -> State:
        for name, source in saved.sources.items():
            if source.has_frozen_work:
                raise StateError(
                    f"{name!r} is finishing a pass over shards that have changed since, and a server knows only the "
                    "present ones. Go on with a local Mix until that pass is over."
                )
        return saved

    def with_tables(self, state: State) -> State:
        """A loaded state's own stay. The server's fit a source that is read as it would read it."""
        tables = {}
        for name, (served, text) in self.tables.items():
            layout = state.sources[name].layout
            if name in state.tables:
                tables[name] = state.tables[name]
            elif (layout.data_kind, layout.limits_open_shards) == (served.data_kind, served.limits_open_shards):
                tables[name] = text
        return replace(state, tables=tables)

    def stage_names(self) -> list[list[str]]:
        return []

    @property
    def signature(self) -> str:
        """A transform cannot move a cursor, so the server's stages alone count."""
        return self.mix_id

    def open(self, state: State, thread_pools: ThreadPools) -> Lane:
        lane = state.batch % state.lanes
        start = Start(self.mix_id, state.only([lane]))
        return _RemoteLane(self.replicas, start, self.transforms)


class _RemoteLane:
    def __init__(self, replicas: list[Endpoint], start: Start, transforms: dict[str, Pipeline]) -> None:
        self._subscription = Subscription(replicas, start)
        self._state = start.state
        self._transforms = transforms
        self._batch = start.state.batch

    def draw(self) -> RawBatch:
        raw = self._subscription.receive()
        if self._transforms:
            with randomness.borrowed():
                raw = self._transformed_batch(raw)
        self._batch += self._state.lanes
        return raw

    def _transformed_batch(self, raw: RawBatch) -> RawBatch:
        by_source = dict(raw.samples)
        for name, samples in raw.samples.items():
            if name not in self._transforms:
                continue
            source_seed = derive(self._state.seed, name)
            randomness.reseed(derive(source_seed, "stages", self._batch))  # as a local mix does for `map`
            with placed(name):
                by_source[name] = _transformed(self._transforms[name], samples, raw.names[name])
        return raw._replace(samples=by_source)

    def close(self) -> None:
        self._subscription.close()


def _transformed(transform: Pipeline, samples: Sequence[Any], names: Names) -> list[Any]:
    window = Window(Place(), WorkRange(0, 0, 0), 0)  # an item needs one, but only the server knows the real one
    items = [Item(sample, window, 0, url, key) for sample, url, key in zip(samples, *names, strict=True)]
    return each_through(transform, items, Context(remedy="Mend it, or leave such samples out at the server."), _NO_DROP)
