"""Run the stages that follow a pool on the items that leave it."""

from collections.abc import Sequence

from streammix.errors import placed
from streammix.hashing import derive
from streammix.readers.reader import LaneContext
from streammix.stages.barren import BarrenWatchAfterPool
from streammix.stages.chain import Given, chain
from streammix.stages.items import Gap, Item
from streammix.stages.ledger import Ledger
from streammix.stages.step import Step


class StagesAfterPool:
    """They only map and filter, so they have no part in the cursor."""

    def __init__(self, steps: Sequence[Step], lane: LaneContext, ledger: Ledger) -> None:
        self._lane = lane
        self._ledger = ledger
        self._has_steps = bool(steps)
        self._draws = any(step.stage.randomness == "global" for step in steps)
        self._input = Given([])
        self._last_operator = chain(self._input, steps, depends_on_batch=True)
        self._barren_watch = BarrenWatchAfterPool()

    def run(self, items: list[Item]) -> list[Item]:
        """The items that the stages keep, with their new values."""
        if not self._has_steps or not items:
            return items
        if self._draws:
            for item in items:
                item.random_state = derive(item.seed(self._lane.seed), "pooled", item.tokens)
        kept = []
        with placed(self._lane.name):
            self._input.items = items
            self._last_operator.take(len(items))  # it changes them in place
            self._input.items = []
            for item in items:
                if type(item.value) is Gap:
                    self.note_gap(item)
                else:
                    self._barren_watch.rejected_in_a_row = 0
                    kept.append(item)
        return kept

    def note_gap(self, item: Item) -> None:
        """Count an item that reached the pool and was then rejected, or raise its error."""
        self._ledger.seen -= 1  # it was counted on its way in, and `note` counts it again
        self._ledger.note(item.value, item.url, item.key)
        self._barren_watch.note_rejected(item)
