"""A compressed shard's own checksum is verified whenever the shard has been read through."""

import bz2
import gzip
import lzma
import os
import struct
from functools import partial

import pytest

from streammix import IndexedShards, Mix, Shards
from streammix.errors import ShardError
from tests.formats.tar.test_cases import members, plain, samples_of, zstd
from tests.support.runs import run_ranks
from tests.support.shards import tar_bytes

TAR = tar_bytes(members(60, size=9000))
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": partial(lzma.compress, preset=0),
    "zst": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
}


@pytest.fixture(params=COMPRESSORS)
def spoilt(request, tmp_path):
    """A copy with its original's index, and a bit flipped in the middle."""
    stored = bytearray(COMPRESSORS[request.param](TAR))
    (path := tmp_path / "0.tar").write_bytes(stored)
    Shards(path, index=tmp_path / ".streammix-index")
    stored[len(stored) // 2] ^= 4
    path.write_bytes(stored)
    os.utime(path, (1, 1))
    return path


@pytest.mark.parametrize(("index", "ranks", "buffer"), [(True, 1, "9MB"), (True, 3, "100kB"), (False, 2, "100kB")])
def test_a_pass_over_a_spoilt_copy_fails(spoilt, index, ranks, buffer):
    with pytest.raises(ShardError, match=r"0\.tar .*damaged"):
        mix = partial(Mix, [Shards(spoilt, index=index)], [10], steps_per_epoch=9, buffer=buffer, collate_fn=list)
        run_ranks(mix, ranks, 6 // ranks + (not index))


def test_random_access_neither_serves_nor_caches_a_spoilt_copy(spoilt, tmp_path):
    for _ in range(2):
        with pytest.raises(ShardError, match=r"0\.tar .*damaged.*Copy it again"):
            IndexedShards(spoilt, cache=tmp_path / "cache")[0]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("magic", [0x184D2A50, 0x184D2A5F])
def test_zstandard_may_open_with_a_skippable_frame(tmp_path, index, magic):
    frames = [zstd.compress(part) for part in (TAR[:5000], TAR[5000:])]
    (tmp_path / "0.tar.zst").write_bytes(b"".join(struct.pack("<III", magic, 4, len(one)) + one for one in frames))
    assert plain(Shards(tmp_path, index=index)) == samples_of(TAR)
