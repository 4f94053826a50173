"""Join the states that several ranks saved at one step into the state of the whole job."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from streammix.checkpoint.state import LaneCursors, RankProgress, State
from streammix.errors import StateError
from streammix.hashing import digest


class RankReport(NamedTuple):
    """What a rank's state adds to the others'. It is small, whatever the size of the rest."""

    run: str  # a digest of the rest
    step: int
    weights: str
    cursors: LaneCursors
    progress: dict[int, RankProgress]


def report_of(state: State) -> RankReport:
    # A state that is whole forgets a served backlog sooner than one rank's own can, so that must not count.
    sources = {
        name: (source.fingerprint, source.layout, source.assignment.with_backlog_served())
        for name, source in state.sources.items()
    }
    run = digest(state.seed, state.world_size, state.lanes, state.batch_offset, state.epoch_length, sources)
    cursors = state.cursors_by_lane()
    progress = state.rank_progress
    if state.ends and not progress:
        progress = {state.rank_of(lane): RankProgress(state.step, state.epoch_step) for lane in cursors}
    return RankReport(run, state.step, state.weights_history, cursors, progress)


def merge(state: State, reports: Sequence[RankReport]) -> State:
    """`state` is one rank's, and the reports are those of all."""
    own = report_of(state)
    cursors: LaneCursors = {}
    progress: dict[int, RankProgress] = {}
    for report in reports:
        if report.step == own.step and report.weights != own.weights:
            raise weights_differ(own.step)
        if report.run != own.run or (report.step != own.step and not state.ends):
            raise StateError(
                f"The states are not from one step of one run (steps {own.step} and {report.step}). "
                "Pass the states that all ranks saved together."
            )
        for lane, of_lane in report.cursors.items():
            cursors.setdefault(lane, {}).update(of_lane)
        progress |= report.progress

    state = state.with_cursors(cursors)
    if len(set(progress.values())) > 1:
        # New lanes begin after the furthest rank's batch. A resume on the same lanes puts each rank where it was.
        step = max(one.step for one in progress.values())
        epoch_step = max(one.epoch_step for one in progress.values())
        state = replace(state.at_step(step, epoch_step), rank_progress=dict(sorted(progress.items())))
    return state


def weights_differ(step: int) -> StateError:
    return StateError(
        f"The ranks' weights differ at step {step}. Every rank must call set_weights at the same steps "
        "with the same amounts, so all-reduce what they are computed from. Resume from an earlier checkpoint."
    )
