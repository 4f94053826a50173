"""A pool of the default size stays within its part of `buffer`, whatever its items are like."""

import dataclasses
import io
import weakref
from collections import deque

import numpy as np
import pytest

from streammix import Loader, Mix, Stream
from streammix.stages.item_memory import memory_of
from tests.support.runs import assert_resumes_at_every_step, take

LARGE = 100_000


@dataclasses.dataclass
class Clip:
    frames: np.ndarray


@dataclasses.dataclass(slots=True)
class SlottedClip:
    frames: np.ndarray


SIZES = {
    "even": lambda number: LARGE,
    "a few are large": lambda number: 10 if number % 100 != 50 else LARGE,
    "large ones follow small ones": lambda number: 10 if number < 300 else LARGE,
}


def sorted_clips(size, made=lambda frames: frames):
    def clip(number):
        return {"number": number, "clip": Clip(made(np.empty(size(number), np.uint8)))}

    source = Stream(range(2000), split=True).map(clip).sort_by(lambda sample: sample["number"] * 7 % 100)
    return Loader(Mix([source], [4], steps_per_epoch=500, buffer="1MB", collate_fn=list))


@pytest.mark.parametrize("sizes", SIZES)
def test_it_holds_its_budget_and_a_few_items_more(sizes):
    alive = []
    most = 0

    def watched(frames):
        nonlocal most
        if frames.size == LARGE:
            alive[:] = [one for one in alive if one() is not None] + [weakref.ref(frames)]
            most = max(most, len(alive))
        return frames

    batches = iter(sorted_clips(SIZES[sizes], watched))
    for _ in range(400):
        next(batches)
    within_budget, in_batches, read_at_once = 5, 8, 32 if "follow" in sizes else 0
    assert 0 < most <= within_budget + in_batches + read_at_once


def test_it_resumes_exactly_though_its_size_varies():
    def numbers(batch):
        return [sample["number"] for sample in batch]

    def make():
        return sorted_clips(lambda number: 10 if number % 5 else LARGE)

    assert len({number for batch in take(make(), 12) for number in numbers(batch)}) == 48
    assert_resumes_at_every_step(make, 12, numbers)


@pytest.mark.parametrize(
    "holder", [Clip, SlottedClip, lambda frames: deque([frames]), io.BytesIO, lambda frames: [{"a": [Clip(frames)]}]]
)
def test_an_object_weighs_what_it_holds(holder):
    assert LARGE < memory_of({"value": holder(np.zeros(LARGE, np.uint8))}) < 1.1 * LARGE


def test_an_object_that_holds_itself_can_be_weighed():
    clip = Clip(np.zeros(1))
    clip.frames = clip
    assert memory_of(clip) < 10_000
