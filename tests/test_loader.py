import gc
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from streammix import Loader, Mix, Shards
from streammix.errors import ConfigError, SampleError
from streammix.runtime.run import BatchMessage
from streammix.runtime.workers import Delivery
from tests.support.runs import keys_of, take
from tests.support.shards import write_source


@pytest.fixture
def shards(tmp_path):
    write_source(tmp_path, [30, 30], name="a")
    return Shards(tmp_path)


def test_epochs_follow_on_without_loss_and_reset_rewinds(shards):
    loader = Loader(Mix([shards], [7], collate_fn=list))
    first, second = list(loader), list(loader)
    assert len(first) == len(second) == len(loader) == 8
    assert len(set(keys_of(first + second)[:60])) == 60
    loader.reset()
    assert list(loader) == first


def test_close_keeps_the_position_and_a_break_loses_nothing(shards):
    mix = Mix([shards], [7], collate_fn=list)
    loader, batches = Loader(mix, num_workers=2), []
    for number in range(5):
        batches.append(next(iter(loader)))
        if number == 2:
            loader.close()
    assert batches == take(Loader(mix, num_workers=2), 5)


@pytest.mark.slow
@pytest.mark.parametrize("plain", [False, True])
def test_a_hundred_broken_loops_leave_nothing_behind(shards, plain):
    def held():
        gc.collect()
        process = psutil.Process()
        return threading.active_count(), len(process.children()), process.num_fds(), len(gc.get_objects()) // 5000

    mix = Mix([shards], [7], buffer="100kB")
    loader = DataLoader(mix, batch_size=None) if plain else Loader(mix, num_workers=2)
    next(iter(loader))
    before = held()
    for _ in range(100):
        for _ in loader:
            break
    for _ in range(100):  # threads end on their own time
        if all(now <= then + slack for now, then, slack in zip(held(), before, (0, 0, 0, 1), strict=True)):
            break
        time.sleep(0.1)
    else:
        pytest.fail(f"grew from {before} to {held()}")


def test_stats_sum_over_workers(tmp_path):
    write_source(tmp_path, [20], name="a")
    source = Shards(tmp_path, on_error="skip").map(lambda sample: 1 / int(sample["__key__"][-2:]))
    with Loader(Mix({"a": source, "b": range(100)}, [5, 2]), num_workers=2) as loader:
        take(loader, 6)
        loader.close()
        take(loader, 6)
        stats = loader.stats()
    assert (stats["a/samples"], stats["b/samples"], stats["a/passes"], stats["b/passes"]) == (60, 24, 4, 1)
    assert stats["a/skipped"] in (3, 4)
    assert stats["a/bytes"] > 60_000 > stats["a/retries"] == stats["b/bytes"] == 0
    assert stats["wait_seconds"] > 0


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_keeps_its_type_and_message_and_the_state_stays_good(shards, workers):
    def fail(sample):
        return sample if sample["__key__"] != "a-001-00007" else 1 / 0

    loader, batches = Loader(Mix({"a": shards.map(fail)}, [2], collate_fn=list), num_workers=workers), []
    with pytest.raises(SampleError, match=r"^a: map failed on sample a-001-00007 of .*001\.tar") as caught:
        batches.extend(loader)
    assert "ZeroDivisionError" in repr(caught.value.__cause__)
    mended = Loader(Mix({"a": shards}, [2], collate_fn=list), num_workers=workers)
    mended.load_state_dict(loader.state_dict())
    assert len(set(keys_of(batches + list(mended)))) == 60


@pytest.mark.parametrize("kind", [Loader, lambda mix, **options: DataLoader(mix, batch_size=None, **options)])
def test_a_batch_that_cannot_be_pickled_fails_instead_of_hanging(shards, kind):
    batches = iter(kind(Mix([shards.map(lambda sample: threading.Lock())], [2]), num_workers=1))
    with pytest.raises(SampleError, match="cannot be sent from its worker"):
        next(batches)
    if kind is not Loader:
        batches._shutdown_workers()


def test_large_and_small_batches_arrive_whole_through_reused_memory():
    items = [
        {"data": bytes([number]) * (number * 37_000 % 300_000), "x": torch.full((3,), number)} for number in range(40)
    ]
    with Loader(Mix([items], [2]), num_workers=2, prefetch_factor=4) as loader:
        batches = take(loader, 60)
    for batch in batches:
        assert batch["data"] == [items[number]["data"] for number in batch["x"][:, 0]]


@pytest.mark.slow
def test_closing_frees_the_workers_shared_memory_while_another_loader_goes_on(shards):
    def mapped():
        return sum("streammix-batch" in region.path for region in psutil.Process().memory_maps(grouped=False))

    gc.collect()  # a loader that an earlier test left would unmap when it is collected
    mix = Mix([shards], [7], collate_fn=list)
    with Loader(mix, num_workers=1) as training:
        keys = keys_of(take(training, 3))
        with Loader(mix, num_workers=1) as validation:
            expected = keys_of(take(validation, 6))
        assert keys + keys_of(take(training, 3)) == expected
        assert mapped()
    assert not mapped()


def test_starting_workers_leaves_the_trainers_generator_alone(shards):
    before = torch.get_rng_state()
    take(Loader(Mix([shards], [2]), num_workers=1), 1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 8}, "no batch_size"),
        ({"shuffle": True}, "no shuffle"),
        ({"in_order": False}, "no in_order"),
        ({"collate_fn": list}, "pass it to the mix"),
        ({"num_workers": 3}, "multiple of 3"),
        ({"num_worker": 3}, "num_worker"),
    ],
)
def test_options_that_would_break_the_mix_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Loader(Mix([range(9)], [2], lanes=4), **options)


def test_an_epoch_that_met_an_error_goes_on_where_it_stood(shards):
    failures = [3]

    def fail_once(sample):
        failures[0] -= 1
        return sample if failures[0] else 1 / 0

    batches = iter(Mix([shards.map(fail_once)], [2], collate_fn=list))
    first = next(batches)
    with pytest.raises(SampleError):
        next(batches)
    assert [first, *batches] == list(Mix([shards], [2], collate_fn=list))


def test_torchs_pinning_reaches_the_tensors_of_a_batch(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)  # the real one needs a GPU
    delivery = pin_memory(Delivery(BatchMessage({"x": torch.ones(2), "key": ["a"]}, 0, 0, None, {})))
    assert (delivery.message.batch["x"].tolist(), delivery.message.batch["key"]) == ([-1, -1], ["a"])
