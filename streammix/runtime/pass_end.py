"""Let all ranks end an until="once" pass at the same step, where the steps are not known beforehand.

A lane whose data has ended makes batches of padding. Each rank notes in the job's store, step by step, whether it has
data. Only a rank with padding reads the others' notes, and all that do come to the same verdict:

    step      0     1     2        3        4
    rank 0    data  data  data     padding  padding
    rank 1    data  data  padding  padding  padding
    verdict   serve serve serve    drop     end

A step of nothing but padding is dropped while some lane may still have data, as the second lanes may at step 3 here.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from streammix.errors import ConfigError
from streammix.runtime.counterparts import Counterparts
from streammix.runtime.run import BatchMessage, Run

_ENDED = b"ended"  # all the rank's lanes have
_OPEN = b"open"


class Verdict(Enum):
    SERVE = auto()
    DROP = auto()
    END = auto()


@dataclass
class _Answers:
    """What the other ranks have at one step."""

    waiting_for: set[int]
    some_have_data: bool = False
    all_have_ended: bool = True


class PassEnd:
    """Tells for each of this rank's batches whether to serve it, drop it, or end the pass.

    Args:
        counterparts: None on one rank.
    """

    def __init__(self, run: Run, counterparts: Counterparts | None, wait_seconds: float) -> None:
        state = run.state()
        if counterparts is None and state.world_size > 1:
            raise ConfigError(
                f'The steps of this until="once" pass are not known beforehand, so under pad=True its '
                f"{state.world_size} ranks agree on the last one through the process group, but there is none of that "
                "size. Call torch.distributed.init_process_group first, or pass pad=False."
            )
        self._run = run
        self._counterparts = counterparts
        self._wait_seconds = wait_seconds
        self._accumulation_steps = state.accumulation_steps
        self._open_lanes = set(state.lanes_of(run.topology.rank))
        self._lanes_of_rank = len(self._open_lanes)
        self._number = 0  # of this pass among those of its group, since the next one may have other data
        if counterparts:
            self._number = counterparts.store.own.counts[counterparts.group]
            counterparts.store.set(self._begun_key(counterparts.own_folder), b"1")

    def judge(self, message: BatchMessage) -> Verdict:
        """Call it before the run advances by this message."""
        if message.raw.ended:
            self._open_lanes.discard(message.lane)
        answers = _Answers(waiting_for=set())
        if self._counterparts:
            self._post(self._counterparts, message)
            if message.raw.is_padding:
                answers = self._ask(self._counterparts)

        if not message.raw.is_padding or answers.some_have_data:
            return Verdict.SERVE
        if self._open_lanes or not answers.all_have_ended:
            return Verdict.DROP
        if self._run.epoch_step % self._accumulation_steps:
            # The last optimizer step is filled up, and always by the same lanes, however soon the end was known.
            is_their_turn = self._run.step % self._lanes_of_rank == 0
            return Verdict.SERVE if is_their_turn else Verdict.DROP
        if self._counterparts:
            self._counterparts.store.own.counts[self._counterparts.group] = self._number + 1
        return Verdict.END

    def _post(self, counterparts: Counterparts, message: BatchMessage) -> None:
        folder = counterparts.own_folder
        if message.raw.is_padding:
            counterparts.store.set(self._padding_key(folder), _OPEN if self._open_lanes else _ENDED)
        else:
            counterparts.store.set(self._data_key(folder), b"%d" % self._run.step)

    def _ask(self, counterparts: Counterparts) -> _Answers:
        store = counterparts.store
        answers = _Answers(waiting_for=counterparts.other_ranks())
        read_notes = partial(self._read_notes, counterparts, answers)
        waited = self._wait_seconds
        is_answered = store.wait_until(read_notes, waited)
        if not is_answered and store.attempt(partial(self._another_rank_has_begun, counterparts), waited):
            # A rank may be writing a checkpoint, so it gets as long as it would get at an all-reduce.
            is_answered = store.wait_until(read_notes, max(0, store.timeout_seconds - waited))
            waited = max(waited, store.timeout_seconds)
        # A store is lost when its host has left the job, and then no rank can wait for this one's next step.
        if is_answered or store.own.has_lost_store:
            return answers
        raise ConfigError(
            f"Rank {store.rank} has run out of data at step {self._run.epoch_step} of the pass, and must know whether "
            f"the others have too. But rank {min(answers.waiting_for)} has not reached that step within "
            f"{waited:g} s. Iterate to the end on every rank, or pass pad=False. If the others are only "
            "slow, raise Loader(wait_seconds=)."
        )

    def _another_rank_has_begun(self, counterparts: Counterparts) -> bool:
        folders = counterparts.folders_on(counterparts.other_ranks())
        return bool(counterparts.store.get_present([self._begun_key(folder) for folder in folders.values()]))

    def _read_notes(self, counterparts: Counterparts, answers: _Answers) -> bool:
        """Add the notes that are there by now. Returns whether they are enough."""
        folders = counterparts.folders_on(answers.waiting_for)
        # In this order, since a rank that is past this step has left its note of padding before, if it had any.
        last_with_data = counterparts.store.get_present([self._data_key(folder) for folder in folders.values()])
        padding = counterparts.store.get_present([self._padding_key(folder) for folder in folders.values()])
        for rank, folder in folders.items():
            note = padding.get(self._padding_key(folder))
            if note is not None:
                answers.all_have_ended &= note == _ENDED
            elif int(last_with_data.get(self._data_key(folder), -1)) >= self._run.step:
                answers.some_have_data = True
            else:
                continue
            answers.waiting_for.remove(rank)
            counterparts.confirm(rank, folder)
        return answers.some_have_data or not answers.waiting_for

    def _begun_key(self, folder: str) -> str:
        return f"{folder}/pass-{self._number}/begun"

    def _data_key(self, folder: str) -> str:
        return f"{folder}/pass-{self._number}/data"

    def _padding_key(self, folder: str) -> str:
        return f"{folder}/pass-{self._number}/padding/{self._run.step}"
