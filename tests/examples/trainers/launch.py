"""Start jobs of several processes on loopback, and leave none of them behind."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[3]
ON_LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "RES_OPTIONS": "attempts:0",  # or torch's store asks the name server who ::ffff:127.0.0.1 is
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download
for name in "config.json", "tokenizer.json", "tokenizer_config.json":
    hf_hub_download(sys.argv[1], name)
"""


def download_tokenizer(model):
    """Into the cache, since the job itself stays on loopback."""
    subprocess.run([sys.executable, "-c", DOWNLOAD, model], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)


def torchrun(ranks, restarts=0):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, *options]


def run(command, log, env=None, kill_when=None):
    """Run a job to its end, or SIGKILL all its processes once `kill_when()` is true. Returns what it printed."""
    with log.open("w") as output:
        env = os.environ | ON_LOOPBACK | (env or {})
        job = subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    # torchrun and Ray give their children sessions of their own, so a process group would miss them.
    launcher = psutil.Process(job.pid)
    started = {launcher}
    try:
        while job.poll() is None:
            due = kill_when and kill_when()
            started.update(launcher.children(recursive=True))
            if due:
                return log.read_text()
            time.sleep(0.2)
    finally:
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
    assert job.returncode == 0 and not kill_when, log.read_text()
    return log.read_text()


def run_recorded(command, folder, ranks, env=None, kill_after=None, saved=lambda: True, crash_after=None):
    """Run an example. Returns each rank's record of its steps, and the output.

    Args:
        kill_after: the job is killed once all ranks have taken that many steps and `saved()` is true.
        crash_after: the last rank is killed after that many steps, for torchrun to restart the job. The rest is then
            about the restarted job, and `records_in(folder, ranks)` gives the steps before the crash.
    """
    folder.mkdir()
    restarts = 1 if crash_after else 0
    watching = {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "watch"), str(ROOT)]),
        "RECORD_TO": str(folder),
        "HANG_AFTER": str(kill_after or 0),
        "CRASH_AFTER": str(crash_after or 0),
    }

    def is_due():
        return all(len(record) == kill_after for record in records_in(folder, ranks, restarts)) and saved()

    output = run(command, folder / "output.txt", watching | (env or {}), is_due if kill_after else None)
    return records_in(folder, ranks, restarts), output


def records_in(folder, ranks, restarts=0):
    """For each rank, the lines that it has finished writing."""
    records = []
    for rank in range(ranks):
        path = folder / f"{restarts}-{rank}.jsonl"
        text = path.read_text() if path.exists() else ""
        records.append([json.loads(line) for line in text.split("\n")[:-1]])
    return records
