"""The service on loopback. Server and clients share this machine's cores.

lanes   4 lanes beside 1, with a stage or dataset that waits 4 ms a sample
gil     --workers 2 beside --workers 1, on 4 lanes, with a stage that holds the GIL
cpu     the CPU time of a trainer and its 2 workers, with decode_image on the server and in a local mix
rate    one client beside a local mix
crowd   32 clients, the ranks of one run, each a thread with a Loader. The server's memory is its peak above what it
        held at rest, beside what it had reserved for the streams.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil

from streammix import Loader, Mix, RemoteMix, Shards

from .corpus import BATCH, COUNTS, corpus, sample_bytes
from .harness import BUFFER, alternate, options, peak_memory, report

RATE, CPU = "samples/s", "CPU, µs a sample"
CLIENTS = 32
CROWD_BUFFER = 32e6
SLOW_BATCH = 12  # of the mixes with a slow stage


def wait(sample, rng=None):
    time.sleep(0.004)
    return sample


def spin(sample: dict) -> dict:
    return sample | {"sum": sum(number * number for number in range(20_000))}


def tokenise(sample: dict) -> dict:
    return {"ids": np.frombuffer(sample["txt"], np.uint8)}


class Waiting:
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> dict:
        return wait({"index": index})


SLOW = {
    "waits, rng=True": lambda text: text.map(wait, rng=True),
    "waits": lambda text: text.map(wait),
    "a dataset that waits": lambda _: Waiting(),
    "holds the GIL": lambda text: text.map(spin),
}
FAST = {
    "raw images": ("images", lambda shards: shards),
    "raw text": ("text", lambda shards: shards),
    "packed rows": ("text", lambda shards: shards.map(tokenise).pack_tokens(2048, field="ids")),
    "decode_image": ("images", lambda shards: shards.decode_image("jpg", 224, crop="random")),
}


def make_mix(name: str, data: str, buffer: float = BUFFER) -> Mix:
    if name in SLOW:
        source = SLOW[name](Shards(corpus(Path(data), "text") / "a"))
        return Mix([source], [SLOW_BATCH], steps_per_epoch=1_000_000, buffer="8MB")
    kind, stages = FAST[name]
    sources = {source: stages(Shards(corpus(Path(data), kind) / source)) for source in COUNTS}
    return Mix(sources, COUNTS, steps_per_epoch=1_000_000, buffer=buffer)


@contextmanager
def server(name: str, data: Path, workers: int = 1, buffer: float = BUFFER) -> Iterator[tuple[int, str]]:
    with tempfile.TemporaryDirectory() as folder:
        weight_schedule = Path(folder, "recipe.py")
        weight_schedule.write_text(f"from {__spec__.name} import make_mix\nmix = make_mix{name, str(data), buffer!r}")
        command = [
            sys.executable,
            "-m",
            "streammix",
            "serve",
            f"{weight_schedule}:mix",
            "--port=0",
            f"--workers={workers}",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                if not (url := process.stdout.readline().strip()):
                    raise SystemExit("The server did not start.")
                yield process.pid, url
            finally:
                process.terminate()


def get(url: str, path: str) -> str:
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=10)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise AssertionError(f"{path} answered {response.status}")
        return response.read().decode()


def rate(mix: Mix | RemoteMix, workers: int, warm_up: int, seconds: float, size: int = BATCH) -> dict:
    """After `warm_up` batches, over whole rounds of the workers and at least four times as many batches."""
    before = set(psutil.Process().children())
    with Loader(mix, num_workers=workers) as loader:
        batches = iter(loader)
        for _ in range(warm_up):
            next(batches)
        trainer = [psutil.Process(), *set(psutil.Process().children()) - before]

        def spent() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in trainer)

        steps, start, cpu = 0, time.perf_counter(), spent()
        while steps < 4 * warm_up or time.perf_counter() - start < seconds or steps % max(1, workers):
            next(batches)
            steps += 1
        return {RATE: steps * size / (time.perf_counter() - start), CPU: 1e6 * (spent() - cpu) / (steps * size)}


def compared(label: str, runs: dict, repeats: int, figure: str = RATE) -> dict:
    """The second run's median over the first's."""
    first, second = alternate(["run"], {(name,): run for name, run in runs.items()}, repeats)
    medians = {f"{row['run']}, {figure}": row[figure] for row in (first, second)}
    return {"mix": label, **medians, "ratio": second[figure] / first[figure], "runs": first["runs"] + second["runs"]}


def slow_rate(url: str, lanes: int, seconds: float) -> dict:
    return rate(RemoteMix(url), lanes, 2 * lanes, seconds, SLOW_BATCH)


def lanes(args) -> Iterator[dict]:
    for name, workers in ("waits, rng=True", 1), ("waits", 4), ("a dataset that waits", 4):
        with server(name, args.data, workers) as (_, url):
            runs = {f"{count} lane(s)": partial(slow_rate, url, count, args.seconds) for count in (1, 4)}
            yield compared(f"{name}; --workers {workers}", runs, args.repeats)


def gil(args) -> Iterator[dict]:
    with server(name := "holds the GIL", args.data, 1) as (_, one), server(name, args.data, 2) as (_, two):
        urls = {"--workers 1": one, "--workers 2": two}
        yield compared(name, {key: partial(slow_rate, url, 4, args.seconds) for key, url in urls.items()}, args.repeats)


def beside_local(name: str, args, figure: str, workers: int, warm_up: int) -> dict:
    with server(name, args.data, max(1, workers)) as (_, url):
        mixes = {"Mix": make_mix(name, args.data), "RemoteMix": RemoteMix(url)}
        runs = {key: partial(rate, mix, workers, warm_up, args.seconds) for key, mix in mixes.items()}
        return compared(name, runs, args.repeats, figure)


def cpu(args) -> Iterator[dict]:
    yield beside_local("decode_image", args, CPU, 2, 6)


def one_client(args) -> Iterator[dict]:
    for name in "raw images", "raw text", "packed rows":
        per_buffer = int(BUFFER / sample_bytes(args.data, FAST[name][0]) / BATCH)
        yield beside_local(name, args, RATE, 0, min(per_buffer, 100 if name == "raw text" else 25))


def crowd(url: str, pid: int, seconds: float) -> dict:
    served, running = [0] * CLIENTS, True

    def train(rank: int) -> None:
        with Loader(RemoteMix(url, rank=rank, world_size=CLIENTS, collate_fn=len)) as loader:
            for size in loader:
                served[rank] += size
                if not running:
                    return

    def watch() -> list[float]:
        """/healthz's answer times over half the run."""
        waits, end = [], time.perf_counter() + seconds / 2
        while (asked := time.perf_counter()) < end:
            get(url, "/healthz")
            waits.append(1000 * (time.perf_counter() - asked))
            time.sleep(0.05)
        return waits

    Path(f"/proc/{pid}/clear_refs").write_text("5")
    at_rest, start = peak_memory(pid), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(train, range(CLIENTS))
        try:
            waits = watch()
            halfway = peak_memory(pid)
            waits += watch()
            figures = dict(line.rsplit(" ", 1) for line in get(url, "/metrics").splitlines())
            period, totals = time.perf_counter() - start, list(served)
        finally:
            running = False
        list(clients)
    return {
        "open streams": float(figures["streammix_open_streams"]),
        RATE: sum(totals) / period,
        "slowest client / mean": min(totals) / statistics.mean(totals),
        "reserved, MB": float(figures["streammix_reserved_bytes"]) / 1e6,
        "memory halfway, MB": halfway - at_rest,
        "memory at the end, MB": peak_memory(pid) - at_rest,
        "/healthz median, ms": statistics.median(waits),
        "/healthz longest, ms": max(waits),
    }


def many_clients(args) -> Iterator[dict]:
    with server("raw images", args.data, buffer=CROWD_BUFFER) as (pid, url):
        yield crowd(url, pid, 5 * args.seconds)


CASES = {
    "lanes": ("Lanes side by side", lanes),
    "gil": ("Workers side by side", gil),
    "cpu": ("The trainer's CPU time", cpu),
    "rate": ("One client", one_client),
    "crowd": (f"{CLIENTS} clients, raw images, buffer of {CROWD_BUFFER / 1e6:.0f} MB", many_clients),
}


def main() -> None:
    parser = options(__doc__, list(CASES))
    parser.add_argument("--seconds", type=float, default=2, help="of each rate; the crowd runs five times as long")
    args = parser.parse_args()
    for kind in "images", "text":
        corpus(args.data, kind)
    report(args, "service", {title: list(measure(args)) for title, measure in map(CASES.get, args.cases)})


if __name__ == "__main__":
    main()
