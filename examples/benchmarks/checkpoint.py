"""What a whole state costs: posting a rank's cursors at each batch, and reading all ranks' at a save.

One process plays all ranks, over one connection to a real TCPStore, which another process holds on loopback. The mix
has two filtered sources, one of them with a pool, and each rank has 4 lanes. All post the cursors of one real rank.

A second table has a source of 100,000 counted tars of about 1 GB. They are empty sparse files with a made-up index,
since no batch is read.
"""

import json
import multiprocessing
import os
import random
import socket
import statistics
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

from examples.benchmarks.harness import alternate, isolated, options, report

LANES_OF_A_RANK = 4
POSTS = 20_000
SAVES = 5
SHARDS = 100_000
ADDED_SHARDS = 1000


def hold_store(listener: socket.socket) -> None:
    from torch.distributed import TCPStore

    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    store.wait(["done"])


def state_of_rank_0(ranks: int):
    from streammix import Loader, Mix, Shards
    from streammix.checkpoint import stored

    written = Shards("shards/handwritten").select(bool).shuffle(256)
    printed = Shards("shards/printed").select(bool)
    mix = Mix([written, printed], [8, 4], steps_per_epoch=100, lanes=LANES_OF_A_RANK * ranks, rank=0, world_size=ranks)
    with Loader(mix) as loader:
        list(islice(loader, 2 * LANES_OF_A_RANK))
        return stored.load(loader.state_dict())


def measure(ranks: int) -> dict:
    from torch.distributed import TCPStore

    from streammix.checkpoint import stored
    from streammix.runtime.counterparts import Counterparts
    from streammix.runtime.cursor_exchange import CursorExchange, ring_size
    from streammix.runtime.job_store import JobStore

    listener = socket.create_server(("127.0.0.1", 0))
    host = multiprocessing.get_context("fork").Process(target=hold_store, args=(listener,), daemon=True)
    host.start()
    store = TCPStore("127.0.0.1", listener.getsockname()[1])
    state = state_of_rank_0(ranks)
    cursors = state.cursors_by_lane()

    exchanges = []
    for rank in range(ranks):
        own = {lane + rank: of_lane for lane, of_lane in cursors.items()}
        exchanges.append(CursorExchange(Counterparts(JobStore(store, rank, ranks), "group", "signature"), own))

    began = time.perf_counter()
    for step in range(POSTS):
        exchanges[0].note(0, cursors[0])
        exchanges[0].post(step % ring_size(1), step, "")
    store.check(["done"])  # it is answered once all posts have arrived
    post_seconds = (time.perf_counter() - began) / POSTS

    for exchange in exchanges:
        exchange.post(0, state.step, "")
    save_seconds = []
    for _ in range(SAVES):
        began = time.perf_counter()
        collected = exchanges[0].collect(0, state.step, "", wait_seconds=60)
        saved = stored.save(state.with_cursors(collected.cursors))
        save_seconds.append(time.perf_counter() - began)
    if len(stored.load(saved).cursors_by_lane()) != state.lanes:
        raise SystemExit("The saved state is not whole.")
    store.set("done", "")
    return {
        "ms to post a batch's cursors": 1000 * post_seconds,
        "ms for the first save": 1000 * save_seconds[0],
        "ms for a later save": 1000 * statistics.median(save_seconds[1:]),
    }


def add_shards(folder: Path, numbers: range) -> None:
    from streammix.catalog.tables import Entry, IndexFolder
    from streammix.storage.listing import look_up, ready_to_read
    from streammix.storage.store import Access, Store

    for number in numbers:
        with open(folder / f"train-{number:06}.tar", "wb") as file:
            file.truncate(512 * random.Random(number).randint(1_500_000, 2_500_000))
    with Store(Access.of(None, None, None)) as store:
        [match] = look_up(folder / "*.tar", store)
        entries = []
        for file in ready_to_read(match.files, store):
            name = Path(file.url).name
            rng = random.Random(name)
            samples = rng.randint(8000, 12_000)
            table = rng.randbytes(16).hex()
            entries.append(Entry(name, file.size, file.identity, 0, samples, file.size, table, 26 * samples))
        IndexFolder(f"{folder}/.streammix-index").write_manifest(store, entries)


def measure_many_shards() -> list[dict]:
    from streammix import Loader, Mix, Shards

    rows = []
    state = None
    with tempfile.TemporaryDirectory() as folder:
        for case, numbers in ("at the start", range(SHARDS)), ("added", range(SHARDS, SHARDS + ADDED_SHARDS)):
            add_shards(Path(folder), numbers)
            loader = Loader(Mix([Shards(folder, index=True)], [8], steps_per_epoch=100, on_change="continue"))
            began = time.perf_counter()
            if state:
                loader.load_state_dict(state)
            loader.state_dict()
            first_seconds = time.perf_counter() - began
            save_seconds = []
            for _ in range(SAVES):
                began = time.perf_counter()
                state = loader.state_dict()
                save_seconds.append(time.perf_counter() - began)
            rows.append(
                {
                    "shards": f"{len(numbers):,} {case}",
                    "MB of a state": len(json.dumps(state)) / 1e6,
                    "ms for the load and the first save": 1000 * first_seconds,
                    "ms for a later save": 1000 * statistics.median(save_seconds),
                }
            )
    return rows


if __name__ == "__main__":
    args = options(__doc__).parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # or the store asks the name server who ::ffff:127.0.0.1 is
    runs = {(ranks,): partial(isolated, measure, ranks=ranks) for ranks in (8, 1024)}
    tables = {"A whole state": alternate(["ranks"], runs, args.repeats), "Many shards": isolated(measure_many_shards)}
    report(args, "checkpoint", tables)
