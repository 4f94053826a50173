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
    if mix_file.spec().until == "once":
        return open_mix(mix_file, **ALONE, pad=False)
    return open_mix(mix_file, **ALONE, steps_per_epoch=10**12)


def batches_from(mix: Mix, options: RunOptions) -> Generator[Served, None, None]:
    plan = lane_factory_of(mix).plan
    run = _settled(options, plan)
    _check(run, options.rank, plan)
    job = replace(job_of(mix), collator=Collator(list, True, plan.sources), ranks=Ranks(options.rank, run.ranks))
    num_workers = run.workers if run.workers > 1 else 0  # one worker gives the same batches as none
    with Loader(BatchStream(job), num_workers=num_workers) as loader:
        step = run.saved_step
        if options.states:
            loader.load_state_dict(options.states)
        elif plan.computable:
            step = run.first_step
            loader.seek(step)
        yield from _read_on(loader, plan, step, run.first_step)


def _settled(options: RunOptions, plan: MixPlan) -> _Run:
    run = _Run(saved_step=0, first_step=0, ranks=1, workers=0)
    if options.states:
        saved = load(options.states)
        run = _Run(saved.step, saved.step, saved.world_size, saved.lanes // saved.world_size)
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
    for name, info in plan.sources.items():
        if run.ranks > 1 and info.kind == "private":
            raise ConfigError(f"{name!r} splits itself, so only the run knows a rank's share. Peek with --ranks 1.")


def _read_on(loader: Loader, plan: MixPlan, step: int, first_step: int) -> Generator[Served, None, None]:
    """The batches from `first_step` on, from a loader that stands at `step`."""
    skipped = first_step - step
    if skipped > _QUIET_STEPS:
        print(f"Reading the {skipped:,} steps before that one. A --state near it saves this.", file=sys.stderr)
    batches = chain.from_iterable(repeat(loader)) if plan.pad else loader
    # The loader tells only the sum of all lengths so far, so a batch's own is the difference to the batch before.
    sums_before = dict.fromkeys(plan.sources, 0.0)
    for samples in batches:
        if step >= first_step - 1:
            stats = loader.stats()
            sums = {name: stats[f"{name}/length"] for name in plan.sources}
            if step >= first_step:
                lengths = {name: sums[name] - sums_before[name] for name in sums}
                yield Served(step, samples, loader.origins(), loader.origins(documents=True), lengths)
            sums_before = sums
        step += 1
    if step <= first_step:
        raise ConfigError(f"This rank's pass has ended by step {step:,}. Give an earlier --step or --state.")
