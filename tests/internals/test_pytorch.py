"""Each of torch's private names still does what we use it for."""

import multiprocessing

from torch.utils.data import DataLoader, get_worker_info

from streammix.internals.pytorch import as_worker, pinned, stop_workers


class Pinnable:
    def pin_memory(self):
        return "pinned"


def test_pinning_reaches_into_a_batch():
    assert pinned({"x": [Pinnable()], "key": "a"}) == {"x": ["pinned"], "key": "a"}


def test_workers_are_stopped_at_once():
    before = set(multiprocessing.active_children())
    batches = iter(DataLoader(range(99), num_workers=1))
    [worker] = set(multiprocessing.active_children()) - before
    assert stop_workers(batches)
    assert not worker.is_alive()
    assert not stop_workers(iter(DataLoader(range(9))))


def seen_by_a_stream(_):
    with as_worker((5, 6), 20):
        shown = get_worker_info()
    with as_worker(None, 20):
        hidden = get_worker_info()
    return shown.id, shown.num_workers, shown.seed, hidden, get_worker_info().id


def test_a_stream_can_be_shown_another_worker_or_none():
    assert list(DataLoader([0], num_workers=2, collate_fn=seen_by_a_stream)) == [(1, 2, 10, None, 0)]
