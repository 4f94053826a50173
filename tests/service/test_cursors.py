import base64
import copy
import json
import random
import zlib
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from streammix import Mix, Shards
from streammix.checkpoint.complete import complete
from streammix.checkpoint.packed import pack_bits
from streammix.checkpoint.resume import resume
from streammix.checkpoint.start import first_state
from streammix.checkpoint.stored import load
from streammix.errors import ConfigError, StateError
from streammix.mix import lane_factory_of
from streammix.mixing.quota import ONE
from streammix.order.cursor import Cursor
from streammix.plan import Topology
from streammix.service.admission import Admission
from streammix.service.lane_output import open_lane
from streammix.service.protocol import CursorWriter, Start
from tests.service import stored_mixes
from tests.service.kinds import KINDS, mix_of
from tests.service.serving import COUNTS, ask, cursors_in, make_mix, members, serving
from tests.support.runs import run_ranks

MIX_ID = "id"
STORED = {
    (version, name): case
    for version in (1, 2, 3)
    for name, case in json.loads(Path(__file__).with_name(f"cursor-{version}.json").read_text()).items()
}


@pytest.mark.parametrize(("version", "name"), STORED)
def test_a_stored_cursor_goes_on_when_it_is_sent_unchanged(version, name):
    with serving(getattr(stored_mixes, name)()) as url:
        tar = ask(url, "/v1/stream?batches=1", STORED[version, name]["cursor"].encode())[1]
    assert [member for member, _ in members(tar)] == STORED[version, name]["next_members"]


def test_a_stored_cursor_of_other_data_or_other_counts_is_refused():
    cursor = STORED[1, "digits"]["cursor"].encode()
    written, printed = Shards(stored_mixes.DIGITS / "handwritten", index=False), Shards(stored_mixes.DIGITS / "printed")
    for other, counts, seed, message in [
        (Shards(stored_mixes.DIGITS / "held-out"), [4, 2], 0, "not the data"),
        (printed, [4, 2], 1, "seed=0"),
        (printed, [3, 3], 0, "other counts"),
    ]:
        mix = Mix({"written": written, "printed": other}, counts, seed=seed, steps_per_epoch=100, buffer="1MB")
        with pytest.raises(StateError, match=message):
            Admission(lane_factory_of(mix).plan, MIX_ID, 16).admit({}, cursor)


def test_a_stream_from_a_stored_cursor_gives_cursors_with_the_present_id():
    stored = STORED[1, "digits"]["cursor"].encode()
    with serving(stored_mixes.digits(), tag="a") as url, serving(stored_mixes.digits(), tag="b") as other:
        [cursor] = cursors_in(ask(url, "/v1/stream?batches=1", stored)[1])
        assert [ask(one, "/v1/stream?batches=1", cursor)[0] for one in (url, other)] == [200, 409]
        status, message = ask(url, "/v1/batches?batches=1", stored)  # as only an earlier RemoteMix asks
    assert status == 400
    assert "Upgrade streammix" in message


def packed(plain):
    return base64.urlsafe_b64encode(zlib.compress(plain))


def test_a_damaged_cursor_is_refused(url):
    [cursor] = cursors_in(ask(url, "/v1/stream?batches=1")[1])
    _, plan, position = cursor.split(b".")
    for body, status, message in [
        (b"", 400, "does not begin a cursor"),
        (b"4" + cursor[1:], 400, "has format 4"),
        (cursor[:-5], 400, "damaged"),
        (cursor.replace(plan[40:44], b"AAAA"), 400, "damaged"),
        (b"1.%b.%b" % (packed(b" " * 50_000_000), position), 400, "expands to over"),
        (b"3.%b.%b" % (plan, packed(b'{"x":' + b"[" * 100_000)), 400, "damaged"),
        (b"3.%b.%b" % (plan, packed(b'{"batch":1,"cursors":{"a":[[0,0,0],0,0,false,[1,{}]]}}')), 400, "numbers"),
        (
            b"3.%b.%b" % (plan, packed(b'{"batch":1,"cursors":{"a":[[0,0,0],0,0,false,null,[9999999999]]}}')),
            400,
            "numb",
        ),
        (cursor + b" " * (1 << 20), 413, "at most"),
    ]:
        for route in "/v1/stream", "/v1/batches":
            answer = ask(url, f"{route}?batches=1", body)
            assert answer[0] == status
            assert message in answer[1]


