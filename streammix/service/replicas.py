"""Ask the replicas which mix they serve, and keep a lane going on whichever of them can serve it."""

import logging
import math
import time
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from streammix.errors import SampleError, ShardError, StorageError, StreamMixError, placed
from streammix.pipeline.ledger import Tally
from streammix.run.lane import Drawn
from streammix.service import compact, first_format, tar
from streammix.service.connection import Answer, BusyError, Endpoint, NoRouteError, OverdueError
from streammix.service.protocol import FORMAT, CursorWriter, DamagedAnswerError, Description, Position, Start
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
        if self._several and any(map(faults.is_passing, found.values())):
            fault = ConnectionError("; ".join(f"{url}: {one}" for url, one in found.items()))
        pauses = [one.pause if isinstance(one, BusyError) else 0 for one in found.values()]
        time.sleep(min(max(pauses), _LONGEST_PAUSE))
        with placed(None if url in str(fault) or isinstance(fault, SampleError | ShardError) else url):
            raise fault


class _Versioned(msgspec.Struct):
    format: int


def describe(replicas: list[Endpoint]) -> tuple[Description, list[Endpoint]]:
    """The mix that most of those who answer serve, or else the first's, and the replicas that may serve it."""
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
    given = [answer for answer in answers if isinstance(answer, Description)]
    chosen = max(given, key=lambda one: sum(one.identity.covers(other.identity) for other in given))
    usable = []
    for replica, answer in zip(replicas, answers, strict=True):
        if isinstance(answer, Exception):  # it may yet start, and it checks the id in every cursor
            log.warning("The replica %s does not serve now: %s", printable(replica.url), printable(str(answer)))
        elif not chosen.identity.covers(answer.identity):
            warnings.warn(
                f"The replica {printable(replica.url)} is not used: it has another mix ({answer.id[:16]!a}, not "
                f"{chosen.id[:16]!a}). Give every replica the same recipe, stages, shards and --tag.",
                stacklevel=3,
            )
            continue
        elif not answer.earlier_id:  # a server of format 1, which shares packed sources by samples and not by bytes
            chosen = replace(chosen, blueprint=answer.blueprint)
        usable.append(replica)
    return chosen, usable


def _description_of(replica: Endpoint) -> Description:
    with closing(Answer(replica, "/v1/mix")) as answer:
        text, shown = answer.read_description(), printable(replica.url)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise StorageError(
                f"{shown} speaks format {version}; this release speaks up to {FORMAT}. Upgrade streammix."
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
        self._is_compact = True
        self._patience = self._limits.stall_seconds
        self._earlier = self._tallies = dict.fromkeys(start.state.sources, Tally())

    def receive(self) -> Drawn:
        tried = _Round(self._replicas)
        drawn = self._store.retrying(tried.label, lambda: self._try_each(tried))
        self._batch += self._start.state.lanes
        self._position = Position(self._batch, drawn.cursors)
        self._tallies = {name: tally.plus(self._earlier[name]) for name, tally in drawn.tallies.items()}
        return drawn._replace(tallies=self._tallies)

    def _try_each(self, tried: _Round) -> Drawn:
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

    def _read(self, replica: Endpoint, seconds: float) -> Drawn:
        self._replicas.rotate(-self._replicas.index(replica))
        try:
            self._answer = answer = self._answer or self._connect(replica)
            answer.allow(seconds)
            if self._is_compact:
                drawn = compact.read_batch(answer, self._batch, self._limits.member_bytes)
            else:
                drawn = tar.read_batch(answer.read, self._batch, self._limits.member_bytes)
            if not drawn.samples.keys() <= drawn.cursors.keys() == drawn.tallies.keys() == self._tallies.keys():
                raise DamagedAnswerError(f"batch {self._batch} has other sources than the mix")
            return drawn
        except BaseException:
            self.close()
            raise

    def _connect(self, replica: Endpoint) -> Answer:
        self._earlier, self._is_compact = self._tallies, True  # a server counts from 0 on each connection
        try:
            return Answer(replica, "/v1/batches", self._cursor(self._start))
        except NoRouteError:
            self._is_compact = False
        start = self._start._replace(state=first_format.state_for(self._start.state))
        return Answer(replica, "/v1/stream", self._cursor(start))

    def _cursor(self, start: Start) -> bytes:
        cursors = CursorWriter(start)
        return cursors.at(self._position) if self._position else cursors.first

    def close(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer = None
