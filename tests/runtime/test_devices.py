"""No GPU is needed: "meta" is a device like any other, and a stand-in records what is asked of streams."""

from collections import namedtuple
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from streammix import Loader, Mix
from streammix.errors import ConfigError, SampleError
from streammix.runtime import devices
from tests.support.runs import assert_resumes_at_every_step, take

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    pixels: torch.Tensor
    name: str


class Graph:
    def to(self, device):
        return f"a graph on {device}"


def numbers(**options):
    """A list of strings stays on the CPU, and tells which samples a batch has."""
    return Mix([[{"name": str(n), "number": n} for n in range(10)]], [3], **options)


def test_tensors_arrive_in_whatever_holds_them():
    def collate(samples):
        one = torch.tensor(samples)
        return {"a": [one, (one, "text")], "pair": Pair(one, b"raw"), "record": Record(one, "x"), "graph": Graph()}

    (batch,) = take(Loader(Mix([range(4)], [4], collate_fn=collate), device="meta"), 1)
    assert all(one.is_meta for one in (batch["a"][0], batch["a"][1][0], batch["pair"].left, batch["record"].pixels))
    assert (batch["a"][1][1], batch["pair"].right, batch["record"].name) == ("text", b"raw", "x")
    assert batch["graph"] == "a graph on meta"


@pytest.mark.parametrize("options", [{"steps_per_epoch": 3}, {"until": "once"}, {"until": "once", "pad": False}])
def test_the_state_stands_at_what_the_trainer_received(options):
    with Loader(numbers(**options), device="meta") as moved, Loader(numbers(**options)) as plain:
        for _ in range(2):
            for one, other in zip(moved, plain, strict=True):
                assert (one["name"], one["number"].is_meta) == (other["name"], True)
                assert (moved.state_dict(), moved.origins()) == (plain.state_dict(), plain.origins())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes(workers):
    def loader():
        return Loader(numbers(steps_per_epoch=3), device="meta", num_workers=workers)

    assert_resumes_at_every_step(loader, 2 if workers else 5, lambda batch: batch["name"])


def test_an_error_waits_for_its_own_batch():
    calls = []

    def third_fails(samples):
        calls.append(samples)
        return torch.tensor(1 / (len(calls) != 3))

    loader = Loader(Mix([range(40)], [4], collate_fn=third_fails), device="meta")
    batches = iter(loader)
    next(batches), next(batches)
    assert len(calls) >= 3
    with pytest.raises(SampleError):
        next(batches)
    assert loader.state_dict()["step"] == 2


def test_the_next_copy_is_begun_on_a_side_stream_and_only_its_own_is_awaited(monkeypatch):
    log, events = [], iter(range(9))
    side = SimpleNamespace(device="meta", record_event=lambda: next(events))
    main = SimpleNamespace(wait_event=lambda event: log.append(f"wait for {event}"))

    @contextmanager
    def on(stream):
        log.append("side(" if stream is side else "")
        yield
        log.append(")")

    module = SimpleNamespace(Stream=lambda _: side, stream=on, current_stream=lambda _: main, device=nullcontext)
    monkeypatch.setattr(devices, "_WITH_STREAMS", ("meta",))
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch.Tensor, "to", lambda one, _, non_blocking: log.append(f"copy {non_blocking}") or one)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: log.append(f"keep {stream is main}"))
    with pytest.warns(UserWarning, match="pin_memory") if not torch.accelerator.is_available() else nullcontext():
        take(Loader(numbers(), device="meta"), 2)
    copy = ["side(", "copy True", ")"]
    assert log == [*copy, *copy, "wait for 0", "keep True", *copy, "wait for 1", "keep True"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_arrive_whole_on_a_gpu():
    mix = Mix([[torch.full((1 << 20,), n) for n in range(40)]], [4])
    with Loader(mix, device="cuda", num_workers=2) as moved, Loader(mix, num_workers=2) as plain:
        assert all(one.is_cuda and one.cpu().equal(other) for one, other in zip(moved, plain, strict=True))


def test_a_device_that_is_absent_or_idle_is_pointed_out():
    for device, message in ("gpu", "must be one such as"), ("cuda:99", "torch finds"), (1.5, "must be one such as"):
        with pytest.raises(ConfigError, match=message):
            Loader(numbers(), device=device)
    with pytest.warns(UserWarning, match="had no effect"):
        take(Loader(numbers(collate_fn=list), device="meta"), 1)
    assert take(Loader(numbers(), device="cpu"), 1)[0]["number"].is_cpu
