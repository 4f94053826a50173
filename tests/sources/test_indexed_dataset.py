"""Any map-style dataset as a source with stages."""

import errno
import random
import socket
from collections import Counter
from itertools import islice
from urllib.error import URLError

import numpy as np
import pyarrow
import pytest
import torch
from torch.utils.data import DataLoader

from streammix import Indexed, IndexedShards, Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError, StorageError

ROWS = [{"n": n} for n in range(30)]


class Numbers:
    def __init__(self, item=lambda n: {"n": n}):
        self.item = item

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return self.item(index)


class Batched(Numbers):
    calls = 0

    def __getitems__(self, indices):
        self.calls += 1
        return [self.item(index) for index in indices]


def numbers(samples):
    return [sample["n"] for sample in samples]


def loader_of(source, count=5, **options):
    return Loader(Mix({"a": source}, [count], steps_per_epoch=100, collate_fn=list, **options))


def test_alone_it_gives_each_item_once_in_a_new_order_each_time():
    source = Indexed(ROWS)
    first, second = numbers(source), numbers(source)
    assert sorted(first) == sorted(second) == list(range(30))
    assert sorted(first) != first != second
    assert list(Indexed(ROWS, shuffle=False)) == ROWS


def test_ranks_and_workers_share_a_pass():
    ranks = [DataLoader(Indexed(ROWS, rank=rank, world_size=2), None, num_workers=2) for rank in range(2)]
    assert sorted(numbers(ranks[0]) + numbers(ranks[1])) == list(range(30))


def test_without_stages_it_gives_the_batches_of_the_bare_dataset():
    assert list(islice(loader_of(Indexed(Numbers())), 9)) == list(islice(loader_of(Numbers()), 9))


def test_a_stage_does_not_change_the_datasets_own_dicts():
    list(Indexed(ROWS).map(lambda row: row.update(n=0) or row))
    assert numbers(ROWS) == list(range(30))


def test_a_stage_that_changes_an_item_in_place_finds_it_unchanged_in_the_next_pass():
    def spoil(row):
        row["turns"][0]["text"] += "!"
        row["ids"].append(0)
        for array in row["arrays"]:
            array += 1
        return row["turns"][0]["text"], row["ids"], [array.item() for array in row["arrays"]]

    chats = Indexed([{"turns": [{"text": "hi"}], "ids": [7], "arrays": (np.zeros(1), torch.zeros(1))}]).map(spoil)
    assert list(chats) == list(chats) == [("hi!", [7, 0], [1, 1])]
    rows = Indexed(torch.zeros(1, 1)).map(lambda row: row.add_(1).item())
    assert list(rows) == list(rows) == [1]


def test_what_a_filter_rejects_is_replaced_beside_shards():
    shards = Shards("shards/printed").map(lambda sample: {"n": -1})
    mix = Mix([Indexed(Numbers()).select(lambda row: row["n"] % 3 == 0), shards], [5, 2], steps_per_epoch=4)
    times = Counter(n for batch in Loader(mix) for n in batch["n"].tolist())
    assert times == dict.fromkeys(range(0, 30, 3), 2) | {-1: 8}


def test_other_items_than_dicts_stay_as_they_are_until_a_map():
    pairs = Indexed(torch.utils.data.TensorDataset(torch.arange(4), torch.ones(4)), shuffle=False)
    assert [type(pair) for pair in pairs] == [tuple] * 4
    with pytest.raises(SampleError, match=r"is a tuple, which has no field names; .*make dicts in a map"):
        list(pairs.rename(n="x"))
    assert numbers(pairs.map(lambda pair: {"x": int(pair[0])}).rename(n="x")) == [0, 1, 2, 3]


def test_a_table_gives_its_rows_and_not_its_columns():
    import pandas

    table = pyarrow.concat_tables([pyarrow.Table.from_pylist(ROWS[:7]), pyarrow.Table.from_pylist(ROWS[7:])])
    frame = pandas.DataFrame(ROWS, index=range(29, -1, -1))
    assert list(Indexed(table, shuffle=False)) == list(Indexed(frame, shuffle=False)) == ROWS
    assert list(Indexed(frame["n"], shuffle=False)) == list(range(30))


def test_it_reads_a_batch_in_one_call_where_the_dataset_offers_that():
    dataset = Batched()
    assert len(list(Indexed(dataset))) == 30
    assert dataset.calls == 1


@pytest.mark.parametrize("kind", [Numbers, Batched])
def test_an_items_own_draws_repeat_after_a_resume_in_a_pool_and_leave_the_trainers_alone(kind):
    def source():
        noisy = kind(lambda n: {"n": n, "noise": (random.random(), torch.rand(1).item()) if n % 2 else None})
        return Indexed(noisy).flat_map(lambda row: [row] * 2).shuffle(16)

    state_before = random.getstate()
    loader = loader_of(source())
    batches = iter(loader)
    early = list(islice(batches, 3))
    resumed = loader_of(source())
    resumed.load_state_dict(loader.state_dict())
    later = list(islice(batches, 30))
    assert list(islice(resumed, 30)) == later
    assert random.getstate() == state_before
    draws = Counter(row["noise"] for batch in early + later for row in batch if row["noise"])
    assert max(draws.values()) == 2  # so each pass draws anew


@pytest.mark.parametrize("kind", [Numbers, Batched])
def test_an_item_that_fails_is_named_or_skipped_alone(kind):
    dataset = kind(lambda n: None if n == 9 else {"n": n, "ratio": 1 / (n - 7)})
    with pytest.raises(SampleError, match=r'failed on sample 7 \(ZeroDivisionError.*Indexed on_error="skip"') as raised:
        list(Indexed(dataset, shuffle=False))
    assert raised.value.key == 7
    loader = loader_of(Indexed(dataset, on_error="skip"), 28)
    assert sorted(numbers(next(iter(loader)))) == sorted(set(range(30)) - {7, 9})


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("error", [ConnectionResetError(), socket.gaierror(), OSError(errno.ESTALE, "stale handle")])
def test_an_outage_of_the_datasets_storage_is_never_skipped(error, is_wrapped):
    def unreachable(index):
        try:
            raise error
        except OSError:
            if is_wrapped:
                raise URLError(error)  # noqa: B904 (as urllib does)
            raise

    with pytest.raises(StorageError, match="could not reach its data"):
        list(Indexed(Numbers(unreachable), on_error="skip"))


def test_it_gives_indexed_shards_the_stages_that_they_lack():
    sevens = Indexed(IndexedShards("shards/printed").decode()).select(lambda digit: digit["cls"] == 7)
    assert [digit["cls"] for digit in sevens] == [7] * 20


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ("rows.csv", "not a path"),
        ({"train": ROWS}, "one of its values"),
        (iter(ROWS), "use Stream"),
        (Stream(ROWS, split=True), "IterableDataset"),
    ],
)
def test_what_has_no_positions_is_refused(given, text):
    with pytest.raises(ConfigError, match=text):
        Indexed(given)


def test_a_mix_refuses_the_options_for_iterating_alone():
    with pytest.raises(ConfigError, match="seed="):
        loader_of(Indexed(ROWS, seed=1))


def test_splits_are_disjoint_and_complete_and_load_only_their_own_items():
    loaded = []
    source = Indexed(Numbers(lambda n: loaded.append(n) or {"n": n}))
    held_out = numbers(source.split(0, 0.3))
    assert held_out and sorted(loaded) == sorted(held_out)
    assert sorted(held_out + numbers(source.split(0.3, 1))) == list(range(30))
