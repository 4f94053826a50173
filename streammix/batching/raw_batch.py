"""What a lane makes, and a collator takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from streammix.order.cursor import Cursor
from streammix.stages.items import Names
from streammix.stages.ledger import Skip, Tally


class RawBatch(NamedTuple):
    """A batch before collation. All its dicts are by source."""

    samples: Mapping[str, Sequence[Any]]  # in source order, without the sources whose count is 0
    cursors: dict[str, Cursor]  # of every source, after this batch
    tallies: dict[str, Tally]  # since the lane was opened
    names: dict[str, Names]
    skips: list[Skip]  # since the batch before
    ended: bool = False  # the lane has no more data
    documents: Mapping[str, Sequence[Names]] = {}  # of each sample, where the samples are rows of documents
    is_padding: bool = False  # all its samples are repeats, in a pass that pads until all ranks have ended
