"""The state of a run that begins without a saved one. It is the whole job's, so a rank has to `complete` it."""

from msgspec.structs import replace

from streammix.checkpoint.assign import new_source
from streammix.checkpoint.complete import complete
from streammix.checkpoint.state import State, Tracking
from streammix.errors import ConfigError
from streammix.mixing.clock import StepClock
from streammix.order.assignment import NO_COUNTS
from streammix.plan import MixPlan, Topology

# A source that cannot be placed by arithmetic begins a fresh pass. These keep those of all epochs and steps apart.
_PASSES_PER_EPOCH = 2**32
_PASSES_PER_STEP = 2**24
_LAST_STEP = 2**32


def first_state(plan: MixPlan, topology: Topology, epoch: int = 0) -> State:
    """At the start of an epoch, and already completed for the topology's rank."""
    if plan.until == "once":
        return complete(plan, _start(plan, topology, 0, first_pass=epoch), topology.rank)
    step = epoch * plan.epoch_steps(topology)
    return complete(plan, _start(plan, topology, step, epoch * _PASSES_PER_EPOCH), topology.rank)


def first_state_alone(plan: MixPlan, topology: Topology, pass_number: int) -> State:
    """The same for a source outside a mix: one pass, in equal shares for all lanes."""
    state = first_state(plan, topology)
    [(name, source)] = state.sources.items()
    counts = replace(source.assignment.counts, planned=NO_COUNTS)
    passes = replace(source.assignment.passes, first=pass_number)
    assignment = replace(source.assignment, counts=counts, passes=passes)
    return replace(state, sources={name: replace(source, assignment=assignment)})


def start_at_step(plan: MixPlan, topology: Topology, step: int, named_epoch: int | None = None) -> State:
    """`named_epoch` chooses the order of an until="once" pass."""
    if step > _LAST_STEP:
        raise ConfigError(f"seek goes to step {_LAST_STEP:,} at most, not to {step:,}.")
    if step and plan.until == "once" and not plan.computable:
        raise ConfigError(
            'Without a state, an until="once" pass over filtered or uncounted data cannot be entered midway. '
            "Use load_state_dict, or start it anew."
        )
    epoch_step = step % (plan.epoch_steps(topology) or 1)
    if plan.until == "once":
        state = replace(_start(plan, topology, epoch_step, first_pass=named_epoch or 0), named_epoch=named_epoch)
    else:
        state = _start(plan, topology, step, first_pass=fresh_pass_at(step))
    return replace(state, epoch_step=epoch_step * state.accumulation_steps)


def fresh_pass_at(step: int) -> int:
    """The number of a pass that no earlier step has used."""
    return step * _PASSES_PER_STEP


def start_of_next_pass(plan: MixPlan, topology: Topology, before: State, named_epoch: int | None) -> State:
    """Another until="once" pass, in the named epoch's order. It pads as the one before it did."""
    state = _start(plan, topology, step=0, first_pass=named_epoch or 0)
    sources = dict(state.sources)
    for name in sources.keys() & before.sources.keys():
        assignment = sources[name].assignment
        pads_with_one_sample = before.sources[name].assignment.passes.pads_with_one_sample
        passes = replace(assignment.passes, pads_with_one_sample=pads_with_one_sample)
        sources[name] = replace(sources[name], assignment=replace(assignment, passes=passes))
    return replace(state, sources=sources, named_epoch=named_epoch)


def _start(plan: MixPlan, topology: Topology, step: int, first_pass: int) -> State:
    """Under `global_batch_size`, `step` is the optimizer's."""
    lanes = plan.lane_count(topology)
    plan.check_ranks(topology.world_size)
    batches_of_rank = step * plan.accumulation_steps(topology.world_size)
    state = State(
        seed=plan.seed,
        step=batches_of_rank,
        batch=batches_of_rank * topology.world_size,
        world_size=topology.world_size,
        lanes=lanes,
        sources={},
        epoch_length=plan.epoch_length(topology),
        live_weights=plan.live_weights(step, offset=0) if plan.runs_by_totals else None,
        optimizer_clock=StepClock(plan.global_batches) if plan.global_batches else None,
        spread=plan.default_pad and plan.pad,
        pads_until_all_end=plan.pads_until_all_end,
    )
    sources = {}
    for name, budget in plan.window_budgets().items():
        if plan.sources[name].computable and not plan.runs_by_totals:
            # It stands where it would if the run had begun at step 0. Nothing has run, so nothing was dropped.
            pass_at_step_0 = first_pass if plan.until == "once" else 0
            source = new_source(plan, name, budget, state.at_step(0, 0), pass_at_step_0)
            sources[name] = replace(source, tracking=Tracking.BY_STEP)
        else:
            sources[name] = new_source(plan, name, budget, state, first_pass)
    return replace(state, sources=sources)
