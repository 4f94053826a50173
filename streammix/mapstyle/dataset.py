"""Several map-style datasets as one."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from streammix.errors import ConfigError
from streammix.mapstyle.entries import checked_list
from streammix.readers.dataset import read_items


class TupleIndexDataset(Dataset[Any]):
    """Several map-style datasets as one, indexed by `(which, index)`.

    >>> dataset = TupleIndexDataset([["a", "b", "c"], ["x", "y"]])
    >>> len(dataset), dataset[(1, 0)]
    (5, 'x')
    """

    def __init__(self, datasets: Sequence[Any]) -> None:
        self._datasets = checked_list("datasets", datasets)
        for which, dataset in enumerate(self._datasets):
            if isinstance(dataset, IterableDataset | str) or not hasattr(dataset, "__getitem__"):
                raise ConfigError(
                    f"Dataset {which} must be map-style, but is a {type(dataset).__name__}. Use IndexedShards for "
                    "shards, or a Mix for streams."
                )

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def __getitem__(self, pair: tuple[int, Any]) -> Any:
        which, index = self._checked(pair)
        return self._datasets[which][index]

    def __getitems__(self, pairs: Iterable[tuple[int, Any]]) -> list[Any]:
        """Each dataset gets all its indices in one call, if it has `__getitems__`."""
        checked = [self._checked(pair) for pair in pairs]
        groups = defaultdict(list)
        for which, index in checked:
            groups[which].append(index)
        items = {which: iter(read_items(self._datasets[which], indices)) for which, indices in groups.items()}
        return [next(items[which]) for which, _ in checked]

    def _checked(self, pair: Any) -> tuple[int, Any]:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and hasattr(pair[0], "__index__")):
            raise TypeError(
                f"A TupleIndexDataset takes (which, index), but got {pair!r:.80}. Give its DataLoader "
                "batch_sampler=FixedCountSampler(...)."
            )
        which = operator.index(pair[0])
        if not 0 <= which < len(self._datasets):
            raise IndexError(f"There is no dataset {which}: they are numbered 0 to {len(self._datasets) - 1}.")
        if not hasattr(pair[1], "__index__"):
            return which, pair[1]  # a key, for the dataset to judge

        index = operator.index(pair[1])
        dataset = self._datasets[which]
        if isinstance(dataset, Sized) and not isinstance(dataset, Mapping):
            size = len(dataset)
            if not -size <= index < size:
                raise IndexError(
                    f"Dataset {which} has {size:,} samples, so it has no index {index}. List the samplers in "
                    "the order of their datasets."
                )
        return which, index
