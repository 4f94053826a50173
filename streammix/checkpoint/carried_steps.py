"""What a resume makes of the count of optimizer steps, and of the place in the epoch."""

from msgspec.structs import replace

from streammix.checkpoint.state import State
from streammix.errors import StateError
from streammix.mixing.clock import StepClock
from streammix.plan import MixPlan


def with_plans_clock(plan: MixPlan, saved: State, world_size: int) -> State:
    """The saved state, with its steps counted as this mix counts them.

    Optimizer steps count on from where they stood, also if their size has changed. A run that had no
    `global_batch_size` is taken to have had steps of this many batches all along.
    """
    old = saved.optimizer_clock
    new = _carried_clock(plan, saved)
    is_unchanged = new == old and world_size == saved.world_size
    if not is_unchanged:
        _check_is_between_steps(saved, old or new)
    state = replace(saved, optimizer_clock=new)
    if saved.live_weights is None:
        return state
    renumbered_by = state.clock.step_of(saved.batch) - saved.clock.step_of(saved.batch)
    return replace(state, live_weights=saved.live_weights.shifted(renumbered_by))


def _carried_clock(plan: MixPlan, saved: State) -> StepClock | None:
    old = saved.optimizer_clock
    if not plan.global_batches:
        return None
    if old is None:
        return StepClock(plan.global_batches)
    if old.batches == plan.global_batches:
        return old
    return StepClock(plan.global_batches, saved.batch - old.step_of(saved.batch) * plan.global_batches)


def _check_is_between_steps(saved: State, clock: StepClock | None) -> None:
    if clock is None:
        return
    begun = clock.begun(saved.batch)
    if saved.pads_until_all_end:  # batches that were nothing but padding were left out of the steps
        begun = saved.epoch_step * saved.world_size % clock.batches
    if begun:
        raise StateError(
            f"The ranks and global_batch_size can change only between optimizer steps, but the state was saved after "
            f"{begun} of a step's {clock.batches} batches. Resume on {saved.world_size} rank(s) with the batch sizes "
            "that it had, and save again after a whole step."
        )


def within_epoch(plan: MixPlan, saved: State, state: State, length: int) -> State:
    """An epoch keeps its steps. Where its length follows from the data, its rest keeps its number of samples instead.

    Args:
        length: of an epoch, in each rank's batches. It is 0 where that is not known.
    """
    step_before = saved.world_size  # in batches, over all ranks
    if state.optimizer_clock:
        step_before = (saved.optimizer_clock or state.optimizer_clock).batches
    steps, begun = divmod(saved.epoch_step * saved.world_size, step_before)
    if state.optimizer_clock and length:  # a run that gains global_batch_size had epochs of any number of batches
        begun = state.clock.begun(state.batch)
    steps_before = saved.epoch_length * saved.world_size // step_before
    steps_now = length // state.accumulation_steps

    if steps and not plan.steps_per_epoch and steps_now != steps_before:
        steps_left = (steps_before - steps) * step_before // state.clock.batches
        steps = max(0, steps_now - steps_left)
    done = steps * state.accumulation_steps + begun // state.world_size
    if length and done >= length:
        done %= state.accumulation_steps
    return replace(state, epoch_step=done, epoch_length=length)
