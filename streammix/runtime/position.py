"""Where a `Loader` stands, and how it got there: from a named epoch, a step or a loaded state."""

from typing import NamedTuple

from streammix.checkpoint.complete import complete
from streammix.checkpoint.resume import resume
from streammix.checkpoint.start import start_at_step, start_of_next_pass
from streammix.checkpoint.state import State
from streammix.plan import MixPlan, Topology
from streammix.runtime.batch_stream import Job
from streammix.runtime.job_store import JobStore
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.run import Run
from streammix.runtime.whole_state import WholeState


class RunOptions(NamedTuple):
    workers: int
    lead: int  # see `Run`
    gather_state: bool
    wait_seconds: float


class Position:
    """A run is planned again until its first batch, since the process group or `set_epoch` may come late."""

    def __init__(self, job: Job, options: RunOptions) -> None:
        self._loaded_plan: MixPlan | None = None  # under until="once", later passes end as a loaded one does
        self._named_epoch: int | None = None  # by the loader's set_epoch
        self._job = job
        self._options = options
        self._start: State | int = 0  # a loaded state, or a step, which under global_batch_size is the optimizer's
        self._follows_named_epoch = job.lane_factory.plan.until != "once"  # until it is placed in any other way
        self._awaits_named_epoch = self._follows_named_epoch  # no epoch, step or state was given yet
        self._live_shares: tuple[int, ...] | None = None  # from set_weights, for a run that is planned again
        self._planned: tuple[Run, WholeState] | None = None

    @property
    def plan(self) -> MixPlan:
        if self._loaded_plan is not None:
            return self._loaded_plan
        factory = self._job.lane_factory
        may_end_early = factory.plan.may_end_early and isinstance(factory, LocalLaneFactory)
        if may_end_early and JobStore.of_process_group(*self._job.ranks.current()):
            return factory.plan.until_all_end()
        return factory.plan

    @property
    def topology(self) -> Topology:
        return Topology(*self._job.ranks.current(), self._options.workers)

    @property
    def named_epoch(self) -> int | None:
        """By the loader's `set_epoch`, or else by the mix's."""
        if self._named_epoch is None:
            return self._job.epochs.chosen
        return self._named_epoch

    @property
    def run(self) -> Run:
        return self._current()[0]

    @property
    def whole_state(self) -> WholeState:
        return self._current()[1]

    def go_to(self, start: State | int) -> None:
        """Nothing changes if it raises."""
        self._planned = self._plan_from(start)
        self._start = start
        self._live_shares = None
        self._follows_named_epoch = False
        self._awaits_named_epoch = False
        if isinstance(start, State) and self.plan.until == "once":
            self._loaded_plan = self._job.lane_factory.plan_for(start)

    def name_epoch(self, epoch: int) -> bool:
        """Returns whether the run was given up for it: a restart that had only looked at a few batches."""
        is_restart = self._awaits_named_epoch and self._is_in_first_epoch_before(epoch)
        self._named_epoch = epoch
        self._awaits_named_epoch = False
        if is_restart:
            self._planned = None
            self._follows_named_epoch = True
        return is_restart

    def go_to_next_pass(self) -> None:
        """Under until="once"."""
        start = start_of_next_pass(self.plan, self.topology, self.run.state(), self.named_epoch)
        start = self._job.lane_factory.with_tables(start)
        self._planned = self._run_from(start, complete(self.plan, start, self.topology.rank))
        self._start = 0

    def reset(self) -> None:
        self._start = 0
        self._live_shares = None
        self._planned = None
        if self._follows_named_epoch:
            self._named_epoch = 0

    def start_over(self) -> None:
        """Go back to where it was last placed."""
        self._planned = None

    def settle(self) -> None:
        """From now on `set_epoch` moves it only for a restart: see `name_epoch`."""
        self._follows_named_epoch = False

    def change_weights(self, shares: tuple[int, ...]) -> int:
        step = self.run.change_weights(shares)
        self._live_shares = shares
        return step

    def _is_in_first_epoch_before(self, epoch: int) -> bool:
        if self._planned is None:
            return True
        run = self._planned[0]
        length = self.plan.epoch_length(run.topology)
        return run.steps < length and run.step < epoch * length

    def _current(self) -> tuple[Run, WholeState]:
        if self._planned is not None and self._planned[0].steps:
            return self._planned
        start = self._start_of_named_epoch() if self._follows_named_epoch else self._start
        has_moved = self._follows_named_epoch and start != self._start
        has_moved = has_moved or self._has_sought_in_another_epoch()
        if self._planned is None or has_moved or self._planned[0].topology != self.topology:
            self._planned = self._plan_from(start)
            self._start = start
            if self._live_shares is not None:
                self._planned[0].change_weights(self._live_shares)
        return self._planned

    def _has_sought_in_another_epoch(self) -> bool:
        """Under until="once", `set_epoch` may come after `seek`."""
        if self.plan.until != "once" or self._planned is None or isinstance(self._start, State):
            return False
        return self._planned[0].state().named_epoch != self.named_epoch

    def _start_of_named_epoch(self) -> int:
        epoch = self.named_epoch
        if not epoch:
            return 0
        return epoch * self.plan.epoch_steps(self.topology)

    def _plan_from(self, start: State | int) -> tuple[Run, WholeState]:
        topology = self.topology
        if isinstance(start, int):
            plan = self._plan_without_state(topology)
            state = start_at_step(plan, topology, start, self.named_epoch)
        else:
            plan = self._job.lane_factory.plan_for(start)
            state = resume(plan, self._job.lane_factory.on_present_data(plan, start), topology)
        state = self._job.lane_factory.with_tables(state)
        return self._run_from(state, complete(plan, state, topology.rank))

    def _plan_without_state(self, topology: Topology) -> MixPlan:
        if self.plan.until == "once":  # a loaded state may have changed how its passes end
            return self.plan
        return self._job.lane_factory.plan_on(topology)

    def _run_from(self, whole: State, own: State) -> tuple[Run, WholeState]:
        options = self._options
        run = Run(self._job.lane_factory, own, self.topology, self._job.collator, options.lead)
        return run, WholeState(whole, run, options.gather_state, options.wait_seconds)
