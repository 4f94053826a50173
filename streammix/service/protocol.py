"""What server and client tell each other besides samples: the mix's description, cursors and errors.

A cursor is `FORMAT.PLAN.POSITION`, both parts JSON, deflated and in URL-safe base 64. The plan stays the same for a
whole stream and may be large, so it is encoded once. The position is small and changes with every batch. Users store
cursors, so the keys of that JSON must stay as they are.
"""

import base64
import re
import zlib
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from streammix import errors
from streammix.checkpoint.migrate import OldState
from streammix.checkpoint.state import State
from streammix.errors import SampleError, StateError, StorageError, StreamMixError, about
from streammix.integers import Count
from streammix.order.assignment import Assignment
from streammix.order.cursor import Cursor
from streammix.order.layout import Layout
from streammix.plan import MixPlan
from streammix.storage.files import printable

T = TypeVar("T")

FORMAT = 3  # a client and its servers must have the same; cursors of earlier formats are still read
LARGEST_CURSOR = 1 << 20
CHECKSUM_HEADER = "Streammix-Checksum"  # of the description
_LARGEST_EXPANDED = 4 << 20


class Description(msgspec.Struct, frozen=True):
    """The answer to /v1/mix."""

    format: int
    id: str
    counts: dict[int, dict[str, float]]  # from each step on
    steps_per_epoch: int  # on one rank
    max_lanes: int
    plan: MixPlan
    tables: dict[str, tuple[Layout, str]] = {}  # of each source's shards, packed, and for which layout


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """The body of a refusal, and the last member of a stream that failed."""

    error: str
    message: str
    sample: tuple[str | None, Any, str | None] | None = None  # its url, key and source

    def exception(self) -> StreamMixError:
        kind = StreamMixError
        if self.error in errors.__all__:
            kind = getattr(errors, self.error)
        error = kind(printable(self.message))
        if self.sample and isinstance(error, SampleError):
            return about(error, *self.sample)
        return error


class DamagedAnswerError(ConnectionError):
    """What has arrived is not what a server sends."""


def check_size(size: int, most: int) -> None:
    if size > most:
        raise StorageError(
            f"The answer announces {size:,} bytes for one batch, but the limit is {most:,}. Serve smaller batches, or "
            "pass RemoteMix(limits=Limits(member_bytes=...))."
        )


class Position(msgspec.Struct, frozen=True):
    """The last part of a cursor."""

    batch: Count  # the lane's next
    cursors: dict[str, Cursor]


class _Plan(msgspec.Struct, frozen=True):
    """The middle part of a cursor."""

    mix: str  # its id
    state: State  # without cursors


class _OldPlan(msgspec.Struct, frozen=True):
    state: OldState


class Start(NamedTuple):
    """Where a stream begins. The lane is the one that holds `state.batch`."""

    mix_id: str | None  # None from a cursor of format 1 or 2, whose id this release cannot compute
    state: State

    @property
    def lane(self) -> int:
        return self.state.batch % self.state.lanes


class CursorWriter:
    """Writes the cursors of one stream. `first` is that of its start."""

    def __init__(self, start: Start) -> None:
        assert start.mix_id is not None, "a server gives each stream that it admits its own id"
        state = start.state
        lane = start.lane
        sources = {
            name: replace(source, assignment=_for_one_lane(source.assignment), cursors={})
            for name, source in state.only([lane]).sources.items()
        }
        plain = msgspec.json.encode(_Plan(start.mix_id, replace(state, batch=0, sources=sources)))
        self._plan = _pack(plain)
        self.first = self.at(Position(state.batch, state.cursors_by_lane().get(lane, {})))
        if len(self.first) > LARGEST_CURSOR or len(plain) > _LARGEST_EXPANDED:
            raise StateError(
                f"Lane {lane}'s plan has {len(plain):,} bytes, too many for a cursor of the service. Give a Schedule "
                "fewer entries (ramp=True moves between them), resume on more ranks or workers, or use a local Mix."
            )

    def at(self, position: Position) -> bytes:
        return b"%d.%b.%b" % (FORMAT, self._plan, _pack(msgspec.json.encode(position)))


def _for_one_lane(assignment: Assignment) -> Assignment:
    """Without what tells the backlogs and cursors of all lanes. The lane's own are sent instead."""
    return replace(assignment.without_history(), counts=replace(assignment.counts, drawn_before=b""))


def read_cursor(cursor: bytes) -> Start:
    """Only its form is checked here."""
    if len(cursor) > LARGEST_CURSOR:
        raise StateError(f"A cursor has at most {LARGEST_CURSOR:,} bytes. Send a __cursor__ member's content.")
    parts = cursor.strip().split(b".", 3)
    if len(parts) != 3 or not re.fullmatch(rb"\d{1,4}", parts[0]):
        raise StateError(f"{cursor[:20]!r} does not begin a cursor. Send a __cursor__ member's content, unchanged.")
    version = int(parts[0])
    if not 1 <= version <= FORMAT:
        raise StateError(f"The cursor has format {version}; this release reads up to {FORMAT}. Upgrade streammix.")

    _, packed_plan, packed_position = parts
    position = _unpack(packed_position, Position)
    if version < FORMAT:
        old = _unpack(packed_plan, _OldPlan).state
        state = old.migrated_lane(position.batch % old.lanes, position.cursors)
        return Start(None, replace(state, batch=position.batch))
    plan = _unpack(packed_plan, _Plan)
    lane = position.batch % plan.state.lanes
    state = plan.state.only([lane]).with_cursors({lane: position.cursors})
    return Start(plan.mix, replace(state, batch=position.batch))


def _pack(plain: bytes) -> bytes:
    return base64.urlsafe_b64encode(zlib.compress(plain)).rstrip(b"=")


def _unpack(text: bytes, kind: type[T]) -> T:
    inflater = zlib.decompressobj()
    try:
        plain = inflater.decompress(base64.urlsafe_b64decode(text + b"=="), _LARGEST_EXPANDED)
        if not inflater.eof:
            raise ValueError(f"it is cut short, or expands to over {_LARGEST_EXPANDED:,} bytes")
        return msgspec.json.decode(plain, type=kind)
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError) as error:
        why = printable(str(error)[:200])
        raise StateError(f"The cursor is damaged: {why}. Send a __cursor__ member's content, unchanged.") from None
