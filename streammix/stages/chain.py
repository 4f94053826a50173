"""Build the operators that run a pipeline. Each takes its items from the one before it.

Plain stages in a row share one operator. So `.decode().select(f).flat_map(g).map(h, threads=4)` becomes

    Intake -> Apply(decode, select, flat_map) -> Flatten -> ApplyOnThreads(map)
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import get_worker_info

from streammix.errors import SampleError, about
from streammix.global_rng_watch import GlobalRngWatch
from streammix.stages.apply import Apply, ApplyInPhases, ApplyOnThreads
from streammix.stages.flat_map import Flatten
from streammix.stages.items import Context, Gap, Item, Operator
from streammix.stages.packer import packer
from streammix.stages.stage import Pipeline, Stage, StageKind
from streammix.stages.step import Step
from streammix.storage.files import printable

# The kinds of stage whose function's results go through an operator of their own.
_OPERATORS: dict[StageKind, Callable[[Operator, Step], Operator]] = {"many": Flatten, "packed": packer}


def steps_of(pipeline: Pipeline, context: Context, in_lane: bool = True) -> list[Step]:
    """Outside a lane, the global generators are the caller's to seed."""
    steps = []
    rng_number = 0
    for place, (stage, label) in enumerate(zip(pipeline.stages, pipeline.labels, strict=True)):
        later_stages = Pipeline(pipeline.stages[place + 1 :])
        if stage.opens:
            stage = replace(stage, function=stage.opens(context))
        rng_watch = None
        if in_lane and _needs_rng_watch(stage, context):
            rng_watch = GlobalRngWatch()
        steps.append(Step(stage, label, context, rng_number, later_stages.recuts, rng_watch))
        if stage.randomness == "rng":
            rng_number += 1
    return steps


def _needs_rng_watch(stage: Stage, context: Context) -> bool:
    if not stage.may_draw_unseeded or stage.beside_other_lanes:
        return False
    if stage.threads > 1:
        return True
    # In the trainer's process, rng=True is the way to leave its generators alone while its other threads draw.
    return not context.draws and get_worker_info() is not None


def chain(operator: Operator, steps: Sequence[Step], depends_on_batch: bool, seeded_by_batch: bool = False) -> Operator:
    """Put the steps' operators behind `operator`, and return the last.

    Args:
        depends_on_batch: what `operator` gives depends on the batch that is being made, so none may read ahead.
        seeded_by_batch: the items of a batch draw in turn from generators that were seeded for the batch.
    """
    plain: list[Step] = []  # that have no operator yet
    for step in steps:
        stage = step.stage
        if stage.threads > 1 or stage.phases:
            operator = _applying(operator, plain, draws_on_later=True)
            plain = []
        if stage.threads > 1:
            operator = ApplyOnThreads(operator, step, reads_ahead=not depends_on_batch)
        elif stage.phases:
            operator = ApplyInPhases(operator, step)
        else:
            plain.append(step)

        if stage.kind in _OPERATORS:
            operator = _applying(operator, plain, draws_on_later=stage.kind == "many")
            plain = []
            operator = _OPERATORS[stage.kind](operator, step)
        if _makes_items_depend_on_batch(step, seeded_by_batch):
            depends_on_batch = True
    return _applying(operator, plain, draws_on_later=False)


def _applying(operator: Operator, steps: list[Step], draws_on_later: bool) -> Operator:
    if not steps:
        return operator
    return Apply(operator, steps, draws_on_later)


def _makes_items_depend_on_batch(step: Step, seeded_by_batch: bool) -> bool:
    if step.stage.kind == "packed":
        return step.context.draws  # a row's seed follows from its batch
    return step.stage.randomness == "global" and seeded_by_batch


@dataclass
class Given:
    """The first operator of a chain whose items come from no reader."""

    items: list[Item]

    def take(self, most: int) -> list[Item] | None:
        return self.items or None


def each_through(pipeline: Pipeline, items: list[Item], context: Context, no_drop: str) -> list[Any]:
    """Run the stages on samples whose place no other can take. `no_drop` ends the error for a stage that drops one."""
    with closing(context):
        steps = steps_of(pipeline, context, in_lane=False)
        chain(Given(items), steps, depends_on_batch=True).take(len(items))
    for item in items:
        if type(item.value) is not Gap:
            continue
        if item.value.error:
            raise item.value.error
        name = "transform" if pipeline.labels == ["transform"] else "A map"
        text = printable(f"{name} returned None for sample {item.key}, but {no_drop}")
        raise about(SampleError(text), item.url, item.key)
    return list(context.stores.with_files_read([item.value for item in items]))
