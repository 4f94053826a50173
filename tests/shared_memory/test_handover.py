import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import psutil
import pytest
import torch

from streammix import Collate, Loader, Mix


def pictures(**options):
    samples = [{"number": n, "pixels": torch.full((3, 120, 100), n), "raw": b"%d" % n} for n in range(40)]
    return Mix([samples], [4], steps_per_epoch=10**6, **options)


def check(batches):
    for batch in batches:
        assert torch.equal(batch["pixels"], batch["number"].view(-1, 1, 1, 1).expand(4, 3, 120, 100))
        assert batch["raw"] == [b"%d" % number for number in batch["number"]]


def mapped_files():
    return Path("/proc/self/maps").read_text().count("streammix-batch")


def in_a_process(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_python_without_memfd_create_keeps_the_shared_memory(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with Loader(pictures(), num_workers=1) as loader:
        check(islice(loader, 5))
        assert mapped_files()


def test_a_process_that_changed_its_user_gets_its_batches():
    def train():
        torch.set_num_threads(1)  # its pool does not survive a fork
        with Loader(pictures(), num_workers=1) as loader:
            check(islice(loader, 1))  # imports all, while this Python's files can be read
            loader.close()
            if os.getuid() == 0:
                os.seteuid(65534)
            else:
                ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE, which is what a change of user does
            check(islice(loader, 5))

    in_a_process(train)


def test_batches_that_the_trainer_keeps_stay_whole_and_cost_the_worker_nothing():
    with Loader(pictures(), num_workers=1) as loader:
        before = set(psutil.Process().children())
        kept = [batch | {"pixels": batch["pixels"][:]} for batch in islice(loader, 100)]
        (worker,) = set(psutil.Process().children()) - before
        assert worker.num_fds() < psutil.Process().num_fds() + 50
    check(kept)


def test_the_memory_of_a_batch_that_was_dropped_is_used_again():
    with Loader(pictures(), num_workers=1) as loader:
        assert len({batch["pixels"].data_ptr() for batch in islice(loader, 40)}) <= 6


def test_a_batch_that_a_forked_process_drops_or_keeps_is_not_overwritten():
    with Loader(pictures(), num_workers=1) as loader:
        batches = iter(loader)
        kept = [next(batches)]
        in_a_process(kept.clear)
        check(islice(batches, 10))
        check(kept)
        context = multiprocessing.get_context("fork")
        go = context.Event()
        child = context.Process(target=lambda: (go.wait(), torch.set_num_threads(1), check(kept)))
        child.start()
        kept.clear()
        check(islice(batches, 10))
        go.set()
        child.join(60)
        assert child.exitcode == 0


class WithEarlier:
    """Keeps a stacked batch and sends it again, as mixup across batches does."""

    earlier = None

    def __call__(self, samples):
        batch = Collate()(samples)
        pair, self.earlier = [self.earlier or batch, batch], batch
        return pair


def test_a_batch_that_the_worker_keeps_is_not_overwritten():
    with Loader(pictures(collate_fn=WithEarlier()), num_workers=1) as loader:
        for pair in islice(loader, 20):
            check(pair)


def odd_tensors(samples):
    large = torch.arange(2 * 3 * 300 * 200).view(2, 3, 300, 200)
    return [
        *(large, large[1], large[..., ::2], large.contiguous(memory_format=torch.channels_last), large[0, 0, 0, 1]),
        *(large.bfloat16(), large > 5, large[:0], torch.ones(3).expand(2, 3), torch.tensor([1 + 2j]).conj()),
        *(torch.ones(2, requires_grad=True), torch.eye(3).to_sparse(), torch.ones(2).share_memory_()),
        *(torch.full((1 << 20,), number, dtype=torch.uint8) for number in range(70)),
    ]


@pytest.mark.slow
def test_any_tensor_arrives_as_it_was_made():
    expected = odd_tensors([])
    with Loader(pictures(collate_fn=odd_tensors), num_workers=1, prefetch_factor=1) as loader:
        for batch in islice(loader, 2):
            torch.testing.assert_close(batch, expected, rtol=0, atol=0)
            assert batch[3].is_contiguous(memory_format=torch.channels_last)


SMALL_SHM = """
import gc
from itertools import islice
import pytest
from torch.utils.data import DataLoader, default_collate
from streammix import Loader
from streammix.errors import ConfigError
from tests.shared_memory.test_handover import check, pictures

check(islice(Loader(pictures(), num_workers=2), 10))
assert len(list(islice(Loader(pictures(collate_fn=list), num_workers=2), 10))) == 10
for loader in [
    DataLoader(pictures(), batch_size=None, num_workers=1, timeout=60),
    DataLoader(pictures(collate_fn=list), batch_size=None, num_workers=1, timeout=60),
    Loader(pictures(collate_fn=default_collate), num_workers=1),
]:
    with pytest.raises(ConfigError, match="--shm-size"):
        next(iter(loader))

with open("/dev/shm/filler", "wb", buffering=0) as filler:
    del loader
    gc.collect()  # so that no lock is freed later
    filler.write(bytes(256 << 10))
with pytest.raises(ConfigError, match="is full.*num_workers=0"):
    next(iter(Loader(pictures(), num_workers=8)))
check(islice(Loader(pictures(), num_workers=0), 2))
"""


@pytest.mark.slow
def test_a_small_dev_shm_is_enough_for_a_loader_and_explained_elsewhere():
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=256k tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*private, mount], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a mount namespace")
    subprocess.run([*private, f'{mount} && exec "$0" -c "$1"', sys.executable, SMALL_SHM], check=True, timeout=120)
