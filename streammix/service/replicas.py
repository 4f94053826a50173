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

from streammix.batching.raw_batch import RawBatch
from streammix.errors import ConfigError, SampleError, ShardError, StorageError, StreamMixError, placed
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


class _FaultLog:
    """What went wrong at each replica, while one description or one batch was asked for."""

    def __init__(self, replicas: Sequence[Endpoint]) -> None:
        self.label = ", ".join(replica.url for replica in replicas)
        self._has_several_replicas = len(replicas) > 1
        self._faults: dict[str, Exception] = {}  # of the latest try at each
        self._damaged_answers = Counter[str]()  # of all tries

    def note(self, replica: Endpoint, fault: Exception) -> None:
        url = printable(replica.url)
        if isinstance(fault, DamagedAnswerError):
            self._damaged_answers[url] += 1
            if self._damaged_answers[url] >= _DAMAGED_TRIES:
                fault = StorageError(
                    f"The answer of {url} is damaged each time: {fault}. Check the proxies on its way."
                )
        self._faults[url] = fault

    def fail(self) -> NoReturn:
        """Raise the first fault, or a `ConnectionError` if another try at each replica may go better."""
        by_url = self._faults
        self._faults = {}
        pauses = [fault.pause for fault in by_url.values() if isinstance(fault, BusyError)]
        time.sleep(min(max(pauses, default=0), _LONGEST_PAUSE))

        url, error = next(iter(by_url.items()))
        if self._has_several_replicas and any(map(faults.is_transient, by_url.values())):
            error = ConnectionError("; ".join(f"{url}: {fault}" for url, fault in by_url.items()))
        says_where = url in str(error) or isinstance(error, SampleError | ShardError)
        if says_where:
            raise error
        with placed(url):
            raise error


class _Versioned(msgspec.Struct):
    format: int


def describe(replicas: list[Endpoint]) -> Description:
    """The mix that they serve. One replica that answers is enough."""
    fault_log = _FaultLog(replicas)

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
                fault_log.note(replica, answer)
        if not any(isinstance(answer, Description) for answer in answers):
            fault_log.fail()
        return answers

    answers = Store(Access(limits=replicas[0].limits)).retrying(fault_log.label, ask_all)
    described = {}
    for replica, answer in zip(replicas, answers, strict=True):
        if isinstance(answer, Exception):  # it may yet start, and it checks the id in every cursor
            log.warning("The replica %s does not serve now: %s", printable(replica.url), printable(str(answer)))
        else:
            described[printable(replica.url)] = answer
    # No vote can settle this: ranks that reach other replicas would train on different mixes.
    if len({description.id for description in described.values()}) > 1:
        ids = ", ".join(f"{url} has {description.id[:16]!a}" for url, description in described.items())
        raise ConfigError(
            f"Replicas must serve the same mix, but {ids}. Give every replica the same counts, stages, shards and "
            "--tag, or list only those of the mix that you mean."
        )
    return next(iter(described.values()))


def _description_of(replica: Endpoint) -> Description:
    shown = printable(replica.url)
    with closing(Answer(replica, "/v1/mix")) as answer:
        text = answer.read_description()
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
        self._replicas = _in_order_for(start.lane, replicas)  # the one in use comes first
        self._limits = replicas[0].limits
        self._store = Store(Access(limits=self._limits))  # for its retries
        self._start = start
        self._batch = start.state.batch
        self._position: Position | None = None  # after the last whole batch
        self._answer: Answer | None = None
        self._seconds_for_batch = self._limits.stall_seconds  # after which another replica is tried
        self._tallies = dict.fromkeys(start.state.sources, Tally())
        self._earlier_tallies = self._tallies  # of the connections before this one

    def receive(self) -> RawBatch:
        fault_log = _FaultLog(self._replicas)
        raw = self._store.retrying(fault_log.label, lambda: self._try_each_replica(fault_log))
        self._batch += self._start.state.lanes
        self._position = Position(self._batch, raw.cursors)
        self._tallies = {name: tally.plus(self._earlier_tallies[name]) for name, tally in raw.tallies.items()}
        return raw._replace(tallies=self._tallies)

    def _try_each_replica(self, fault_log: _FaultLog) -> RawBatch:
        untried = deque(self._replicas)
        while untried:
            replica = untried.popleft()
            is_last = not untried
            try:
                return self._read(replica, math.inf if is_last else self._seconds_for_batch)
            except (SampleError, ShardError):  # every replica would find the same
                raise
            except (ConnectionError, StreamMixError) as fault:
                if isinstance(fault, OverdueError) and not is_last:  # the batch may be as slow anywhere
                    self._seconds_for_batch *= 2
                    untried.append(replica)
                else:
                    fault_log.note(replica, fault)
                if not is_last:
                    url = printable(replica.url)
                    log.warning("Lane %d leaves the replica %s: %s", self._start.lane, url, printable(str(fault)))
        fault_log.fail()

    def _read(self, replica: Endpoint, seconds: float) -> RawBatch:
        self._replicas.rotate(-self._replicas.index(replica))
        try:
            if self._answer is None:
                self._answer = self._connect(replica)
            self._answer.set_deadline(seconds)
            raw = compact.read_batch(self._answer, self._batch, self._limits.member_bytes)
            names = self._tallies.keys()
            has_our_sources = raw.samples.keys() <= names and raw.cursors.keys() == raw.tallies.keys() == names
            if not has_our_sources:
                raise DamagedAnswerError(f"batch {self._batch} has other sources than the mix")
            return raw
        except BaseException:
            self.close()
            raise

    def _connect(self, replica: Endpoint) -> Answer:
        self._earlier_tallies = self._tallies  # a server counts from 0 on each connection
        writer = CursorWriter(self._start)
        cursor = writer.first
        if self._position:
            cursor = writer.at(self._position)
        return Answer(replica, "/v1/batches", cursor)

    def close(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer = None


def _in_order_for(lane: int, replicas: list[Endpoint]) -> deque[Endpoint]:
    """The order in which a lane tries the replicas.

    With replicas A, B and C, lane 0 has A, B, C and lane 3 has A, C, B. So the lanes of a dead replica do not all move
    to the same one.
    """
    turn, first = divmod(lane, len(replicas))
    others = deque(replicas[first + 1 :] + replicas[:first])
    others.rotate(-turn)
    return deque([replicas[first], *others])
