"""A mix with a filter, a pool and live weights. No rank can work out another's position in it."""

from collections import Counter
from itertools import chain, islice, repeat

from streammix.loader import Loader
from streammix.mix import Mix

# The counts that are set after each of these steps. They hold 4 steps later, so the saves at 30 and 45 fall between.
CHANGES = {
    10: {"handwritten": 6, "printed": 6},
    28: {"handwritten": 7, "printed": 5},
    44: {"handwritten": 9, "printed": 3},
}


def hard_mix(sources, counts, **options):
    return Mix({name: _numbered(source).shuffle(16) for name, source in sources.items()}, counts, **options)


def steer(loader, step):
    if step in CHANGES:
        loader.set_weights(CHANGES[step])


def on_two_ranks(sources, counts, last_step, state=None):
    """The numbers that 2 ranks of 2 workers get with no framework, by batch and in step-then-rank order."""
    ranks = [_serve(sources, counts, last_step, state, rank, 2, workers=2) for rank in range(2)]
    return list(chain.from_iterable(zip(*ranks, strict=True)))


def assert_nothing_repeated_or_skipped(sources, counts, batches, state, ranks):
    """`batches` were served up to `state`. So many ranks go on from there, and must finish the passes that are open."""
    before = list(chain.from_iterable(batches))
    served = Counter(before)
    last_step = state["step"] + 300 // ranks
    for rank in range(ranks):
        served.update(chain.from_iterable(_serve(sources, counts, last_step, state, rank, ranks, workers=0)))
    assert set(served.values()) == {1}, "repeated"

    for name, source in sources.items():
        # With one lane and no pool, the passes come one after another.
        in_a_pass = sum(map(_is_kept, source))
        passes = Loader(Mix({name: _numbered(source)}, [in_a_pass], steps_per_epoch=20))
        for batch in passes:
            numbers = set(batch["number"].tolist())
            assert numbers <= served.keys(), f"skipped in {name}"
            if numbers.isdisjoint(before):  # the first that had not begun, though a pool may have held some of it
                break


def _serve(sources, counts, last_step, state, rank, world_size, workers):
    mix = hard_mix(sources, counts, steps_per_epoch=20, rank=rank, world_size=world_size)
    step = 0
    batches = []
    with Loader(mix, num_workers=workers) as loader:
        if state is not None:
            loader.load_state_dict(state)
            step = state["step"]
        for batch in islice(chain.from_iterable(repeat(loader)), last_step - step):
            batches.append(batch["number"].tolist())
            step += 1
            steer(loader, step)
    return batches


def _numbered(source):
    return source.select(_is_kept).map(_with_number, rng=True)


def _is_kept(sample):
    return sample["cls"] not in (3, 7)


def _with_number(sample, rng):
    """`rng` depends on the sample and the pass alone, so each number must come exactly once in a whole run."""
    return sample | {"number": int(rng.integers(2**62))}
