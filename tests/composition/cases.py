"""Draw a case from a seed: two pipelines, a way to batch them, and a chain of jobs that go on from one another.

For example:

    job 1: 2 ranks of 2 workers   3 steps, restart, 1 step
    job 2: 1 rank, other weights  12 steps, restart, 0 steps, restart, 2 steps

Between jobs the ranks, workers, lanes or weights change. At a restart within a job nothing does.

A new thing that may change between jobs is a field of `Job`. `draw_job` draws it, and `make_mix` in running.py
applies it. changes.py has the shards change too.
"""

import random
from typing import NamedTuple

from tests.composition.batching import BATCHINGS
from tests.composition.pipelines import AFTER_AN_ENDING, FOR_MAP_STYLE, ONE_TO_ONE, SOURCES, STAGES, Pipeline


class Topology(NamedTuple):
    ranks: int
    workers: int
    lanes: int | None  # pinned, which gives a rank several lanes without the cost of processes


class Start(NamedTuple):
    """One life of a job's processes, from loading a checkpoint to saving one."""

    loads: str  # "all" ranks' states, each rank's "own", or on every rank that of the "first"
    steps: int | None  # None is to the end of an until="once" pass


class Job(NamedTuple):
    topology: Topology
    weight: float  # of the source "b"
    live_weights: bool  # it calls `set_weights` at most steps
    served: bool  # its restarted run gets its batches from the service
    starts: tuple[Start, ...]


class Case(NamedTuple):
    pipelines: dict[str, Pipeline]
    batching: str
    jobs: list[Job]
    on_change: str = "raise"


def draw_case(seed):
    rng = random.Random(seed)
    # These three come twice as often, since they take nearly every ending.
    name = rng.choice([*BATCHINGS, "counts", "weights", "once, unpadded"])
    batching = BATCHINGS[name]
    a = draw_pipeline(rng, batching)
    b = Pipeline("counted tars" if batching.equal_steps else "uncounted tars")
    if not batching.by_source:
        b = b._replace(ending=a.ending)

    case = Case({"a": a, "b": b}, name, [])
    jobs = 1 if batching.equal_steps else rng.choice([2, 2, 3])
    for number in range(jobs):
        case.jobs.append(draw_job(rng, case, is_last=number == jobs - 1))
    return case


def draw_pipeline(rng, batching):
    ending = rng.choice(batching.endings)
    sources, stages = list(SOURCES), list(STAGES)
    if ending != "none":
        sources = [name for name in sources if not SOURCES[name].map_style]
    if batching.equal_steps:
        sources = [name for name in sources if SOURCES[name].counted]
    source = rng.choice(sources)

    if SOURCES[source].map_style:
        stages = FOR_MAP_STYLE
    if batching.equal_steps:
        stages = ONE_TO_ONE
    before = rng.choices(stages, k=rng.choice([0, 1, 1, 2, 3]))
    afterwards = rng.choices(AFTER_AN_ENDING, k=rng.choice([0, 0, 0, 1]))
    return Pipeline(source, tuple(before), ending, tuple(afterwards))


def draw_topology(rng):
    ranks = rng.choice([1, 1, 1, 2, 2, 3])
    if rng.random() < 0.05:
        return Topology(min(ranks, 2), workers=2, lanes=None)
    return Topology(ranks, workers=0, lanes=rng.choice([None, None, 2 * ranks]))


def draw_job(rng, case, is_last):
    """The job that follows those that `case` has so far."""
    batching = BATCHINGS[case.batching]
    keeps_topology = bool(case.jobs) and rng.random() < 0.2
    topology = case.jobs[-1].topology if keeps_topology else draw_topology(rng)
    weight = rng.choice([0.002, 0.03, 0.4, 1])
    served = SOURCES[case.pipelines["a"].source].can_be_served and rng.random() < 0.08
    live_weights = not batching.once and not served and rng.random() < 0.25

    weights_were_live = live_weights or any(job.live_weights for job in case.jobs)
    restart_loads = ["own", "all"]
    if not (batching.running_totals or weights_were_live or served):
        restart_loads.append("first")

    first_loads = rng.choice(["own", "all"]) if keeps_topology else "all"
    # A late save comes when what the last change left over has been served.
    is_late_save = not batching.once and rng.random() < 0.2
    starts = [Start(first_loads, rng.randint(5, 12) if is_late_save else rng.randint(0, 3))]
    if rng.random() < 0.3:
        starts.append(Start(rng.choice(restart_loads), rng.randint(0, 1)))
    last_steps = None if batching.once and is_last else rng.randint(1, 3)
    starts.append(Start(rng.choice(restart_loads), last_steps))
    return Job(topology, weight, live_weights, served, tuple(starts))
