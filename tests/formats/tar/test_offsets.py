"""Offsets are a shortcut, so on any block they must give exactly what the parser gives."""

import random

import pytest

from tests.support.memory import check_offsets
from tests.support.shards import tar_bytes


def odd_shard(rng):
    """Like samples, with a few oddities and a little damage among them."""
    largest, members = rng.choice([300, 3000, 40_000]), []
    prefix, fields = rng.choice(["", "./", "d.x/"]), rng.choice([["txt"], ["cls", "JPG"], ["a.png", "b.png", "json"]])
    for number in range(200):
        fields = rng.choice([["txt"], ["cls", "png"]]) if rng.random() < 0.01 else fields
        members += [(f"{prefix}{number}.{field}", rng.randbytes(rng.randrange(largest))) for field in fields]
    for _ in range(rng.randrange(4)):
        place = rng.randrange(1, len(members))
        name, data = members[place - 1]
        odd = [name, name + "2", "._" + name, "plain", "__meta__/x.y", "n" * 120 + ".txt", members[place // 2][0] + "3"]
        members.insert(place, rng.choice([(rng.choice(odd), data), (name + "4", tar_bytes(members[:3]))]))
    data = bytearray(tar_bytes(members, mtime=rng.choice([0, 1.5])))
    for _ in range(rng.randrange(3)):
        data[rng.randrange(1, len(data) // 512) * 512 + rng.randrange(160)] ^= 1
    return bytes(data), 2048 + largest


@pytest.mark.parametrize("seed", range(40))
def test_offsets_hold_what_the_parser_finds(seed):
    data, typical = odd_shard(rng := random.Random(seed))
    assert any(check_offsets(data, rng.randrange(2, 20) * typical // 512 * 512, typical, seed=seed))


@pytest.mark.parametrize("mtime", [0, 1.5])
@pytest.mark.parametrize("block", [512, 1024, 2560, 8192, 1 << 20])
def test_a_shard_cut_anywhere_or_followed_by_anything_gives_what_the_parser_finds(block, mtime):
    data = tar_bytes([(f"{key}.{field}", b"x" * 600) for key in "abcd" for field in ("cls", "txt")], mtime=mtime)
    for size in range(256, len(data.rstrip(b"\0")) + 2048, 256):
        check_offsets(data[:size], block, 4096)
    for tail in (b"x", b"x" * 512, data):
        check_offsets(data + tail, block, 16384)


@pytest.mark.parametrize("size", [100, 30_000])
def test_all_blocks_of_a_plain_shard_become_offsets_the_last_included(size):
    data = tar_bytes([(f"{key}.{field}", bytes(size)) for key in range(600) for field in ("cls", "txt")])
    assert check_offsets(data, (len(data) // 10 // 512 + 1) * 512, 3 * size + 4096) == [True] * 10


@pytest.mark.parametrize("records", [1, 2, 8])
def test_zeros_at_the_end_of_what_was_fetched_are_not_taken_for_the_shards_end(records):
    data = tar_bytes([(f"{key}.{field}", b"x") for key in range(10) for field in ("cls", "txt")], mtime=0)
    for at in range(8192, 14336, 1024):
        for block in range(2048, 10240, 512):
            check_offsets(data[:at] + bytes(512 * records) + data[at:], block, 512)
