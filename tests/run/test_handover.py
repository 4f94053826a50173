import ctypes
import multiprocessing
import os
from itertools import islice
from pathlib import Path

import torch

from streammix import Loader, Mix


def pictures(**options):
    samples = [{"number": n, "pixels": torch.full((3, 100, 100), n), "raw": b"%d" % n} for n in range(40)]
    return Mix([samples], [4], steps_per_epoch=10**6, **options)


def check(batches):
    for batch in batches:
        assert torch.equal(batch["pixels"], batch["number"].view(-1, 1, 1, 1).expand(4, 3, 100, 100))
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
