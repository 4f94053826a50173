"""Move a state on by some batches without making them, where that is exact."""

from msgspec.structs import replace

from streammix.checkpoint.state import State, Tracking


def skipped_by_arithmetic(state: State, batches: int) -> State | None:
    """The whole job's state after each rank's next `batches`. None if only making them would tell."""
    follows_step = all(one.tracking == Tracking.BY_STEP for one in state.sources.values())
    if state.live_weights or not follows_step:
        return None
    epoch_step = (state.epoch_step + batches) % state.epoch_length
    sources = {name: replace(source, cursors={}) for name, source in state.sources.items()}
    return replace(state, sources=sources).at_step(state.step + batches, epoch_step)
