import copy
import io
import multiprocessing
import pickle
import random
import tracemalloc
import zipfile

import pytest

from streammix import Limits
from streammix.errors import StorageError
from streammix.storage import ranged_file
from streammix.storage.ranged_file import RangedFile
from streammix.storage.store import Access, Store
from tests.support.bucket import Bucket

DATA = random.Random(0).randbytes(6_000_000)
PART = DATA[1000:5_001_000]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "data").write_bytes(DATA)
    with Bucket(folder) as bucket:
        yield bucket


@pytest.fixture
def store():
    with Store(Access(limits=Limits(retry_seconds=0.5))) as store:
        yield store


@pytest.fixture
def part(served, store):
    served.set(status=None)
    file = RangedFile(store, store.stat(f"{served.url}/data"), 1000, len(PART))
    served.reset()
    return file


def test_it_reads_and_seeks_as_a_file_in_memory_does(part):
    model, rng = io.BytesIO(PART), random.Random(1)
    for _ in range(100):
        place = rng.choice([model.tell(), rng.randrange(len(PART) + 100), max(0, model.tell() - 70_000)])
        whence = rng.randrange(3)
        offset = place - [0, model.tell(), len(PART)][whence]
        assert part.seek(offset, whence) == model.seek(offset, whence)
        if rng.random() < 0.2:
            part.prefetch(place + rng.randrange(-50_000, 50_000), place + 300_000)
        size = rng.choice([0, 1, 100, 40_000, 200_000])
        assert part.read(size) == model.read(size)
        assert part.readline() == model.readline()
        assert part.tell() == model.tell()
    assert part.getvalue() == PART
    assert part.read() == model.read()


def test_reads_of_a_prefetched_range_make_no_further_request(part, served, store):
    part.prefetch(1_000_000, 4_000_000)
    part.seek(1_000_000)
    assert b"".join(part.read(30_000) for _ in range(100)) == PART[1_000_000:4_000_000]
    assert (served.requests, served.bytes_sent, store.fetched) == (1, 3_000_000, 3_000_000)


def test_it_reads_little_ahead_at_first_and_more_while_reads_follow_one_another(part, served):
    part.read(10)
    assert served.bytes_sent < 100_000
    while part.read(4096):
        pass
    assert served.requests < 10
    assert served.bytes_sent == len(PART)


def test_what_it_holds_is_bounded(part, monkeypatch):
    monkeypatch.setattr(ranged_file, "MOST_HELD", 1_000_000)
    tracemalloc.start()
    for start in range(0, 5_000_000, 700_000):
        part.prefetch(start, len(PART))
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/storage/store.py")])
    tracemalloc.stop()
    assert 0 < sum(trace.size for trace in snapshot.traces) < 2_100_000


@pytest.mark.parametrize("twin_of", [copy.copy, copy.deepcopy, lambda file: pickle.loads(pickle.dumps(file))])
def test_each_copy_has_its_own_position(part, twin_of):
    part.read(10)
    assert twin_of(part).read(5) == part.read(5) == PART[10:15]
    assert part.copy().read(5) == PART[:5]
    assert part.tell() == 15


def test_it_works_in_a_forked_child_and_after_its_store_has_closed(part, store):
    def read_all():
        assert part.read() == PART

    part.peek()
    child = multiprocessing.get_context("fork").Process(target=read_all)
    child.start()
    child.join()
    assert child.exitcode == 0
    store.close()
    read_all()


def test_a_fault_is_retried_and_a_lasting_one_is_noted(part, served, store):
    served.fail_next(1, "cut")
    assert part.read(10) == PART[:10]
    assert (store.retries, store.lazy_fault) == (1, None)
    served.set(status=403)
    with pytest.raises(StorageError, match="denied") as raised:
        part.read()
    assert store.lazy_fault is raised.value


def test_a_library_reads_it_as_any_file(tmp_path, store):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("large", DATA)
        archive.writestr("small", "text")
    with zipfile.ZipFile(RangedFile(store, store.stat(str(tmp_path / "a.zip")))) as archive:
        assert archive.read("small") == b"text"
    assert store.fetched < 100_000
