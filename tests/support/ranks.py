"""Run a function on each rank of a gloo job, in forked processes on loopback."""

import ctypes
import multiprocessing
import os
import pickle
import socket
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

_LONGEST_JOB_SECONDS = 60


def on_ranks(world_size, work, *arguments, host=0):
    """What `work(rank, *arguments)` returns on each rank, or None where the process ended before that.

    The process of rank `host` holds the job's TCPStore. Unless it ends itself, it stays until the others are done.
    """
    context = multiprocessing.get_context("fork")
    others_are_done = context.Event()
    with tempfile.TemporaryDirectory() as folder:
        listener = socket.create_server(("127.0.0.1", 0))

        def main(rank):
            _join(rank, world_size, listener, rank == host)
            try:
                outcome = work(rank, *arguments), None
            except BaseException:
                outcome = None, traceback.format_exc()
            Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
            if rank == host and outcome[1] is None:
                others_are_done.wait(_LONGEST_JOB_SECONDS)
            os._exit(0)

        processes = [context.Process(target=main, args=(rank,)) for rank in range(world_size)]
        for process in processes:
            process.start()
        listener.close()
        try:
            for process in processes[:host] + processes[host + 1 :]:
                process.join(_LONGEST_JOB_SECONDS)
            if processes[host].is_alive():  # setting an event waits for those that sleep on it
                others_are_done.set()
            processes[host].join(_LONGEST_JOB_SECONDS)
        finally:
            for process in processes:
                process.kill()
        paths = [Path(folder, str(rank)) for rank in range(world_size)]
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else (None, None) for path in paths]
    failures = [failure for _, failure in outcomes if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in outcomes]


def _join(rank, world_size, listener, is_host):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["RES_OPTIONS"] = "attempts:0"  # or the store asks the name server who ::ffff:127.0.0.1 is
    ctypes.CDLL(None).__res_init()  # the parent may have read that setting already
    port = listener.getsockname()[1]
    options = {"master_listen_fd": listener.detach()} if is_host else {}
    listener.close()
    store = dist.TCPStore("127.0.0.1", port, world_size, is_host, timedelta(seconds=_LONGEST_JOB_SECONDS), **options)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    dist.barrier()
