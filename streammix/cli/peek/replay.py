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
from streammix.runtime.batch_stream import BatchStream, job_of
from streammix.runtime.ranks import Ranks
from streammix.runtime.stats import Origin

_QUIET_STEPS = 100


class Viewpoint(NamedTuple):
    """What is None follows the states."""

    step: int | None
    ranks: int | None
    rank: int
    workers: int | None
    states: list[Any]


class Served(NamedTuple):
    step: int
    samples: dict[str, list[Any]]
    origins: list[Origin]
    lengths: dict[str, float]  # by source: tokens packed, or the sum of `sort_by`'s lengths


def read_states(paths: list[Path]) -> list[Any]:
    states = []
    for path in paths:
        try:
            stored = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            raise StateError(f"{path} is not JSON. Save the state by json.dump(loader.state_dict(), file).") from None
        states += stored if isinstance(stored, list) and stored else [stored]
    return states


def mix_to_replay(words: list[str], storage_options: Mapping[str, Any]) -> Mix:
    if (mix := python_mix(words, storage_options)) is not None:
        return mix
    mix_file = read_mix(words, storage_options)
    try:
        return open_mix(mix_file, **ALONE)
    except ConfigError:
        if not mix_file.spec().needs_length:
            raise
    # The run would be refused for want of a length. These are its batches once it has followed the remedy.
    remedy: dict[str, Any] = {"pad": False} if mix_file.options.get("until") == "once" else {"steps_per_epoch": 10**12}
    return open_mix(mix_file, **ALONE, **remedy)


def batches_from(mix: Mix, viewpoint: Viewpoint) -> Generator[Served, None, None]:
    plan, saved = lane_factory_of(mix).plan, load(viewpoint.states) if viewpoint.states else None
    at, ranks, workers = (saved.step, saved.world_size, saved.lanes // saved.world_size) if saved else (0, 1, 0)
    first, ranks = at if viewpoint.step is None else viewpoint.step, viewpoint.ranks or ranks
    if viewpoint.workers is not None or plan.lanes:
        workers = viewpoint.workers or 0
    if first < at:
        raise ConfigError(f"The state is at step {at:,}, past --step {first:,}. Give an earlier state, or none.")
    if viewpoint.rank >= ranks:
        raise ConfigError(f"--rank {viewpoint.rank} needs --ranks above it, but there are {ranks}.")
    if ranks > 1 and (private := [name for name, info in plan.sources.items() if info.kind == "private"]):
        raise ConfigError(f"{private[0]!r} splits itself, so only the run knows a rank's share. Peek with --ranks 1.")
    job = replace(job_of(mix), collator=Collator(list, True, plan.sources), ranks=Ranks(viewpoint.rank, ranks))
    with Loader(BatchStream(job), num_workers=workers if workers > 1 else 0) as loader:
        if saved:
            loader.load_state_dict(viewpoint.states)
        elif plan.computable:
            loader.seek(at := first)
        if first - at > _QUIET_STEPS:
            print(f"Reading the {first - at:,} steps before that one. A --state near it saves this.", file=sys.stderr)
        step, before = at - 1, dict.fromkeys(plan.sources, 0.0)
        for step, samples in enumerate(chain.from_iterable(repeat(loader)) if plan.pad else loader, at):
            if step >= first - 1:
                stats = loader.stats()
                totals = {name: stats[f"{name}/length"] for name in before}
                if step >= first:
                    yield Served(
                        step, samples, loader.origins(), {name: totals[name] - before[name] for name in before}
                    )
                before = totals
        if step < first:
            raise ConfigError(f"This rank's pass has ended by step {step + 1:,}. Give an earlier --step or --state.")
