"""The base class of the sources whose samples have a lasting identity, by which they can be split."""

from typing import Self

from streammix.errors import ConfigError
from streammix.readers.indexed import IndexedData
from streammix.readers.shards import ShardData
from streammix.sources.staged import Staged, stage_method
from streammix.sources.streamed import Streamed
from streammix.stages.subsets import Split


class Splittable(Streamed):
    @stage_method
    def split(self, start: float, stop: float, *, by: str | None = None) -> Self:
        """Keep the samples whose hash lies in this part of 0 to 1. A sample stays in its part when data is added.

        >>> from streammix import Shards
        >>> digits = Shards("shards/printed")
        >>> len(list(digits.split(0, 0.9))) + len(list(digits.split(0.9, 1)))
        200

        Args:
            by: the field to hash, so that samples with the same text or whole number in it stay together. By default
                it is a tar's key, a row's file name and place, or a dataset's index. The stored samples are then
                split before any other stage runs.
        """
        data, pipeline = self._source.data, self._source.pipeline
        split = Split.of(start, stop)
        if any(stage.name == "split" for stage in pipeline.stages):
            raise ConfigError(
                "This source is split already, and a second split would not be a part of the first. Take each part "
                "from the whole source: split(0, 0.8), split(0.8, 0.9) and split(0.9, 1)."
            )
        if isinstance(data, IndexedData) and isinstance(data.dataset, Staged) and by in (None, "__key__"):
            raise ConfigError(
                "Split here, an IndexedShards would not give the parts that Shards gives of the same files, so "
                "held-out samples would leak into training. Write Shards(urls).split(...) instead."
            )
        stage = split.stage(by, has_rows=isinstance(data, ShardData) and data.shards.format.has_rows)
        if by is None:
            return self._then(stages=(stage, *pipeline.stages), fraction=split.fraction)
        return self._then(stage, fraction=split.fraction)
