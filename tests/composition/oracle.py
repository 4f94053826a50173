"""Decide from the samples alone whether anything was repeated or skipped.

What each pass holds comes from a run with one lane, no stages and no resume, and from the stages' models.
"""

from collections import Counter
from itertools import chain

from streammix import Loader, Mix
from tests.composition.pipelines import ENDINGS, KEYS, SOURCES, numbered, numbers_in

MOST_PASSES = 300


class Passes:
    """The numbers that each pass over a pipeline must give. Passes are read as they are asked for."""

    def __init__(self, name, pipeline, data, keys=KEYS):
        self._keys = keys
        source = pipeline.numbered_source(data)
        mix = Mix({name: source}, [len(keys)], steps_per_epoch=MOST_PASSES, collate_fn=list)
        self._loader = Loader(mix)
        self._batches = iter(self._loader)  # a batch is a pass
        self._model = pipeline.model
        self._passes = []
        self._pass_of = {}

    def close(self):
        self._loader.close()

    def numbers(self, index):
        while len(self._passes) <= index:
            self._read_a_pass()
        return self._passes[index]

    def index_of(self, number):
        while number not in self._pass_of:
            assert len(self._passes) < MOST_PASSES, f"{number} is in no pass"
            self._read_a_pass()
        return self._pass_of[number]

    def _read_a_pass(self):
        samples = next(self._batches)
        assert sorted(sample["n"] % 1000 for sample in samples) == [
            numbered({"__key__": key})["n"] for key in self._keys
        ]
        numbers = self._model([sample["n"] for sample in samples])
        self._pass_of |= dict.fromkeys(numbers, len(self._passes))
        self._passes.append(numbers)


def assert_one_whole_pass(passes, samples):
    unpadded = [sample for sample in samples if not sample.get("__pad__")]
    assert Counter(numbers_in(unpadded)) == Counter(passes.numbers(0))


def assert_nothing_repeated_or_skipped(pipeline, passes, samples, later_samples):
    """`samples` leave some passes open. `later_samples` must complete those, with nothing that has come before."""
    later = chain.from_iterable(numbers_in([sample]) for sample in later_samples)
    if SOURCES[pipeline.source].map_style:
        assert_counts_even_out(passes, numbers_in(samples), later)
    else:
        assert_each_number_comes_once(passes, numbers_in(samples), later, ENDINGS[pipeline.ending].overlap)


def assert_each_number_comes_once(passes, numbers, later, overlap):
    assert [number for number, times in Counter(numbers).items() if times > 1] == [], "repeated"

    # A pool may already have held samples of the pass after the newest that was served.
    last_pass = max(map(passes.index_of, numbers), default=0) + 1
    seen = set(numbers)
    missing = {number for index in range(last_pass + 1) for number in passes.numbers(index)} - seen
    while missing:
        number = next(later)
        assert number not in seen, f"repeated in pass {passes.index_of(number)}"
        is_too_early = passes.index_of(number) > last_pass + overlap
        assert not is_too_early, f"skipped in the passes {sorted(map(passes.index_of, missing))}"
        seen.add(number)
        missing.discard(number)


def assert_counts_even_out(passes, numbers, later):
    """For a source whose numbers are the same in every pass: there comes a moment when all came equally often."""
    times = Counter(dict.fromkeys(passes.numbers(0), 0))
    times.update(numbers)
    most = 2 * max(times.values()) + 2
    while len(set(times.values())) > 1:
        times[next(later)] += 1
        assert max(times.values()) <= most, f"repeated or skipped: {times}"
    assert times.keys() == set(passes.numbers(0))
