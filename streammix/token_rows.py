"""The arithmetic of rows of tokens, on a whole batch at once.

A *segment* is the part of a document that lies in one row. With rows of 4 and the separator 0:

    tokens          5  6  0  7  |  8  0  9  3       and then 4
    document_ids    0  0  0  1  |  0  0  1  1
    position_ids    0  1  2  0  |  0  1  0  1
    targets         6  0  -  8  |  0  -  3  4       where - is NO_TARGET
    cu_seqlens      0, 3, 4, 6, 8
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streammix.integers import Numbers

NO_TARGET = -100  # what torch's cross entropy ignores
PADDING = -1  # in `document_ids`
ID_FIELDS = ("document_ids", "position_ids")


def positions_in(sizes: Numbers) -> Numbers:
    """Each token's place in its segment, for segments of these sizes that lie end to end.

    >>> positions_in(np.array([3, 1, 2])).tolist()
    [0, 1, 2, 0, 0, 1]
    """
    starts = sizes.cumsum() - sizes
    positions: Numbers = starts.repeat(sizes)
    np.subtract(np.arange(len(positions)), positions, out=positions)
    return positions


def bounds_by_separator(tokens: NDArray[Any], separator: int) -> Numbers:
    """Like `cu_seqlens_of`, for `[rows, length]` tokens in which `separator` ends each document.

    >>> bounds_by_separator(np.array([[5, 6, 0, 7], [8, 0, 9, 3]]), 0).tolist()
    [0, 3, 4, 6, 8]
    """
    return _bounds(tokens == separator)


def ids_by_bounds(bounds: Numbers, length: int) -> tuple[Numbers, Numbers]:
    """The `document_ids` and `position_ids` of rows without padding.

    >>> [ids.tolist() for ids in ids_by_bounds(np.array([0, 3, 4, 6, 8]), 4)]
    [[[0, 0, 0, 1], [0, 0, 1, 1]], [[0, 1, 2, 0], [0, 1, 0, 1]]]
    """
    sizes = bounds[1:] - bounds[:-1]
    rows, starts = np.divmod(bounds[:-1], length)  # of each segment
    numbers = np.arange(len(rows)) - rows.searchsorted(rows)
    positions = starts.repeat(sizes).reshape(-1, length)
    np.subtract(np.arange(length), positions, out=positions)
    return numbers.repeat(sizes).reshape(-1, length), positions


def targets_of_document(values: Numbers) -> Numbers:
    """One document's values, each moved to the token before it. The last axis is that of the tokens."""
    targets = np.empty_like(values)
    targets[..., :-1] = values[..., 1:]
    targets[..., -1] = NO_TARGET
    return targets


def cu_seqlens_of(document_ids: NDArray[Any]) -> NDArray[np.int32]:
    """Where each segment begins in the flattened batch, and where the last one ends. A row's padding is one segment.

    >>> cu_seqlens_of(np.array([[0, 0, 0, 1], [0, 0, -1, -1]])).tolist()
    [0, 3, 4, 6, 8]
    """
    is_last = np.empty(document_ids.shape, bool)
    np.not_equal(document_ids[:, :-1], document_ids[:, 1:], out=is_last[:, :-1])
    return _bounds(is_last).astype(np.int32)


def _bounds(is_last: NDArray[np.bool_]) -> Numbers:
    """0, and the flat place after each segment. It marks each row's last token in `is_last`."""
    is_last[:, -1] = True
    return np.concatenate(([0], is_last.ravel().nonzero()[0] + 1))
