"""What a whole state costs: posting a rank's cursors at each batch, and reading all ranks' at a save.

One process plays all ranks, over one connection to a real TCPStore, which another process holds on loopback. The mix
has two filtered sources, one of them with a pool, and each rank has 4 lanes. All post the cursors of one real rank.
"""

import multiprocessing
import os
import socket
import statistics
import time
from functools import partial
from itertools import islice

from examples.benchmarks.harness import alternate, isolated, options, report

LANES_OF_A_RANK = 4
POSTS = 20_000
SAVES = 5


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
    from streammix.runtime.cursor_exchange import CursorExchange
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
        exchanges.append(CursorExchange(JobStore(store, rank, ranks), "group", "signature", own))

    began = time.perf_counter()
    for step in range(POSTS):
        exchanges[0].post(step, "", 0, cursors[0])
    store.check(["done"])  # it is answered once all posts have arrived
    post_seconds = (time.perf_counter() - began) / POSTS

    for rank, exchange in enumerate(exchanges):
        exchange.post(state.step, "", rank, cursors[0])
    save_seconds = []
    for _ in range(SAVES):
        began = time.perf_counter()
        collected = exchanges[0].collect(state.step, "", wait_seconds=60)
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


if __name__ == "__main__":
    args = options(__doc__).parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # or the store asks the name server who ::ffff:127.0.0.1 is
    runs = {(ranks,): partial(isolated, measure, ranks=ranks) for ranks in (8, 1024)}
    report(args, "checkpoint", {"A whole state": alternate(["ranks"], runs, args.repeats)})
