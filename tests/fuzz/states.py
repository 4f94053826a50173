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

from streammix.errors import StreamMixError
from streammix.plan.blueprint import MOST_SPANS, Blueprint, Topology
from streammix.plan.deal import Cursor, Place, Pooled
from streammix.plan.itinerary import Itinerary
from streammix.plan.layout import Facts
from streammix.plan.packed import pack, pack_bits
from streammix.plan.portions import Portions
from streammix.plan.quota import ONE
from streammix.plan.recipe import Recipe, Schedule
from streammix.plan.resuming import resume, stored
from streammix.plan.state import load_state, seal
from streammix.plan.steering import Change

FORMS = ("plain", "pooled", "steered", "linked", "sliced", "scheduled")  # all but the first need format 2
FACTS = {
    "counted": Facts("counted", "a", True, samples=50, shards=2, size=102_400, typical=2048),
    "filtered": Facts("counted", "b", samples=3, shards=1, size=10_240, typical=2048, whole=True),
    "blocks": Facts("uncounted", "c", shards=3, size=512_000, typical=2048),
    "whole": Facts("uncounted", "d", shards=1, size=51_200, typical=2048, whole=True),
    "stream": Facts("stream", "e"),
}
_RECIPES = [([5, 1],), (None, Schedule({0: [0.5, 3], 9: [0, 1]}), 7), (None, [2, 1], 4), ([1, 2],)]
_LONG_SCHEDULE = (Schedule({step: [1 + step % 2, 1] for step in range(MOST_SPANS + 8)}),)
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
def blueprint_of(source: str, recipe: int, form: str = "plain") -> Blueprint:
    """Of that source, and one that costs little to plan."""
    facts = {source: FACTS[source], "other": Facts("stream", "f")}
    amounts = _LONG_SCHEDULE if form == "scheduled" and recipe < 2 else _RECIPES[recipe]
    blueprint = Blueprint(facts, Recipe.of(list(facts), *amounts), 0, 40_000, None, 20, "longest")
    if form in ("pooled", "sliced"):
        facts[source] = replace(facts[source], computable=False)
    recut = (source,) * (form == "sliced" and source != "stream")
    return replace(blueprint, pooled={source: 16} if form == "pooled" else {}, recut=recut)


def _moved(blueprint: Blueprint, state, name: str, form: str):
    """Four steps on. Each lane stands within a window."""
    cursors = {}
    for lane in range(state.lanes):
        cursor = Cursor(Place(lane % 2, 0, 0), 1, 0, True, outputs=(2,) * (form == "sliced"))
        waiting = Pooled(0, 9, pack_bits(np.arange(9) % 3 > 0), replace(cursor, served=4))
        cursor = replace(cursor, pooled=waiting if form == "pooled" else None, debt=-lane * (form == "steered"))
        cursors[lane] = {name: cursor, "other": Cursor(Place(lane % 2, 0, 0), 1)}
    state = replace(state.moved(cursors), step=state.step + 4, batch=state.batch + 4, epoch_step=4, epoch_length=20)
    if form != "steered":
        return state
    steering = state.steering or blueprint.steering(2, state)
    for step in state.step - 2, state.step + 1:
        steering = steering.then(Change(step, (ONE // 2, 5 * ONE // 2)), state.step)
    return replace(state, steering=steering)


@cache
def saved_state(source: str, recipe: int, dealt_again: bool, form: str = "plain") -> str:
    """Saved within a window, or after that was dealt to three lanes; in the linked form, from many and twice."""
    blueprint = blueprint_of(source, recipe, form)
    state = _moved(blueprint, blueprint.start(Topology(0, 1, 12 if form == "linked" else 2)), source, form)
    with patch("streammix.plan.leftovers._LISTED_FREELY", 0 if form == "linked" else 400):
        if form == "linked":
            state = _moved(blueprint, resume(blueprint, state, Topology(0, 1, 9)), source, form)
        state = resume(blueprint, state, Topology(0, 1, 3)) if dealt_again else state
    return json.dumps(seal(stored(blueprint, state)))


def _slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _slots(node[key])


def _unpacked(body: dict) -> list:
    """Opens the packed lists, so that edits reach into them. Returns where they lie."""
    packed = []
    for deal in (source["deal"] for source in body["sources"].values()):
        packed += [(deal, "drawn")] * ("drawn" in deal) + [(one, 2) for one in deal.get("earlier", ()) if one[2]]
    for node, key in packed:
        node[key] = json.loads(zlib.decompress(base64.b64decode(node[key])))
    return packed


def check_state(data: bytes) -> None:
    """Two bytes choose a real state and how it resumes. The rest are edits to it, after which it is sealed again."""
    (kind, choice), edits = data[:2].ljust(2), data[2 : 2 + (len(data) - 2) // _EDIT.size * _EDIT.size]
    source, form = list(FACTS)[kind % len(FACTS)], FORMS[kind // len(FACTS) % len(FORMS)]
    body = json.loads(saved_state(source, choice & 3, bool(choice & 4), form))
    del body["checksum"]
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
            node[key] = pack(node[key]) if isinstance(node[key], list) else node[key]
    # Work just within the real limit ends, but takes so long under atheris that it would pass for a hang.
    with patch("streammix.plan.itinerary.MOST_OPEN_PASSES", 100):
        _resume_and_walk(seal(body, 2), blueprint_of(source, choice >> 3 & 3, form), _TOPOLOGIES[choice >> 5 & 3])


def _resume_and_walk(saved: dict, blueprint: Blueprint, topology: Topology) -> None:
    with suppress(StreamMixError), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        state = resume(blueprint, load_state(saved), topology)
        source = state.sources[blueprint.recipe.names[0]]
        for lane in state.lanes_of(topology.rank):
            place = source.cursors.get(lane, Cursor()).place
            for _, piece in islice(
                Itinerary(source.layout, source.deal, share=source.shares.get(lane)).windows(lane, place), 3
            ):
                assert 0 <= piece.start < piece.stop <= source.layout.units
        if state.steering:
            assert min(Portions(blueprint, state).counts(state.batch).values()) >= 0
        stored(blueprint, state)


def state_seeds() -> list[bytes]:
    """Each source in each form, before and after a new deal. Half of them go on with the same recipe."""
    return [
        bytes([kind, recipe + again + 8 * ((recipe + kind % 2) % 4) + 32 * (kind // 2 % 4)])
        + _EDIT.pack(17 * kind, 7, 0) * (kind % 3)
        for kind, recipe, again in product(range(len(FACTS) * len(FORMS)), (0, 1), (0, 4))
    ]
