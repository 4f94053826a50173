"""The fuzz target for stored states."""

import base64
import json
import struct
import warnings
import zlib
from contextlib import suppress
from functools import cache
from itertools import islice, product
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from streammix.batching.counts import BatchCounts
from streammix.checkpoint.complete import complete
from streammix.checkpoint.long_schedules import MOST_STORED_SPANS
from streammix.checkpoint.packed import pack, pack_bits
from streammix.checkpoint.resume import resume
from streammix.checkpoint.start import first_state
from streammix.checkpoint.stored import load, save
from streammix.errors import StreamMixError
from streammix.mixing.live_weights import WeightChange
from streammix.mixing.quota import ONE
from streammix.mixing.weights import Schedule, WeightSchedule
from streammix.order.cursor import Cursor, Place, PoolCursor
from streammix.order.source_info import SourceInfo
from streammix.order.window_schedule import WindowSchedule
from streammix.plan import MixPlan, Topology
from tests.support.states import closed, opened

FORMS = ("plain", "pooled", "steered", "linked", "sliced", "scheduled")
FACTS = {
    "counted": SourceInfo("counted", "a", True, samples=50, shards=2, size=102_400, typical=2048),
    "filtered": SourceInfo("counted", "b", samples=3, shards=1, size=10_240, typical=2048, whole=True),
    "blocks": SourceInfo("uncounted", "c", shards=3, size=512_000, typical=2048),
    "whole": SourceInfo("uncounted", "d", shards=1, size=51_200, typical=2048, whole=True),
    "stream": SourceInfo("stream", "e"),
}
_RECIPES = [([5, 1],), (None, Schedule({0: [0.5, 3], 9: [0, 1]}), 7), (None, [2, 1], 4), ([1, 2],)]
_LONG_SCHEDULE = (Schedule({step: [1 + step % 2, 1] for step in range(MOST_STORED_SPANS + 8)}),)
_TOPOLOGIES = [Topology(0, 1, 2), Topology(1, 2, 1), Topology(0, 1, 1), Topology(2, 3, 1)]
_EDIT = struct.Struct("<HBq")
_ODD_VALUES = [
    None,
    True,
    "",
    "stream",
    "counted",
    "uncounted",
    "private",
    1.5,
    float("nan"),
    [],
    {},
    [[]],
    [0],
    10**30,
    base64.b64encode(pack_bits(np.ones(9, bool))).decode(),
]


@cache
def plan_of(source: str, weight_schedule: int, form: str = "plain") -> MixPlan:
    """Of that source, and one that costs little to plan."""
    info = {source: FACTS[source], "other": SourceInfo("stream", "f")}
    amounts = _LONG_SCHEDULE if form == "scheduled" and weight_schedule < 2 else _RECIPES[weight_schedule]
    plan = MixPlan(info, WeightSchedule.of(list(info), *amounts), 0, 40_000, None, 20, "longest")
    if form in ("pooled", "sliced"):
        info[source] = replace(info[source], computable=False)
    recut = (source,) * (form == "sliced" and source != "stream")
    return replace(plan, pooled={source: 16} if form == "pooled" else {}, recut=recut)


