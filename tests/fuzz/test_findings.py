"""What fuzzing has found, and a check that the fuzzers' seeds still get to the end of their targets."""

import json
import struct

import pytest

from streammix import Shards
from streammix.checkpoint.resume import resume
from streammix.checkpoint.stored import load
from streammix.errors import ShardError, StateError
from streammix.plan import Topology
from tests.fuzz import states, targets
from tests.support.memory import check_offsets
from tests.support.shards import tar_bytes
from tests.support.states import closed


@pytest.mark.slow
@pytest.mark.parametrize("target", targets.TARGETS)
def test_the_seeds_pass(target):
    check, seeds = targets.TARGETS[target]
    assert [check(seed) for seed in [b"", *seeds()]].count(None) > 3


@pytest.mark.parametrize(
    ("form", "field"),
    [
        ("pooled", "pool_bytes"),
        ("steered", "changes"),
        ("linked", "history"),
        ("sliced", "slicing"),
        ("scheduled", "drawn_before"),
    ],
)
def test_the_seeds_hold_each_kind_of_state(form, field):
    saved = [states.saved_state(source, 0, again, form) for source in states.FACTS for again in (False, True)]
    assert sum(f'"{field}"' in one for one in saved) >= 4


@pytest.mark.parametrize("source", ["counted", "filtered", "blocks", "whole", "stream"])
@pytest.mark.parametrize("round", [2**20, 2**60])
def test_a_lane_countless_passes_ahead_is_refused_not_waited_for(source, round):
    body = json.loads(states.saved_state(source, 0, False))
    body["sources"][source]["cursors"]["0"][0][0] = round
    with pytest.raises(StateError, match=r"passes apart|contradicts itself"):
        resume(states.plan_of(source, 0), load(closed(body)), Topology(0, 1, 3))


@pytest.mark.parametrize(("samples", "number", "by"), [(3, 0, 512), (3, 5, -512), (1100, 2048, 512), (1100, 7, -512)])
def test_an_offset_that_slips_to_another_member_does_not_give_half_a_sample(tmp_path, samples, number, by):
    members = [(f"{sample}.{field}", b"") for sample in range(samples) for field in ("cls", "txt")]
    (tmp_path / "0.tar").write_bytes(tar_bytes(members, mtime=0))
    source = Shards(tmp_path / "0.tar", index=tmp_path / "index")
    [path] = (tmp_path / "index/tables").iterdir()
    table = bytearray(path.read_bytes())
    struct.pack_into("<q", table, 8 * number, struct.unpack_from("<q", table, 8 * number)[0] + by)
    path.write_bytes(table)
    with pytest.raises(ShardError, match="does not match its index"):
        list(source)


def test_the_shortcut_leaves_a_key_that_comes_back_around_a_block_to_the_parser():
    names = [f"{number // 2}.{number % 2}" for number in range(20)]
    names[12] = "2.0"
    assert not check_offsets(tar_bytes([(name, b"") for name in names], mtime=0), 2048, 1024)[1]
