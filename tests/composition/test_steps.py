"""The random pipelines of test_chains.py, with optimizer steps, skips, and padded passes of unknown length."""

import os
import random
from collections import Counter
from contextlib import closing
from pprint import pprint

import pytest

from streammix import Loader
from tests.composition.batching import BATCHINGS
from tests.composition.cases import Case, Job, Topology, draw_case, draw_pipeline
from tests.composition.oracle import Passes
from tests.composition.pipelines import Pipeline, numbers_in
from tests.composition.running import build_sources, by_source, make_mix
from tests.support.ranks import on_ranks
from tests.support.runs import run_ranks, stored, take

pytestmark = pytest.mark.filterwarnings("ignore:.*a map returned None")

SLOW_SEEDS = range(1, int(os.environ.get("SEEDS", 200)) // 50)
each_seed = pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])

OF_SIX_SAMPLES = ["counts", "weights", "schedule", "ramp", "one key", "one key in a source"]


def mixes(data, rng, batchings, lanes):
    """A case, and a function that makes its mix with further options."""
    name = rng.choice(batchings)
    a = draw_pipeline(rng, BATCHINGS[name])
    b = Pipeline("uncounted tars")
    if not BATCHINGS[name].by_source:
        b = b._replace(ending=a.ending)
    case = Case({"a": a, "b": b}, name, [])
    job = Job(Topology(1, 0, lanes), weight=rng.choice([0.4, 1]), live_weights=False, served=False, starts=())
    pprint(case._asdict(), width=120)  # shown if the case fails
    sources = build_sources(case, data)
    return case, lambda **options: make_mix(case, sources, job, **options)


@each_seed
def test_with_pinned_lanes_an_optimizer_step_has_the_same_batches_on_any_ranks(data, seed):
    rng = random.Random(seed)
    _, make = mixes(data, rng, OF_SIX_SAMPLES, lanes=4)

    def make_rank(**ranks):
        return make(global_batch_size=24, **ranks)

    batches, states = [], None
    for ranks in rng.sample([1, 2, 4], 3):
        more, states = run_ranks(make_rank, ranks, rng.randint(1, 3) * 4 // ranks, state=states)
        batches += more
    assert batches == take(Loader(make_rank()), len(batches))


@each_seed
def test_a_skip_leads_where_taking_the_batches_does(data, seed):
    rng = random.Random(seed)
    case = draw_case(seed)
    pprint(case._asdict(), width=120)
    job = case.jobs[0]
    mix = make_mix(case, build_sources(case, data), job, rank=0, world_size=job.topology.ranks)
    before, skipped = rng.randint(0, 2), rng.randint(1, 7)
    with Loader(mix) as unbroken, Loader(mix) as loader, Loader(mix) as resumed:
        expected = list(unbroken) if BATCHINGS[case.batching].once else take(unbroken, 15)
        for _ in zip(range(before), batches := iter(loader), strict=False):
            pass
        loader.skip(skipped)
        batches.close()
        resumed.load_state_dict(stored(loader.state_dict()))
        rest = list(resumed)
    assert rest == expected[before + skipped :][: len(rest)]
    assert rest or before + skipped >= len(expected)


@each_seed
def test_a_padded_pass_has_equal_steps_and_each_sample_of_its_epoch_once_and_resumes(data, seed):
    rng = random.Random(seed)
    ranks = rng.choice([1, 1, 2, 3]) if seed else 1
    batchings = [name for name, batching in BATCHINGS.items() if not batching.once]
    case, make = mixes(data, rng, batchings, lanes=rng.choice([None, 2 * ranks]))
    epoch, saved_after = rng.randint(0, 2), rng.randint(1, 12)
    options = {"until": "once", "pad": True, "steps_per_epoch": None}
    if case.batching in OF_SIX_SAMPLES:
        options["global_batch_size"] = rng.choice([None, 12 * ranks])

    def work(_):
        with Loader(make(**options)) as loader, Loader(make(**options)) as resumed:
            loader.set_epoch(epoch)
            batches, states = zip(*[(by_source(batch), stored(loader.state_dict())) for batch in loader], strict=True)
            resumed.load_state_dict(states[:saved_after][-1])
            assert list(map(by_source, resumed)) == list(batches[saved_after:])
            assert len(batches) % loader.accumulation_steps == 0
        return batches

    by_rank = on_ranks(ranks, work) if ranks > 1 else [work(0)]
    batches = [batch for step in zip(*by_rank, strict=True) for batch in step]
    assert all(BATCHINGS[case.batching].holds(batch, None) for batch in batches)
    for name, pipeline in case.pipelines.items():
        samples = [sample for batch in batches for sample in batch[name] if not sample["__pad__"]]
        with closing(Passes(name, pipeline, data)) as passes:
            assert Counter(numbers_in(samples)) == Counter(passes.numbers(epoch))
