"""Run a case's jobs as a user would, one rank after another. States are only stored and loaded, never read."""

from contextlib import contextmanager
from itertools import chain, islice, repeat

from streammix import Loader, Mix, RemoteMix
from tests.composition.batching import BATCHINGS, GROUPED
from tests.service.serving import serving
from tests.support.runs import stored

BUFFER = "100kB"
LIVE_AMOUNTS = [(5, 1), (0, 6), (6, 0), (2, 4)]  # which serve as counts and as weights


def as_plain_data(samples):
    """A collate function whose batches can be compared with ==."""
    return [{field: as_list(value) for field, value in sample.items()} for sample in samples]


def as_list(value):
    return value.tolist() if hasattr(value, "tolist") else value


def build_sources(case, data):
    sources = {name: pipeline.build(data) for name, pipeline in case.pipelines.items()}
    if BATCHINGS[case.batching].by_source:
        return sources
    return {name: source.map(lambda one, name=name: one | {"of": name}) for name, source in sources.items()}


def by_source(batch):
    if isinstance(batch, dict):
        return {"a": [], "b": []} | batch
    return {name: [sample for sample in batch if sample["of"] == name] for name in ("a", "b")}


def make_mix(case, sources, job, **overrides):
    batching = BATCHINGS[case.batching]
    options = batching.options(job.weight) | overrides
    if not batching.once:
        options.setdefault("steps_per_epoch", 5)
    return Mix(
        sources,
        lanes=job.topology.lanes,
        buffer=BUFFER,
        collate_fn=as_plain_data,
        by_source=batching.by_source,
        on_change=case.on_change,
        **options,
    )


@contextmanager
def mixes_of(case, sources, job):
    """Yields a function that makes a rank's mix."""
    ranks, batching = job.topology.ranks, BATCHINGS[case.batching]
    if not job.served:
        yield lambda rank: make_mix(case, sources, job, rank=rank, world_size=ranks)
        return
    options = {"world_size": ranks, "collate_fn": as_plain_data, "by_source": batching.by_source}
    with serving(make_mix(case, sources, job), streams=64) as url:
        yield lambda rank: RemoteMix(url, rank=rank, **options)


def run_unbroken(case, sources, job, states):
    """Take all the job's steps with one local loader a rank. Also returns the states that its first start saves."""
    batches, saved = [], []
    for rank in range(job.topology.ranks):
        mix = make_mix(case, sources, job, rank=rank, world_size=job.topology.ranks)
        with loader_of(mix, job, states, job.starts[0], rank) as loader:
            steps = train(loader, case, job, first_step=0)
            taken = list(islice(steps, job.starts[0].steps))
            saved.append(stored(loader.state_dict()))
            for start in job.starts[1:]:
                taken += islice(steps, start.steps)
        batches.append(taken)
    return batches, saved


def run_with_restarts(case, sources, job, starts, states, batches_before):
    """Go on with a new loader for each of `starts`. Returns each rank's batches of the job, and its last state."""
    batches = [list(taken) for taken in batches_before]
    with mixes_of(case, sources, job) as mix_of:
        for start in starts:
            saved = []
            for rank, taken in enumerate(batches):
                with loader_of(mix_of(rank), job, states, start, rank) as loader:
                    taken += islice(train(loader, case, job, first_step=len(taken)), start.steps)
                    saved.append(stored(loader.state_dict()))
            states = saved
    return batches, states


def run_job(case, sources, job, states):
    """Returns each rank's batches in an unbroken run, the same with restarts, and the states after the latter."""
    unbroken, first_saved = run_unbroken(case, sources, job, states)
    if job.served:  # the service must also take over from the job before
        before = [[] for _ in unbroken]
        restarted, states = run_with_restarts(case, sources, job, job.starts, states, before)
    else:
        before = [batches[: job.starts[0].steps] for batches in unbroken]
        restarted, states = run_with_restarts(case, sources, job, job.starts[1:], first_saved, before)
    return unbroken, restarted, states


def loader_of(mix, job, states, start, rank):
    loader = Loader(mix, num_workers=job.topology.workers)
    if states:
        choices = {"all": states, "first": states[0]}
        loader.load_state_dict(states[rank] if start.loads == "own" else choices[start.loads])
    return loader


def train(loader, case, job, first_step):
    """Yields batches. Live weights go by the job's step, so that a restart does not change them."""
    epochs = [loader] if BATCHINGS[case.batching].once else repeat(loader)
    for step, batch in enumerate(chain.from_iterable(epochs), first_step):
        if job.live_weights and step % 3 != 2:
            loader.set_weights(LIVE_AMOUNTS[step // 2 % len(LIVE_AMOUNTS)])
        yield by_source(batch)


def samples_after(states, case, sources, name):
    """What one lane serves of one source, without end, if it goes on from `states`."""
    # A rare key would wait through any number of passes until it fills a larger batch.
    count = 1 if case.pipelines[name].ending in GROUPED else 7
    counts = dict.fromkeys(sources, 0) | {name: count}
    mix = Mix(sources, counts, steps_per_epoch=100, buffer=BUFFER, collate_fn=as_plain_data, by_source=True)
    with Loader(mix) as loader:
        loader.load_state_dict(states)
        while True:
            for batch in loader:
                yield from batch[name]
