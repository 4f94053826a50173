"""Run mixes on several ranks within one process, and look at what they served."""

import json
from collections import Counter
from itertools import chain, islice, repeat

from streammix import Loader


def take(loader, steps):
    """The next batches, across epochs."""
    return list(islice(chain.from_iterable(repeat(loader)), steps))


def stored(state):
    return json.loads(json.dumps(state))


def run_ranks(make_mix, world_size, steps, *, workers=0, state=None, weights=None):
    """Returns the batches in step-then-rank order, and every rank's state. `make_mix` takes rank and world_size."""
    batches, states = [], []
    for rank in range(world_size):
        with Loader(make_mix(rank=rank, world_size=world_size), num_workers=workers) as loader:
            if state is not None:
                loader.load_state_dict(state)
            if weights:
                loader.set_weights(weights)
            batches.append(take(loader, steps))
            states.append(stored(loader.state_dict()))
    return [batch for step in zip(*batches, strict=True) for batch in step], states


def keys_of(batches, source=None):
    """For batches made with `collate_fn=list`."""
    return [sample["__key__"] for batch in batches for sample in batch if source in (None, sample["__source__"])]


def assert_fair_at_every_step(batches, source, keys, world_size=1):
    """Over all ranks, no sample is ever served twice more than another."""
    times = Counter(dict.fromkeys(keys, 0))
    for step in range(0, len(batches), world_size):
        times.update(keys_of(batches[step : step + world_size], source))
        assert len(times) == len(keys)
        assert max(times.values()) - min(times.values()) <= 1, f"unfair at step {step // world_size}"


def assert_resumes_at_every_step(make_loader, steps, view=lambda batch: batch, ahead=3, same_states=True):
    """Save before each step of an unbroken run. A new loader must give the same batches from each state on.

    Each resumed loader is saved and resumed again at once, and again after its first batch.
    """
    batches, states = [], []
    with make_loader() as loader:
        stream = chain.from_iterable(repeat(loader))
        for _ in range(steps + ahead):
            states.append(stored(loader.state_dict()))
            batches.append(view(next(stream)))
    for step, state in enumerate(states[:steps]):
        got = []
        for count in (0, 1, ahead - 1):
            with make_loader() as resumed:
                resumed.load_state_dict(state)
                got += map(view, take(resumed, count))
                state = stored(resumed.state_dict())
        assert got == batches[step : step + ahead], f"resumed at step {step}"
        assert state == states[step + ahead] if same_states and step + ahead < len(states) else True
