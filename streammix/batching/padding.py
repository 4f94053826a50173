"""Fill up the batches of a lane whose sources end, under until="once" and pad=True."""

from collections.abc import Callable, Mapping
from functools import cache

from streammix.stages.feed import with_pad
from streammix.stages.items import Picked

_NOTHING = Picked([], [], [])


class Padding:
    """A source repeats its last sample of the batch, which has that batch's shape and key, or else a spare one.

    Args:
        find_spare: gives one sample of the named source, the same after any resume.
    """

    def __init__(self, find_spare: Callable[[str], Picked]) -> None:
        self._spare_of = cache(find_spare)

    def filled(self, asked: Mapping[str, Picked], wanted: Mapping[str, int]) -> dict[str, Picked]:
        """With at least the `wanted` samples of each source, and `__pad__` in all."""
        return {name: self._filled(name, asked.get(name, _NOTHING), count) for name, count in wanted.items() if count}

    def _filled(self, name: str, picked: Picked, count: int) -> Picked:
        samples = [with_pad(sample, False) for sample in picked.samples]
        lacking = count - len(samples)
        if lacking <= 0:
            return picked._replace(samples=samples)
        repeated = picked if samples else self._spare_of(name)
        samples += [with_pad(repeated.samples[-1], True) for _ in range(lacking)]
        return Picked(
            samples,
            picked.urls + repeated.urls[-1:] * lacking,
            picked.keys + repeated.keys[-1:] * lacking,
            lacking,
            [*picked.documents, *list(repeated.documents[-1:]) * lacking],
        )
