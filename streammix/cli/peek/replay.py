"""Reach one rank's batch at some step, through the very loader that the run has."""

import json
import sys
from collections.abc import Generator, Mapping
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from streammix.batching.collator import Collator
from streammix.checkpoint.stored import load
from streammix.cli.arguments import ALONE, open_mix, read_mix
from streammix.cli.python_mix import python_mix
from streammix.errors import ConfigError, StateError
from streammix.loader import Loader
from streammix.mix import Mix, lane_factory_of
from streammix.plan import MixPlan
from streammix.runtime.batch_stream import BatchStream, job_of
from streammix.runtime.ranks import Ranks
from streammix.runtime.stats import Origin

_QUIET_STEPS = 100


class RunOptions(NamedTuple):
    """The run to look into. What is None follows the states."""

    step: int | None
    ranks: int | None
    rank: int
    workers: int | None
    states: list[Any]


class _Run(NamedTuple):
    """`RunOptions` with nothing left open."""

    saved_step: int
    first_step: int  # the first one to show
    ranks: int
    workers: int


class Served(NamedTuple):
    step: int
    samples: dict[str, list[Any]]
    origins: list[Origin]
    documents: list[list[Origin]]  # in each sample
    lengths: dict[str, float]  # by source: tokens packed, or the sum of `sort_by`'s lengths


def read_states(paths: list[Path]) -> list[Any]:
    states = []
    for path in paths:
        try:
            stored = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            raise StateError(f"{path} is not JSON. Save the state by json.dump(loader.state_dict(), file).") from None
        if isinstance(stored, list) and stored:
            states += stored
        else:
            states.append(stored)
    return states


def mix_to_replay(words: list[str], storage_options: Mapping[str, Any]) -> Mix:
    mix = python_mix(words, storage_options)
    if mix is not None:
        return mix
    mix_file = read_mix(words, storage_options)
    try:
        return open_mix(mix_file, **ALONE)
    except ConfigError:
        if not mix_file.spec().needs_length:
            raise
    # The run would be refused for want of a length. These are its batches once it has followed the remedy.
    return open_mix(mix_file, **ALONE, steps_per_epoch=10**12)


def batches_from(mix: Mix, options: RunOptions) -> Generator[Served, None, None]:
    plan = lane_factory_of(mix).plan
    run = _settled(options, plan)
    _check(run, options.rank, plan)
    job = replace(job_of(mix), collator=Collator(list, True, plan.sources), ranks=Ranks(options.rank, run.ranks))
    num_workers = run.workers if run.workers > 1 else 0  # one worker gives the same batches as none
    with Loader(BatchStream(job), num_workers=num_workers) as loader:
        if options.states:
            loader.load_state_dict(options.states)
        steps = run.first_step - run.saved_step
        if steps > _QUIET_STEPS and not plan.computable:
            print(f"Reading the {steps:,} steps before that one. A --state near it saves this.", file=sys.stderr)
        if options.states or not plan.computable:
            loader.skip(steps)
        else:
            loader.seek(steps)
        yield from _read_on(loader, plan, run.first_step)


def _settled(options: RunOptions, plan: MixPlan) -> _Run:
    run = _Run(saved_step=0, first_step=0, ranks=1, workers=0)
    if options.states:
        saved = load(options.states)
        step = saved.clock.step_of(saved.batch)
        if saved.clock.first_batch(step) != saved.batch:
            raise ConfigError(f"The state was saved within optimizer step {step:,}. Give one from between two steps.")
        run = _Run(step, step, saved.world_size, saved.lanes // saved.world_size)
    if options.step is not None:
        run = run._replace(first_step=options.step)
    if options.ranks is not None:
        run = run._replace(ranks=options.ranks)
    if options.workers is not None or plan.lanes:  # with lanes=, the batches do not depend on the workers
        run = run._replace(workers=options.workers or 0)
    return run


def _check(run: _Run, rank: int, plan: MixPlan) -> None:
    if run.first_step < run.saved_step:
        raise ConfigError(
            f"The state is at step {run.saved_step:,}, past --step {run.first_step:,}. Give an earlier state, or none."
        )
    if rank >= run.ranks:
        raise ConfigError(f"--rank {rank} needs --ranks above it, but there are {run.ranks}.")
    if run.ranks > 1 and plan.pads_until_all_end:
        raise ConfigError(
            "Under pad=True, only the run knows at which steps this pass's other ranks have data. Peek with --ranks 1, "
            "or at the same mix with pad=False."
        )
    for name, info in plan.sources.items():
        if run.ranks > 1 and info.kind == "private":
            raise ConfigError(f"{name!r} splits itself, so only the run knows a rank's share. Peek with --ranks 1.")


def _read_on(loader: Loader, plan: MixPlan, first_step: int) -> Generator[Served, None, None]:
    """From a loader that stands at `first_step`. Under `global_batch_size`, several batches have each step."""
    batches = chain.from_iterable(repeat(loader)) if plan.pad else loader
    # The loader tells only the sum of all lengths so far, so a batch's own is the difference to the batch before.
    sums_before = _summed_lengths(loader, plan)
    served = 0
    for samples in batches:
        sums = _summed_lengths(loader, plan)
        lengths = {name: sums[name] - sums_before[name] for name in sums}
        step = first_step + served // loader.accumulation_steps
        yield Served(step, samples, loader.origins(), loader.origins(documents=True), lengths)
        sums_before = sums
        served += 1
    if not served:
        raise ConfigError(f"This rank's pass has ended by step {first_step:,}. Give an earlier --step or --state.")


def _summed_lengths(loader: Loader, plan: MixPlan) -> dict[str, float]:
    stats = loader.stats()
    return {name: stats[f"{name}/length"] for name in plan.sources}