def reassigned(make):
    """A lane's cursor one step after a change of lanes, as plain data."""
    _, states = run_ranks(make, 3, 1, state=run_ranks(make, 4, 3)[1])
    plan = lane_factory_of(make()).plan
    state = complete(plan, resume(plan, load(states), Topology(0, 3)), 0)
    return plain_of(state)


def plain_of(state):
    parts = CursorWriter(Start(MIX_ID, state)).first.split(b".")[1:]
    plan, position = (json.loads(zlib.decompress(base64.urlsafe_b64decode(part + b"=="))) for part in parts)
    return {"plan": plan, "position": position}


def cursor_of(plain):
    return b"3.%b.%b" % tuple(packed(json.dumps(part).encode()) for part in plain.values())


def admit(mix, plain):
    cursor = cursor_of(plain)
    return Admission(lane_factory_of(mix).plan, MIX_ID, 16).admit({}, cursor)


def numbers_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from numbers_in(item)
        elif type(item) is int or item is None:
            yield value, key


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS)])
def test_any_number_in_a_cursor_is_refused_or_gives_a_bounded_batch(folder, kind):
    make = partial(make_mix, folder, **KINDS.get(kind, {}))
    mix, plain, served = make(), reassigned(make), 0
    usual = admit(mix, plain).memory
    edits = list(product(numbers_in(plain), (-1, 0, 1, 2**22, 2**42, 2**59, 2**70)))
    for (holder, key), number in random.Random(0).sample(edits, 400 if kind == "plain" else 150):
        original, holder[key] = holder[key], number
        try:
            admitted = admit(mix, plain)
        except (StateError, ConfigError):
            continue
        finally:
            holder[key] = original
        _, batches = open_lane(lane_factory_of(mix), admitted.start, True)
        try:
            counts = next(batches)[1]
        except StateError:  # only reading tells that it has other items in its pool or its buffer
            continue
        assert counts == COUNTS if kind == "plain" else 0 < sum(counts.values()) < 100
        assert admitted.memory <= 2 * usual
        batches.close()
        served += 1
    assert served >= 5


@pytest.mark.slow
def test_a_cursor_with_a_pool_totals_or_slices_that_the_mix_cannot_have_given_gets_a_400(folder):
    def bits(size, waiting):
        return [size, base64.b64encode(pack_bits(np.arange(size) < waiting)).decode()]

    make = partial(mix_of, "shuffle", folder, **KINDS["ramp"])
    plain = reassigned(make)
    state, at = plain["plan"]["state"], plain["position"]["cursors"]["a"]
    pool_place = Cursor.__struct_fields__.index("pool")
    source, pooled, live_weights = state["sources"]["a"], at[pool_place], state["live_weights"]
    remainders, slicing = source["lane_backlogs"]["0"][1], source["layout"]["slicing"]
    ranges, backlog = remainders[0][0], source["assignment"]["backlog"]
    with serving(make()) as url:
        plain["plan"]["mix"] = json.loads(ask(url, "/v1/mix")[1])["id"]
        assert ask(url, "/v1/batches?batches=1", cursor_of(plain))[0] == 200
        for holder, key, value, message in [
            (at, pool_place, [0, *bits(2**23, 1)], "cannot have given"),
            (at, pool_place, [0, *bits(20_000, 20_000)], "cannot have given"),
            (at, pool_place, [0, 9, bits(2**23, 1)[1]], "contradicts itself"),
            (at, pool_place, [*pooled[:3], at.copy()], "cannot have given"),
            (remainders, 0, [ranges, 9, "AAAA"], "contradicts itself"),
            (remainders, 0, [ranges, *bits(400, 0)], "cannot have given"),
            (remainders, 0, [[], *bits(9, 9)], "cannot have given"),
            (source["lane_backlogs"]["0"], 1, [remainders[0]] * 100, "cannot have given"),
            (source["lane_backlogs"]["0"], 1, [[ranges, *bits(400, 400)]] * 3000, "Resume on more ranks"),
            (source["assignment"]["memory"], "pool_bytes", 2**40, "larger buffer"),
            (source["layout"], "slicing", [1, *slicing[1:]], "cannot have given"),
            (state["sources"], "a", source | {"root": "x" * 10_000}, "cannot have given"),
            (source, "layout", source["layout"] | {"group": 3}, "larger buffer"),
            (
                source["assignment"],
                "backlog",
                backlog | {"history": [[copy.deepcopy(source["assignment"]), 12]]},
                "cannot have given",
            ),
            (state, "live_weights", live_weights | {"changes": [[0, [ONE * 10**6, 0]]]}, "larger batches"),
            (state, "live_weights", live_weights | {"changes": [[0, [ONE]]]}, "contradicts itself"),
            (state, "live_weights", live_weights | {"since": 10**9}, "running totals"),
        ]:
            original, holder[key] = holder[key], value
            status, answer = ask(url, "/v1/batches?batches=1", cursor_of(plain))
            assert status == 400, value
            assert message in answer
            holder[key] = original


