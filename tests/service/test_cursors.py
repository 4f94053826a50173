import base64
import json
import sys
import zlib
from functools import partial
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from streammix.errors import StateError
from streammix.mix import supply_of
from streammix.plan.blueprint import Topology
from streammix.plan.resuming import resume
from streammix.plan.state import State, load_state
from streammix.service.admission import Admission
from streammix.service.outlet import outlet
from streammix.service.protocol import CursorWriter, Identity, Start
from tests.service import stored_mixes
from tests.service.serving import COUNTS, ask, cursors_in, make_mix, members, serving
from tests.support.runs import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This state has only this rank")

IDENTITY = Identity("id", "id")
STORED = {
    name: case
    for version in (1, 2)
    for name, case in json.loads(Path(__file__).with_name(f"cursor-{version}.json").read_text()).items()
}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_cursor_goes_on_when_it_is_sent_unchanged(name):
    if name.startswith("users_") and sys.version_info[:2] != (3, 11):
        pytest.skip("the id of a user's function rests on the interpreter's bytecode")
    with serving(getattr(stored_mixes, name)()) as url:
        tar = ask(url, "/v1/stream?batches=1", STORED[name]["cursor"].encode())[1]
    assert [member for member, _ in members(tar)] == STORED[name]["next_members"]


def packed(plain):
    return base64.urlsafe_b64encode(zlib.compress(plain))


def test_a_damaged_cursor_is_refused(url):
    [cursor] = cursors_in(ask(url, "/v1/stream?batches=1")[1])
    _, plan, position = cursor.split(b".")
    for body, status, message in [
        (b"", 400, "does not begin a cursor"),
        (b"3" + cursor[1:], 400, "has format 3"),
        (cursor[:-5], 400, "damaged"),
        (cursor.replace(plan[40:44], b"AAAA"), 400, "damaged"),
        (b"1.%b.%b" % (packed(b" " * 50_000_000), position), 400, "expands to over"),
        (b"1.%b.%b" % (plan, packed(b'{"x":' + b"[" * 100_000)), 400, "damaged"),
        (b"1.%b.%b" % (plan, packed(b'{"batch":1,"cursors":{"a":[[0,0,0],0,0,false,[1,{}]]}}')), 400, "numbers"),
        (
            b"2.%b.%b" % (plan, packed(b'{"batch":1,"cursors":{"a":[[0,0,0],0,0,false,null,[9999999999]]}}')),
            400,
            "numb",
        ),
        (cursor + b" " * (1 << 20), 413, "at most"),
    ]:
        for route in "/v1/stream", "/v1/batches":
            answer = ask(url, f"{route}?batches=1", body)
            assert answer[0] == status
            assert message in answer[1]


@pytest.fixture
def redealt(folder):
    """A lane's state with a pool, as plain data."""
    _, states = run_ranks(partial(make_mix, folder), 2, 3)
    state = resume(supply_of(make_mix(folder)).blueprint, load_state(states), Topology(0, 3))
    assert all(source.deal.pool for source in state.sources.values())
    return json.loads(msgspec.json.encode(state))


def admit(mix, plain):
    try:
        cursor = CursorWriter(Start(IDENTITY, msgspec.json.decode(json.dumps(plain), type=State))).first
    except msgspec.ValidationError as error:  # the server decodes it with the same types
        raise StateError(error) from None
    return Admission(supply_of(mix).blueprint, IDENTITY, 16).admit({}, cursor)


def numbers_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from numbers_in(item)
        elif type(item) is int or item is None:
            yield value, key


def test_any_number_in_a_cursor_is_refused_or_gives_a_bounded_batch(folder, redealt):
    mix, served = make_mix(folder), 0
    usual = admit(mix, redealt).memory
    for holder, key in list(numbers_in(redealt)):
        original = holder[key]
        for holder[key] in (-1, 0, 1, 2**31, 2**42, 2**59, 2**70):
            try:
                admitted = admit(mix, redealt)
            except ValueError as error:
                assert type(error).__name__ in ("StateError", "ConfigError")
                continue
            _, batches = outlet(supply_of(mix), admitted.start, True)
            assert next(batches)[1] == COUNTS
            assert admitted.memory <= usual
            batches.close()
            served += 1
        holder[key] = original
    assert served > 50


def test_numbers_that_agree_with_each_other_are_still_bounded(folder):
    mix = make_mix(folder)

    def plain(other, **changes):
        return json.loads(msgspec.json.encode(replace(supply_of(other).blueprint.start(Topology()), **changes)))

    tiny_blocks, long_past, lost = plain(mix), plain(mix, batch=5000), plain(mix, batch=50_000)
    source = tiny_blocks["sources"]["b"]
    source["layout"] |= {"block": 512, "units": supply_of(mix).blueprint.sources["b"].size // 512}
    source["deal"]["window"] = source["deal"]["budget"] // 512
    spans = long_past["sources"]["a"]["deal"]["spans"]
    spans[:] = [[batch, *spans[0][1:]] for batch in range(2000)]
    lost["sources"]["b"]["cursors"] = {}
    for state, message in [
        (plain(make_mix(folder, buffer="1GB")), "larger buffer"),
        (plain(make_mix(folder, {"a": 5000, "b": 3000})), "other counts"),
        (tiny_blocks, "cannot have given"),
        (long_past, "cannot have given"),
        (lost, "replays at most"),
    ]:
        with pytest.raises(StateError, match=message):
            admit(mix, state)
