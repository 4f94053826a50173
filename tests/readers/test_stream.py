"""Generator functions and iterables of the user's own as sources."""

import random
from collections import Counter
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streammix import Loader, Mix, Stream
from streammix.errors import ConfigError, SampleError, StateError
from tests.support.runs import assert_resumes_at_every_step, run_ranks, stored, take


def mix_of(source, count=3, **options):
    return Mix({"s": source}, [count], **{"steps_per_epoch": 4, "collate_fn": list} | options)


def flat(batches):
    return [item for batch in batches for item in batch]


def shuffled_numbers():
    numbers = list(range(12))
    random.shuffle(numbers)
    yield from numbers


class ByWorker(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 24, info.num_workers) if info else range(24))


class Resumable:
    """Like Hugging Face's streams, it takes a loaded state up only once it is iterated."""

    made = 0

    def __init__(self, size, make=int):
        self.size, self.make, self.place, self.start = size, make, 0, 0

    def __iter__(self):
        self.place = self.start
        while self.place < self.size:
            self.place += 1
            Resumable.made += 1
            yield self.make(self.place - 1)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class Unstorable(Resumable):
    def state_dict(self):
        return {"place": np.int64(self.place)}


class ReadingAhead(Resumable):
    def state_dict(self):
        return {"place": self.place + 1}


def document(number):
    return {"tokens": [number] * (number % 7 + 1)}


def test_a_stream_starts_again_with_a_new_order_and_leaves_the_trainers_generator_alone():
    before = random.getstate()
    items = flat(take(Loader(mix_of(Stream(shuffled_numbers, split=True))), 12))

    passes = [items[start : start + 12] for start in (0, 12, 24)]
    assert [sorted(one) for one in passes] == [list(range(12))] * 3
    assert len(set(map(tuple, passes))) == 3
    assert random.getstate() == before


def test_set_epoch_gets_the_pass_in_each_lane():
    class Epochs:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ((self.epoch, number) for number in range(4))

    items = flat(take(Loader(mix_of(Stream(Epochs(), split=True), lanes=2)), 4))

    assert sorted(items) == [(epoch, number) for epoch in range(3) for number in range(4)]


@pytest.mark.parametrize("source", [shuffled_numbers, range(12), Resumable(12)], ids=["function", "range", "stateful"])
def test_split_true_deals_the_items_out_among_ranks_and_lanes(source):
    batches, _ = run_ranks(lambda **ranks: mix_of(Stream(source, split=True), lanes=4, **ranks), 2, 4)

    assert sorted(flat(batches[:4])) == sorted(flat(batches[4:])) == list(range(12))


@pytest.mark.parametrize("split", [True, False])
def test_a_stream_that_splits_by_worker_is_split_once(split):
    mix = mix_of(Stream(ByWorker(), split=split), steps_per_epoch=8)

    assert sorted(flat(DataLoader(mix, batch_size=None, num_workers=2))) == list(range(24))


def test_a_stream_that_splits_itself_keeps_its_share_when_lanes_change_workers():
    def make():
        return Loader(mix_of(Stream(ByWorker(), split=False)), num_workers=2)

    with make() as loader, make() as resumed:
        before = take(loader, 3)
        resumed.load_state_dict(loader.state_dict())
        after = take(resumed, 5)
        assert after == take(loader, 5)
    assert sorted(flat(before + after)) == list(range(24))


def test_a_stream_with_fewer_items_than_lanes_starves_none():
    items = flat(take(Loader(mix_of(Stream(range(2), split=True), 1, lanes=5)), 50))

    assert Counter(items) == {0: 25, 1: 25}


def test_a_bare_iterable_works_in_one_lane_and_is_refused_in_more():
    assert flat(take(Loader(mix_of(ByWorker())), 8)) == list(range(24))
    choices = r"Stream\(source, split=True\).*Stream\(source, split=False\)"
    with pytest.raises(ConfigError, match=choices):
        Loader(mix_of(ByWorker()), num_workers=2)
    with pytest.raises(ConfigError, match=choices):
        mix_of(shuffled_numbers, rank=0, world_size=2)
    batches = iter(DataLoader(mix_of(ByWorker()), batch_size=None, num_workers=2))
    with pytest.raises(ConfigError, match=choices):
        next(batches)
    batches._shutdown_workers()  # left to the garbage collector, torch waits seconds for each


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize(
    "source",
    [
        Stream(shuffled_numbers, split=True),
        Stream(lambda: (random.random() for _ in range(11)), split=True).map(lambda item: (item, random.random())),
        Stream(count, split=True).select(lambda number: number % 4),
        Stream(Resumable(11), split=True),
        Stream(lambda: Resumable(11), split=True).select(lambda number: number % 4),
        Stream(Unstorable(11), split=True),
    ],
    ids=["shuffled", "random", "endless", "stateful", "made stateful", "unstorable state"],
)
@pytest.mark.filterwarnings("error")
def test_streams_resume_at_every_step(source, lanes):
    assert_resumes_at_every_step(lambda: Loader(mix_of(source, lanes=lanes)), 9)


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "split"), [(1, False), (2, True)])
@pytest.mark.parametrize("source", [lambda: map(document, range(9)), Resumable(9, document)], ids=["replay", "state"])
def test_packed_streams_resume_at_every_step(source, lanes, split):
    packed = Stream(source, split=split).pack_tokens(3, field="tokens")

    assert_resumes_at_every_step(
        lambda: Loader(mix_of(packed, 1, lanes=lanes)), 14, lambda batch: batch[0]["tokens"].tolist()
    )


