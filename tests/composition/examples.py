"""Chains that are too rare among the random ones to be left to chance."""

from tests.composition.cases import Case, Job, Start, Topology
from tests.composition.pipelines import Pipeline


def example(pipeline, batching, *jobs):
    return Case({"a": pipeline, "b": Pipeline("uncounted tars")}, batching, list(jobs))


def job(ranks, lanes, *starts):
    return Job(Topology(ranks, 0, lanes), weight=0.4, live_weights=False, served=False, starts=starts)


EXAMPLES = {
    # The pool's seed rests on what the change left over, which a state with every lane forgets once it is served.
    "a pool after a change": example(
        Pipeline("counted tars", ending="shuffle"),
        "counts",
        job(2, None, Start("all", 1), Start("own", 1)),
        job(1, None, Start("all", 8), Start("own", 3)),
    ),
    "images that stay beside their tokens on other ranks": example(
        Pipeline("counted Parquet", ending="documents with images"),
        "counts",
        job(2, None, Start("all", 2), Start("own", 1)),
        job(3, None, Start("all", 1), Start("all", 2)),
    ),
    "clips among stills on other ranks": Case(
        {"a": Pipeline("counted tars", ("clips",)), "b": Pipeline("uncounted tars", ("stills",))},
        "counts",
        [job(2, None, Start("all", 2), Start("own", 1)), job(3, None, Start("all", 1), Start("all", 1))],
    ),
    "compressed shards that are shared by their bytes": example(
        Pipeline("uncounted shares of tars"),
        "counts",
        job(2, None, Start("all", 1), Start("own", 1)),
        job(3, None, Start("all", 1), Start("all", 2)),
    ),
    # Where a lane ends early, the ranks stand at different steps.
    "an unpadded pass from all states": example(
        Pipeline("uncounted compressed tars"),
        "once, unpadded",
        job(3, 6, Start("all", 2), Start("all", None)),
    ),
}
