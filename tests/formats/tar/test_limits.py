"""Input past a limit is refused before it costs memory or time."""

import gzip
import subprocess
import sys
import tarfile

import pytest

from streammix import Limits, Shards
from streammix.errors import SampleError, ShardError
from tests.support.bucket import Bucket
from tests.support.shards import tar_bytes

# Without torch, whose address space would hide ours.
CAPPED = """
import resource, sys
from streammix.errors import StreamMixError
from streammix.storage.store import Access
from streammix.catalog.shardset import ShardSet
resource.setrlimit(resource.RLIMIT_DATA, (600_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for urls in sys.argv[1:]:
    for read in ShardSet.probe, ShardSet.index:
        try:
            read(ShardSet(urls, Access()))
            print("accepted")
        except StreamMixError as error:
            print(error)
"""


def header(kind, size):
    info = tarfile.TarInfo("huge.bin")
    info.type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT)


def test_huge_input_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    cases = {"{0..9999999999}.tar": "urls", "{0..999}" * 9: "urls", "{a,b}" * 60: "urls"}
    zeros = gzip.compress(bytes(10_000_000), 1) * 300
    for number, (kind, limit) in enumerate([(b"0", "member_bytes"), (b"x", "header_bytes"), (b"L", "header_bytes")]):
        with open(plain := tmp_path / f"{number}.tar", "wb") as file:
            file.write(header(kind, 3_000_000_000))
            file.truncate(3_000_010_000)
        (bomb := tmp_path / f"{number}.tgz").write_bytes(gzip.compress(header(kind, 3_000_000_000)) + zeros)
        cases |= {plain: limit, bomb: limit}
    command = [sys.executable, "-c", CAPPED, *cases]
    run = subprocess.run(command, capture_output=True, text=True, env={"OPENBLAS_NUM_THREADS": "1", "HOME": tmp_path})
    assert run.returncode == 0, run.stderr
    for line, limit in zip(run.stdout.splitlines(), [limit for limit in cases.values() for _ in "12"], strict=True):
        assert f"Limits({limit}=...)" in line


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(("limit", "size"), [("member_bytes", 3000), ("header_bytes", 215)])
def test_a_limit_admits_exactly_its_size(tmp_path, index, limit, size):
    small = [(f"{number}.txt", b"") for number in range(40)]
    members = [*small, ("a.bin", bytes(3000)), ("n" * 210 + ".txt", b"")]
    (tmp_path / "0.tar").write_bytes(tar_bytes(members, tarfile.GNU_FORMAT, 0))
    with pytest.raises(ShardError, match=rf"0\.tar has .* of {size:,} bytes at byte .*{limit}"):
        list(Shards(tmp_path, index=index, limits=Limits(**{limit: size - 1}), on_error="skip"))
    assert len(list(Shards(tmp_path, index=index, limits=Limits(**{limit: size})))) == 42


def test_a_compressed_field_stops_expanding_at_the_limit(tmp_path):
    bomb = gzip.compress(bytes(20_000_000)) * 500  # 10 GB
    (tmp_path / "0.tar").write_bytes(tar_bytes([("a.txt.gz", bomb)]))
    with pytest.raises(SampleError, match=r"sample a .*expanded_bytes"):
        list(Shards(tmp_path, limits=Limits(expanded_bytes="5MB")).decode())


def test_the_probe_fetches_a_large_member_in_few_requests(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{number}.mp4", bytes(10_000_000)) for number in range(2)]))
    with Bucket(tmp_path) as bucket:
        assert len(list(Shards(f"{bucket.url}/0.tar", index=False))) == 2
        assert bucket.requests < 40
