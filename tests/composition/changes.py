"""Add, remove and replace the shards of a case's source "a" between its jobs, and say what must then be served.

The shards come from a library, in which each has samples of its own. A *copy* is one of them under some file name.
"""

import os
import random
from collections import Counter
from contextlib import ExitStack, closing
from itertools import count
from typing import NamedTuple

from tests.composition.batching import BATCHINGS
from tests.composition.cases import draw_case, draw_job
from tests.composition.oracle import MOST_PASSES, Passes
from tests.composition.pipelines import ENDINGS, SOURCES, keys_in

LIBRARY_SIZES = [13, 2, 10, 5, 17, 7, 21, 26, 30]
CHANGING_SOURCES = [
    *(
        f"{counted} {kind}"
        for counted in ("counted", "uncounted")
        for kind in ("tars", "compressed tars", "Parquet", "lines", "compressed lines", "lazy tars")
    ),
    "uncounted long samples",
    "counted long samples",
    "uncounted shares of tars",
    "joined tars",
    "joined rows",
]


class Copy(NamedTuple):
    name: int
    shard: int  # of the library


def draw_changing_case(seed):
    """A case of three or four jobs, and for each job the copies that are listed."""
    rng = random.Random(seed)
    cases = (draw_case(f"{seed} {attempt}") for attempt in count())
    case = next(case for case in cases if _can_change(case))
    a = case.pipelines["a"]._replace(source=CHANGING_SOURCES[seed % len(CHANGING_SOURCES)])
    case = case._replace(pipelines=case.pipelines | {"a": a}, jobs=[], on_change="continue")

    jobs = rng.choice([3, 3, 4])
    for number in range(jobs):
        job = draw_job(rng, case, is_last=number == jobs - 1)
        first, *later = job.starts
        case.jobs.append(job._replace(served=False, starts=(first._replace(loads="all"), *later)))

    listings = [[Copy(number, number) for number in range(3)]]
    unused = list(range(3, len(LIBRARY_SIZES)))
    while len(listings) < jobs:
        listings.append(_changed(rng, listings[-1], unused))
    return case, listings


def _can_change(case):
    return not (BATCHINGS[case.batching].equal_steps or SOURCES[case.pipelines["a"].source].map_style)


def _changed(rng, copies, unused):
    copies = list(copies)
    for change in rng.choices(["add", "remove", "replace"], k=rng.choice([0, 1, 1, 1, 2, 2])):
        place = rng.randrange(len(copies))
        if change == "add":
            shard = unused.pop(0)
            copies.append(Copy(shard, shard))
        elif change == "replace":
            copies[place] = Copy(copies[place].name, unused.pop(0))
        elif len(copies) > 2:
            del copies[place]
    return copies


def put_in_place(copies, library, folder):
    """Have these copies in each of the library's kinds of folder, and nothing else."""
    for kind in library.iterdir():
        (folder / kind.name).mkdir(parents=True, exist_ok=True)
        for path in (folder / kind.name).iterdir():
            path.unlink()
        for path in kind.iterdir():
            for copy in copies:
                if copy.shard == int(path.name[:3]):
                    os.link(path, folder / kind.name / f"{copy.name:03}{path.name[3:]}")
    return folder


class PassesOfCopies(ExitStack):
    """The numbers that each copy must give in each pass, from runs over that copy alone."""

    def __init__(self, pipeline, copies, library, scratch):
        super().__init__()
        self.of = {}
        for copy in copies:
            folder = put_in_place([copy], library, scratch / f"{copy.name}-{copy.shard}")
            keys = keys_in(copy.shard, LIBRARY_SIZES[copy.shard])
            self.of[copy] = self.enter_context(closing(Passes("a", pipeline, folder, keys)))
        self._places = {}
        self._passes_read = 0

    def place_of(self, number):
        """Its copy and its pass."""
        while number not in self._places:
            assert self._passes_read < MOST_PASSES, f"{number} is in no pass"
            for copy, passes in self.of.items():
                self._places |= dict.fromkeys(passes.numbers(self._passes_read), (copy, self._passes_read))
            self._passes_read += 1
        return self._places[number]


def assert_changes_were_followed(pipeline, passes, listings, numbers_by_job, later):
    """Nothing comes twice or from a copy that is gone, and each copy that is left gives whole passes.

    Args:
        later: the numbers that follow without end, or None after an until="once" pass.
    """
    numbers = [number for of_job in numbers_by_job for number in of_job]
    assert [number for number, times in Counter(numbers).items() if times > 1] == [], "repeated"

    newest_pass = 0
    due_from = {}  # the first pass that a copy must be in
    for job, (copies, of_job) in enumerate(zip(listings, numbers_by_job, strict=True)):
        # A pool may have opened any number of later passes.
        after_open_passes = MOST_PASSES if ENDINGS[pipeline.ending].pooled else newest_pass + 1
        for copy in copies:
            due_from.setdefault(copy, after_open_passes if job and later else 0)
        for copy, index in map(passes.place_of, of_job):
            assert copy in copies, f"{copy} was served in job {job}"
            due_from[copy] = min(due_from[copy], index)
            newest_pass = max(newest_pass, index)

    last_pass = newest_pass + 1 if later else 0
    due = [passes.of[copy].numbers(index) for copy in listings[-1] for index in range(due_from[copy], last_pass + 1)]
    seen = set(numbers)
    missing = {number for of_pass in due for number in of_pass} - seen
    while missing:
        assert later, f"skipped: {Counter(map(passes.place_of, missing))}"
        number = next(later)
        copy, index = passes.place_of(number)
        assert number not in seen, f"repeated in pass {index} of {copy}"
        assert copy in listings[-1]
        is_too_early = index > last_pass + ENDINGS[pipeline.ending].overlap
        assert not is_too_early, f"skipped: {Counter(map(passes.place_of, missing))}"
        seen.add(number)
        missing.discard(number)
