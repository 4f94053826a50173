"""The rule of `group_by`: all items of a batch have one key."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from streammix.batching.pool_rules import BatchRequest, PoolRule, Taken


class _Choice(NamedTuple):
    key: Hashable
    is_full: bool  # enough of its items wait for a whole batch


class Grouped(PoolRule):
    """A key that cannot fill a batch is served short, but only when its oldest item may wait no longer."""

    def _arrange(self) -> None:
        super()._arrange()
        # By key, the places in the list of its items that still wait. The list itself stays as it is.
        self._groups: dict[Hashable, list[int]] = defaultdict(list)
        for place, key in enumerate(self._measures):
            self._groups[key].append(place)

    def _take(self, request: BatchRequest, taken: Taken) -> None:
        # It goes round again only if the later stages reject all items of a key.
        while not any(taken.values()):
            choice = self._choose(request, taken)
            if choice is None:
                return
            self._take_group(choice, request, taken)

    def _take_group(self, choice: _Choice, request: BatchRequest, taken: Taken) -> None:
        key = choice.key
        lacking = request.size
        while lacking:
            if key not in self._groups and choice.is_full:  # replace what the later stages rejected
                self._fill(request, taken, request.size)
            if key not in self._groups:
                return
            places = self._groups.pop(key)
            if len(places) > lacking:
                self._groups[key] = places[lacking:]
            lacking -= self._serve([self._entries[place] for place in places[:lacking]], taken)

    def _choose(self, request: BatchRequest, taken: Taken) -> _Choice | None:
        """The first key in the list that has a full batch. Keys with items of a finished pass go before all others."""
        while True:
            groups = sorted(self._groups.values())
            late_groups = [group for group in groups if group[0] < self._late]
            for group in late_groups or groups:
                if len(group) >= request.size:
                    return _Choice(self._measures[group[0]], is_full=True)
            holds_up_another_key = late_groups and max(map(len, groups)) >= 2 * request.size
            if holds_up_another_key:
                return _Choice(self._measures[late_groups[0][0]], is_full=False)
            if not self._fill(request, taken, request.size):
                return self._overdue()

    def _overdue(self) -> _Choice | None:
        """No more can come in, so serve the oldest item of the pool that stands in the way, or else any item."""
        pool = self._pools[self._last_behind]
        if pool.held:
            oldest = int(pool.waiting()[0])
            return _Choice(pool.measures[oldest], is_full=False)
        if self._measures:
            return _Choice(self._measures[0], is_full=False)
        return None
