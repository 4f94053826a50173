"""Ask the replicas which mix they serve, and keep a lane going on whichever of them can serve it."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NoReturn

import msgspec

from streammix.errors import ConfigError, SampleError, ShardError, StorageError, StreamMixError, placed
from streammix.runtime.lane import RawBatch
from streammix.service import compact
from streammix.service.connection import Answer, BusyError, Endpoint, OverdueError
from streammix.service.protocol import FORMAT, CursorWriter, DamagedAnswerError, Description, Position, Start
from streammix.stages.ledger import Tally
from streammix.storage import faults
from streammix.storage.files import printable
from streammix.storage.store import Access, Store

_ASKED_AT_ONCE = 32
_LONGEST_PAUSE = 5
_DAMAGED_TRIES = 3  # for one batch at one replica

log = logging.getLogger("streammix")


class _Round:
    """The faults of one try at each replica."""

    def __init__(self, replicas: Sequence[Endpoint]) -> None:
        self._several = len(replicas) > 1
        self._faults: dict[str, Exception] = {}
        self._damaged = Counter[str]()
        self.label = ", ".join(replica.url for replica in replicas)

    def note(self, replica: Endpoint, fault: Exception) -> None:
        url = printable(replica.url)
        self._damaged[url] += isinstance(fault, DamagedAnswerError)
        if isinstance(fault, DamagedAnswerError) and self._damaged[url] >= _DAMAGED_TRIES:
            fault = StorageError(f"The answer of {url} is damaged each time: {fault}. Check the proxies on its way.")
        self._faults[url] = fault

    def fail(self) -> NoReturn:
        """With a `ConnectionError` if another round may go better."""
        found, self._faults = self._faults, {}
        url, fault = next(iter(found.items()))
        if self._several and any(map(faults.is_transient, found.values())):
            fault = ConnectionError("; ".join(f"{url}: {one}" for url, one in found.items()))
        pauses = [one.pause if isinstance(one, BusyError) else 0 for one in found.values()]
        time.sleep(min(max(pauses), _LONGEST_PAUSE))
        with placed(None if url in str(fault) or isinstance(fault, SampleError | ShardError) else url):
            raise fault


class _Versioned(msgspec.Struct):
    format: int


def describe(replicas: list[Endpoint]) -> Description:
    """The mix that they serve. One replica that answers is enough."""
    tried = _Round(replicas)

    def ask(replica: Endpoint) -> Description | Exception:
        try:
            return _description_of(replica)
        except (ConnectionError, StreamMixError) as error:
            return error

    def ask_all() -> list[Description | Exception]:
        with ThreadPoolExecutor(_ASKED_AT_ONCE, "streammix-describe") as pool:
            answers = list(pool.map(ask, replicas))
        for replica, answer in zip(replicas, answers, strict=True):
            if isinstance(answer, Exception):
                tried.note(replica, answer)
        if not any(isinstance(answer, Description) for answer in answers):
            tried.fail()
        return answers

    answers = Store(Access(limits=replicas[0].limits)).retrying(tried.label, ask_all)
    described = {}
    for replica, answer in zip(replicas, answers, strict=True):
        if isinstance(answer, Exception):  # it may yet start, and it checks the id in every cursor
            log.warning("The replica %s does not serve now: %s", printable(replica.url), printable(str(answer)))
        else:
            described[printable(replica.url)] = answer
    # No vote can settle this: ranks that reach other replicas would train on different mixes.
    if len({one.id for one in described.values()}) > 1:
        ids = ", ".join(f"{url} has {one.id[:16]!a}" for url, one in described.items())
        raise ConfigError(
            f"Replicas must serve the same mix, but {ids}. Give every replica the same recipe, stages, shards and "
            "--tag, or list only those of the mix that you mean."
        )
    return next(iter(described.values()))


def _description_of(replica: Endpoint) -> Description:
    with closing(Answer(replica, "/v1/mix")) as answer:
        text, shown = answer.read_description(), printable(replica.url)
    try:
        version = msgspec.json.decode(text, type=_Versioned).format
        if version != FORMAT:
            older = "on the server" if version < FORMAT else "here"
            raise StorageError(
                f"{shown} speaks format {version}, and this release format {FORMAT}. Upgrade streammix {older}."
            )
        return msgspec.json.decode(text, type=Description)
    except (ValueError, RecursionError):
        raise StorageError(f"{shown} does not describe a mix. Pass the address of a `streammix serve`.") from None


class Subscription:
    """One lane's batches. After any fault it asks again from its last whole batch, at the next replica first."""

    def __init__(self, replicas: list[Endpoint], start: Start) -> None:
        turn, home = divmod(start.lane, len(replicas))
        others = deque(replicas[home + 1 :] + replicas[:home])
        others.rotate(-turn)  # so that the lanes of a dead replica do not all move to the same one
        self._replicas, self._limits = deque([replicas[home], *others]), replicas[0].limits
        self._store = Store(Access(limits=self._limits))  # for its retries
        self._start, self._batch = start, start.state.batch
        self._position: Position | None = None
        self._answer: Answer | None = None
        self._patience = self._limits.stall_seconds
        self._earlier = self._tallies = dict.fromkeys(start.state.sources, Tally())

    def receive(self) -> RawBatch:
        tried = _Round(self._replicas)
        drawn = self._store.retrying(tried.label, lambda: self._try_each(tried))
        self._batch += self._start.state.lanes
        self._position = Position(self._batch, drawn.cursors)
        self._tallies = {name: tally.plus(self._earlier[name]) for name, tally in drawn.tallies.items()}
        return drawn._replace(tallies=self._tallies)

    def _try_each(self, tried: _Round) -> RawBatch:
        hopeful = deque(self._replicas)
        while hopeful:
            replica = hopeful.popleft()
            try:
                return self._read(replica, self._patience if hopeful else math.inf)
            except (SampleError, ShardError):  # every replica would find the same
                raise
            except (ConnectionError, StreamMixError) as fault:
                if isinstance(fault, OverdueError) and hopeful:  # the batch may be as slow anywhere
                    self._patience *= 2
                    hopeful.append(replica)
                else:
                    tried.note(replica, fault)
                if hopeful:
                    shown = printable(replica.url), printable(str(fault))
                    log.warning("Lane %d leaves the replica %s: %s", self._start.lane, *shown)
        tried.fail()

    def _read(self, replica: Endpoint, seconds: float) -> RawBatch:
        self._replicas.rotate(-self._replicas.index(replica))
        try:
            self._answer = answer = self._answer or self._connect(replica)
            answer.allow(seconds)
            drawn = compact.read_batch(answer, self._batch, self._limits.member_bytes)
            if not drawn.samples.keys() <= drawn.cursors.keys() == drawn.tallies.keys() == self._tallies.keys():
                raise DamagedAnswerError(f"batch {self._batch} has other sources than the mix")
            return drawn
        except BaseException:
            self.close()
            raise

    def _connect(self, replica: Endpoint) -> Answer:
        self._earlier = self._tallies  # a server counts from 0 on each connection
        cursors = CursorWriter(self._start)
        cursor = cursors.at(self._position) if self._position else cursors.first
        return Answer(replica, "/v1/batches", cursor)

    def close(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer = None