def test_a_pass_with_short_batches_must_have_this_mixs_counts(folder):
    def once(count):
        return Mix([Shards(folder / "a")], [count], until="once")

    plain = plain_of(first_state(lane_factory_of(once(16)).plan, Topology()))
    assert admit(once(16), plain).start.state.spread
    with pytest.raises(StateError, match="other counts"):
        admit(once(8), plain)


def test_numbers_that_agree_with_each_other_are_still_bounded(folder):
    mix = make_mix(folder)

    def plain(other, **changes):
        return plain_of(replace(first_state(lane_factory_of(other).plan, Topology()), **changes))

    tiny_blocks, long_past, lost = plain(mix), plain(mix, batch=5000), plain(mix, batch=50_000)
    source = tiny_blocks["plan"]["state"]["sources"]["b"]
    source["layout"] |= {"block": 512, "units": lane_factory_of(mix).plan.sources["b"].size // 512}
    memory = source["assignment"]["memory"]
    memory["window_units"] = memory["window_bytes"] // 512
    spans = long_past["plan"]["state"]["sources"]["a"]["assignment"]["counts"]["spans"]
    spans[:] = [[batch, *spans[0][1:]] for batch in range(2000)]
    del lost["position"]["cursors"]["b"]
    for state, message in [
        (plain(make_mix(folder, buffer="1GB")), "larger buffer"),
        (plain(make_mix(folder, {"a": 5000, "b": 3000})), "other counts"),
        (tiny_blocks, "cannot have given"),
        (long_past, "cannot have given"),
        (lost, "replays at most.*saved with a process group"),
    ]:
        with pytest.raises(StateError, match=message):
            admit(mix, state)


@pytest.mark.parametrize("kind", ["plain", "shuffle"])
def test_a_window_may_have_any_size_that_fits_its_memory(folder, kind, monkeypatch):
    mix = make_mix(folder, **KINDS.get(kind, {}))
    lane_factory = lane_factory_of(mix)
    plain = plain_of(first_state(lane_factory.plan, Topology()))
    memories = [source["assignment"]["memory"] for source in plain["plan"]["state"]["sources"].values()]
    assert all(memory["window_units"] > 1 for memory in memories)
    usual_memory = admit(mix, plain).memory

    with monkeypatch.context() as later_release:
        later_release.setattr("streammix.service.cursor_bounds.window_for", lambda *_: 1)
        assert admit(mix, plain).memory == usual_memory

    for memory in memories:
        memory["window_units"] //= 2
    _, batches = open_lane(lane_factory, admit(mix, plain).start, True)
    with closing(batches):
        assert [next(batches).counts for _ in range(30)] == [COUNTS] * 30

    memories[0]["window_units"] *= 4
    with pytest.raises(StateError, match="cannot have given"):
        admit(mix, plain)
