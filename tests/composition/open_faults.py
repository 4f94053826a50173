"""Kinds of job in which a restart is known to give other batches than an unbroken run, at some steps.

Random jobs of such a kind are spared that one comparison, and must still repeat and skip nothing. The example of each
kind is a strict xfail, so a mended fault has to leave this table, which turns the comparison on.
"""

from collections.abc import Callable
from typing import NamedTuple

from tests.composition.cases import Case, Job, Start, Topology
from tests.composition.pipelines import ENDINGS, Pipeline


class Fault(NamedTuple):
    applies: Callable  # of a case and one of its jobs
    example: Case


def has_a_pool_after_a_change(case, job):
    """The pool's seed rests on what the change left over. A state that has every lane drops that once it is served."""
    is_first_job = job is case.jobs[0]
    has_every_lane = job.topology.ranks == 1
    return ENDINGS[case.pipelines["a"].ending].pooled and has_every_lane and not is_first_job


def restarts_unpadded_from_all_states(case, job):
    """Where a lane ends early, ranks stand at different steps. Their states together give another order."""
    from_all_states = any(start.loads == "all" for start in job.starts[1:])
    return case.batching == "once, unpadded" and job.topology.ranks > 1 and from_all_states


def example(pipeline, batching, *jobs):
    return Case({"a": pipeline, "b": Pipeline("uncounted tars")}, batching, list(jobs))


def job(ranks, lanes, *starts):
    return Job(Topology(ranks, 0, lanes), weight=0.4, live_weights=False, served=False, starts=starts)


OPEN_FAULTS = {
    "a pool after a change": Fault(
        has_a_pool_after_a_change,
        example(
            Pipeline("counted tars", ending="shuffle"),
            "counts",
            job(2, None, Start("all", 1), Start("own", 1)),
            job(1, None, Start("all", 8), Start("own", 3)),
        ),
    ),
    "an unpadded pass from all states": Fault(
        restarts_unpadded_from_all_states,
        example(
            Pipeline("uncounted compressed tars"),
            "once, unpadded",
            job(3, 6, Start("all", 2), Start("all", None)),
        ),
    ),
}