def _moved(plan: MixPlan, state, name: str, form: str):
    """Four steps on. Each lane stands within a window."""
    cursors = {}
    for lane in range(state.lanes):
        cursor = Cursor(Place(lane % 2, 0, 0), 1, 0, True, outputs=(2,) * (form == "sliced"))
        waiting = PoolCursor(0, 9, pack_bits(np.arange(9) % 3 > 0), replace(cursor, served=4))
        cursor = replace(cursor, pool=waiting if form == "pooled" else None, deficit=-lane * (form == "steered"))
        cursors[lane] = {name: cursor, "other": Cursor(Place(lane % 2, 0, 0), 1)}
    state = replace(
        state.with_cursors(cursors), step=state.step + 4, batch=state.batch + 4, epoch_step=4, epoch_length=20
    )
    if form != "steered":
        return state
    live_weights = state.live_weights or plan.live_weights(2, state.batch_offset)
    for step in state.step - 2, state.step + 1:
        live_weights = live_weights.then(WeightChange(step, (ONE // 2, 5 * ONE // 2)), state.step)
    return replace(state, live_weights=live_weights)


@cache
def saved_state(source: str, weight_schedule: int, reassigned: bool, form: str = "plain") -> str:
    """Saved within a window, or after that was shared among three lanes; in the linked form, from many and twice."""
    plan = plan_of(source, weight_schedule, form)
    state = _moved(plan, first_state(plan, Topology(0, 1, 12 if form == "linked" else 2)), source, form)
    if form == "linked":
        state = _moved(plan, resume(plan, state, Topology(0, 1, 90)), source, form)
    if reassigned:
        state = resume(plan, state, Topology(0, 1, 3))
    return json.dumps(opened(save(state)))


def _slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _slots(node[key])


def _unpacked(body: dict) -> list:
    """Opens the packed lists, so that edits reach into them. Returns where they lie."""
    packed = []
    for assignment in (source["assignment"] for source in body["sources"].values()):
        if "drawn_before" in assignment["counts"]:
            packed.append((assignment["counts"], "drawn_before"))
        packed += [(past, 2) for past in assignment.get("backlog", {}).get("history", ()) if past[2:] and past[2]]
    for node, key in packed:
        node[key] = json.loads(zlib.decompress(base64.b64decode(node[key])))
    return packed


def check_state(data: bytes) -> None:
    """Two bytes choose a real state and how it resumes. The rest are edits to it, after which it is encoded again."""
    (kind, choice), edits = data[:2].ljust(2), data[2 : 2 + (len(data) - 2) // _EDIT.size * _EDIT.size]
    source, form = list(FACTS)[kind % len(FACTS)], FORMS[kind // len(FACTS) % len(FORMS)]
    body = json.loads(saved_state(source, choice & 3, bool(choice & 4), form))
    packed, slots = _unpacked(body), list(_slots(body))
    for place, how, number in islice(_EDIT.iter_unpack(edits), 12):
        node, key = slots[place % len(slots)]
        with suppress(LookupError):  # an earlier edit has removed it
            if how % 8 == 0:
                node[key] = _ODD_VALUES[number % len(_ODD_VALUES)]
            elif how % 8 == 1:
                del node[key]
            else:
                node[key] = number >> (0, 0, 0, 4, 24, 44, 56, 61)[how % 8]
    for node, key in packed:
        with suppress(LookupError):
            if isinstance(node[key], list):
                node[key] = base64.b64encode(pack(node[key])).decode()
    # Work just within the real limit ends, but takes so long under atheris that it would pass for a hang.
    with patch("streammix.order.window_schedule.MOST_OPEN_PASSES", 100):
        _resume_and_walk(closed(body, step=0), plan_of(source, choice >> 3 & 3, form), _TOPOLOGIES[choice >> 5 & 3])


def _resume_and_walk(saved: dict, plan: MixPlan, topology: Topology) -> None:
    with suppress(StreamMixError), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        state = complete(plan, resume(plan, load(saved), topology), topology.rank)
        source = state.sources[plan.weight_schedule.names[0]]
        for lane in state.lanes_of(topology.rank):
            schedule = WindowSchedule(source.layout, source.assignment, lane_backlog=source.lane_backlogs.get(lane))
            for _, work, *_ in islice(schedule.windows_from(lane, source.cursors.get(lane, Cursor())), 3):
                assert 0 <= work.start < work.stop <= source.layout.units
        if state.live_weights:
            assert min(BatchCounts(plan, state).counts(state.batch).values()) >= 0
        save(state)


def state_seeds() -> list[bytes]:
    """Each source in each form, before and after a new assignment. Half of them go on with the same weights."""
    return [
        bytes([kind, weight_schedule + again + 8 * ((weight_schedule + kind % 2) % 4) + 32 * (kind // 2 % 4)])
        + _EDIT.pack(17 * kind, 7, 0) * (kind % 3)
        for kind, weight_schedule, again in product(range(len(FACTS) * len(FORMS)), (0, 1), (0, 4))
    ]
