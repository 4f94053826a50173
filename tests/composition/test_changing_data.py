"""The chains of test_chains.py, with shards added, removed and replaced between the jobs.

SEEDS=5000 has the slow suite look further.
"""

import os
from contextlib import closing
from itertools import chain
from pprint import pprint

import pytest

from streammix import Loader
from streammix.errors import StateError
from tests.composition.batching import BATCHINGS
from tests.composition.changes import (
    LIBRARY_SIZES,
    PassesOfCopies,
    assert_changes_were_followed,
    draw_changing_case,
    put_in_place,
)
from tests.composition.pipelines import numbers_in, write_shards
from tests.composition.running import build_sources, make_mix, run_job, samples_after
from tests.composition.test_chains import assert_same_batches

pytestmark = pytest.mark.filterwarnings("ignore:The state lacks", "ignore:The mix has other")

QUICK_SEEDS = range(1)
SLOW_SEEDS = range(len(QUICK_SEEDS), int(os.environ.get("SEEDS", 17)))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    write_shards(folder, LIBRARY_SIZES)
    return folder


def refusal(case, sources, job, states):
    """What a load says that cannot be exact, if it does."""
    try:
        Loader(make_mix(case, sources, job, rank=0, world_size=job.topology.ranks)).load_state_dict(states)
    except StateError as error:
        return str(error)
    return None


def may_be_refused(pipeline, why):
    """The limits that docs/resume.md names."""
    if "rows that were packed" in why:
        return pipeline.ending == "shuffled rows"
    if "shared their rows out" in why:
        return pipeline.source in ("counted Parquet", "joined rows")
    return "shuffled with theirs" in why and pipeline.source.startswith(("uncounted", "joined tars"))


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])
def test_nothing_is_repeated_and_every_remaining_sample_comes(data, library, tmp_path, caplog, seed):
    case, listings = draw_changing_case(seed)
    pprint((case._asdict(), listings), width=120)  # shown if the case fails
    pipeline = case.pipelines["a"]

    def sources_on(copies):
        changing = build_sources(case, put_in_place(copies, library, tmp_path / "data"))
        return build_sources(case, data) | {"a": changing["a"]}

    states, numbers_by_job = None, []
    for number, job in enumerate(case.jobs):
        sources = sources_on(listings[number])
        why = states and refusal(case, sources, job, states)
        if why:
            print("refused:", why)
            assert may_be_refused(pipeline, why)
            listings[number:] = [listings[number - 1]] * len(listings[number:])  # as it advises
            sources = sources_on(listings[number])
        unbroken, restarted, states = run_job(case, sources, job, states)
        assert_same_batches(restarted, unbroken, job)
        numbers_by_job.append(numbers_in(sample for batch in chain(*restarted) for sample in batch["a"]))

    with (
        PassesOfCopies(pipeline, set(chain(*listings)), library, tmp_path) as passes,
        closing(samples_after(states, case, sources, "a")) as later_samples,
    ):
        later = chain.from_iterable(numbers_in([sample]) for sample in later_samples)
        if BATCHINGS[case.batching].once:
            later = None
        assert_changes_were_followed(pipeline, passes, listings, numbers_by_job, later)
    assert "is dropped" not in caplog.text
