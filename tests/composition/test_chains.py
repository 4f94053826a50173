"""Random pipelines go through chains of resumes, and are held against a plain model.

After a resume that changes nothing, the batches are those of an unbroken run. After any other, nothing is repeated or
skipped. SEEDS=5000 has the slow suite look further.
"""

import os
from contextlib import closing
from pprint import pprint

import pytest

from tests.composition.batching import BATCHINGS
from tests.composition.cases import draw_case
from tests.composition.examples import EXAMPLES
from tests.composition.oracle import Passes, assert_nothing_repeated_or_skipped, assert_one_whole_pass
from tests.composition.running import build_sources, run_job, samples_after

pytestmark = pytest.mark.filterwarnings("ignore:The state lacks", "ignore:The mix has other")

QUICK_SEEDS = range(8)
SLOW_SEEDS = range(len(QUICK_SEEDS), int(os.environ.get("SEEDS", 200)))


def check_case(case, data):
    pprint(case._asdict(), width=120)  # shown if the case fails
    batching, sources = BATCHINGS[case.batching], build_sources(case, data)
    all_batches, states, weights_were_live = [], None, False

    for job in case.jobs:
        unbroken, restarted, states = run_job(case, sources, job, states)
        assert_same_batches(restarted, unbroken, job)

        weights_were_live = weights_were_live or job.live_weights
        for batches in restarted:
            assert all(batching.holds(batch, None if weights_were_live else job.weight) for batch in batches), job
            all_batches += batches
        if batching.equal_steps:
            assert len({len(batches) for batches in restarted}) == 1

    for name, pipeline in case.pipelines.items():
        samples = [sample for batch in all_batches for sample in batch[name]]
        with closing(Passes(name, pipeline, data)) as passes:
            if batching.once:
                assert_one_whole_pass(passes, samples)
                continue
            with closing(samples_after(states, case, sources, name)) as later_samples:
                assert_nothing_repeated_or_skipped(pipeline, passes, samples, later_samples)


def assert_same_batches(restarted, unbroken, job):
    for rank, (got, expected) in enumerate(zip(restarted, unbroken, strict=True)):
        for step in range(max(len(got), len(expected))):
            if got[step : step + 1] != expected[step : step + 1]:
                print("restarted:", got[step : step + 1], "unbroken:", expected[step : step + 1], sep="\n")
                raise AssertionError(f"rank {rank} has another batch at step {step} of {job}")


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])
def test_restarts_give_the_same_batches_and_changes_repeat_and_skip_nothing(data, seed):
    check_case(draw_case(seed), data)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_restart_gives_the_same_batches_with(data, name):
    check_case(EXAMPLES[name], data)
