"""Flat token files as a source."""

import copy
import os
from collections.abc import Mapping
from typing import Any, Self

from streammix.catalog.token_files import TokenFiles
from streammix.readers.row_block import RowFields
from streammix.readers.tokens import TokenData
from streammix.runtime.ranks import Ranks
from streammix.settings import Cache, Limits, whole_number
from streammix.sources.staged import stage_method
from streammix.sources.streamed import Streamed, check_shuffle
from streammix.stages.source import Source
from streammix.stages.stage import Pipeline, StageCall
from streammix.storage.listing import Urls
from streammix.storage.store import Access


class Tokens(Streamed):
    """Flat token files as rows of `length` int64 tokens, on a disk or in a bucket, shuffled across the files.

    It reads the files of Megatron, llm.c, nanoGPT, datatrove, OLMo and `numpy.save`. They are counted from their
    sizes, so it needs no index and seeks at once. Rows do not cross files.

    >>> import numpy, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     numpy.array([5, 6, 0, 7, 8, 9], "uint16").tofile(f"{folder}/0.bin")
    ...     row = next(iter(Tokens(folder, 3, dtype="uint16", separator=0, targets="targets", shuffle=False)))
    >>> row["input_ids"].tolist(), row["targets"].tolist(), row["position_ids"].tolist()
    ([5, 6, 0], [6, 0, -100], [0, 1, 2])

    Args:
        urls: a path, folder, glob, brace pattern or fsspec URL, or a list of them.
        dtype: the tokens' stored type, such as "uint16". It is needed where no header, .idx or .metadata states it.
        separator: the token that ends a document. Rows then have `document_ids` and `position_ids`, as packed ones do.
        field: the name of the tokens in a row.
        targets: names a field for each token's next token. It is -100 at a separator and at a file's last token.
        shuffle: False keeps the stored order within each worker's share.
        storage_options: for fsspec, such as credentials or an endpoint.
        cache: a folder or `Cache` that keeps remote bytes on a local disk.
    """

    def __init__(
        self,
        urls: Urls,
        length: int,
        *,
        dtype: Any = None,
        separator: int | None = None,
        field: str = "input_ids",
        targets: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
        limits: Limits | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_shuffle(shuffle)
        ranks = Ranks(rank, world_size)
        seed = whole_number("seed", seed, 0)
        fields = RowFields.of(length, field, separator, targets)
        access = Access.of(storage_options, cache, limits)
        data = TokenData(TokenFiles(urls, access, length, dtype), fields, shuffle)
        call = StageCall("Tokens", {"field": field, "separator": fields.separator, "targets": targets})
        source = Source(data, Pipeline(limits=access.limits, calls=(call,)))
        super().__init__(source, ranks, seed, counted=True)

    def count(self) -> int:
        """The number of stored rows, whatever the stages make of them."""
        return self._data.files.rows

    @stage_method
    def split(self, start: float, stop: float) -> Self:
        """That contiguous part of each file's rows: `split(0, 0.999)` to train on, `split(0.999, 1)` to hold out."""
        data = copy.copy(self._data)
        data.files = data.files.split(start, stop)
        return self._with_data(data)

    @property
    def _data(self) -> TokenData:
        data = self._source.data
        assert isinstance(data, TokenData)
        return data