def test_a_state_dict_saves_the_replay():
    loader, resumed = (Loader(mix_of(Stream(Resumable(10**6), split=True), 1000)) for _ in range(2))
    take(loader, 10)
    resumed.load_state_dict(stored(loader.state_dict()))
    Resumable.made = 0

    assert take(resumed, 1) == [list(range(10_000, 11_000))]
    assert Resumable.made < 1100


def test_a_state_dict_that_would_lose_items_gives_way_to_a_replay():
    with pytest.warns(UserWarning, match="state_dict does not go on where it stood.*replayed"):
        assert_resumes_at_every_step(lambda: Loader(mix_of(Stream(ReadingAhead(11), split=True))), 5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Resumable, Unstorable])
@pytest.mark.parametrize("world_sizes", [(1, 3, 2), (3, 1, 4), (2, 5, 3), (4, 2, 4)])
def test_split_true_goes_on_over_other_ranks_with_no_item_repeated_or_skipped(kind, world_sizes):
    class WithPass(kind):
        def set_epoch(self, epoch):
            self.make = lambda number: (epoch, number)

    def make(**ranks):
        return mix_of(Stream(WithPass(180), split=True), 2, **ranks)

    items, states = [], None
    for world_size, steps in zip(world_sizes, (5, 3, 60), strict=True):
        batches, states = run_ranks(make, world_size, steps, state=states)
        items += flat(batches)

    assert len(set(items)) == len(items)
    assert sorted(number for epoch, number in items if epoch == 0) == list(range(180))


@pytest.mark.parametrize("workers", [0, 2], ids=["fewer lanes", "as many lanes"])
def test_split_false_cannot_move_to_other_ranks(workers):
    def make(**ranks):
        return mix_of(Stream(ByWorker(), split=False), **ranks)

    _, states = run_ranks(make, 2, 1)

    with pytest.raises(StateError, match="splits itself, so it cannot move"):
        Loader(make(), num_workers=workers).load_state_dict(states)


@pytest.mark.parametrize("make", [int, float, torch.tensor, lambda number: {"x": np.array([number])}])
def test_an_order_that_does_not_repeat_is_not_dealt_out(make):
    unseeded = Stream(lambda: map(make, np.random.default_rng().permutation(1000)), split=True)

    with pytest.raises(SampleError, match="s: it gives another order each time"):
        take(Loader(mix_of(unseeded, lanes=2)), 1)


def test_replaying_an_order_that_does_not_repeat_is_refused():
    mix = mix_of(Stream(lambda: np.random.default_rng().permutation(1000).tolist(), split=False))
    loader, resumed = Loader(mix), Loader(mix)
    take(loader, 1)
    resumed.load_state_dict(loader.state_dict())

    with pytest.raises(StateError, match=r"another order.*on_change"):
        take(resumed, 1)


def test_tuples_and_tensors_are_stacked():
    pairs = Stream(lambda: ((torch.full((2,), number), number) for number in range(5)), split=True)
    tensors = Stream(torch.arange(8).reshape(4, 2), split=True)
    batch = next(iter(Mix([pairs, tensors], [2, 1], steps_per_epoch=1, by_source=True)))

    assert [part.tolist() for part in batch["0"]] == [[[0, 0], [1, 1]], [0, 1]]
    assert batch["1"].tolist() == [[0, 1]]


def test_the_streams_own_dicts_are_left_alone():
    items = [{"n": 0}]

    assert take(Loader(mix_of(Stream(items, split=True), 1)), 1) == [[{"n": 0, "__source__": "s"}]]
    assert items == [{"n": 0}]


def used_up():
    once = iter(range(2))
    return Stream(lambda: once, split=True)


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        (Stream([], split=True), SampleError, "s: the stream gave lane 0 no item in pass 0"),
        (used_up(), SampleError, "no item in pass 1. It must start afresh"),
        (Stream(lambda: 7, split=True), ConfigError, "s: its function must return an iterable"),
        (Stream(lambda: (1 / n for n in (2, 1, 0)), split=True), SampleError, "s: .*after 2 item.*ZeroDivisionError"),
        (Stream(range(5), split=True).select(lambda item: False), SampleError, "s: all of its 5 samples were filtered"),
        (Stream(range(5), split=False).select(lambda item: False), SampleError, "s: all of lane 0's items were filter"),
    ],
)
def test_a_stream_that_cannot_fill_its_count_says_why(source, error, words):
    with pytest.raises(error, match=words):
        take(Loader(mix_of(source)), 2)


def test_a_worker_whose_own_share_is_all_filtered_out_does_not_spin():
    even = Stream(ByWorker(), split=False).select(lambda number: number % 2 == 0)

    with pytest.raises(SampleError, match="all of lane 1's items"), Loader(mix_of(even), num_workers=2) as loader:
        take(loader, 2)


def test_a_row_may_take_many_passes_to_fill():
    packed = Stream([{"tokens": [5]}], split=False).pack_tokens(40, field="tokens")

    assert take(Loader(mix_of(packed, 1)), 1)[0][0]["tokens"].tolist() == [5] * 40


@pytest.mark.parametrize(
    ("source", "split", "words"),
    [
        (shuffled_numbers(), True, "can be read only once"),
        ("train.txt", True, "but got a str"),
        ({"train": []}, True, "but got a dict"),
        (range(3), "yes", "split must be True or False"),
    ],
)
def test_what_is_no_stream_is_refused_at_once(source, split, words):
    with pytest.raises(ConfigError, match=words):
        Stream(source, split=split)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["spawn", "forkserver"])
def test_local_functions_give_the_same_batches_under_every_start_method(start):
    mix = mix_of(Stream(lambda: (random.random() for _ in range(9)), split=True).map(lambda item: -item))

    with Loader(mix, num_workers=2, multiprocessing_context=start) as fresh, Loader(mix, num_workers=2) as forked:
        assert take(fresh, 8) == take(forked, 8)
