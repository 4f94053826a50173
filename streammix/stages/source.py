"""A source as the runtime sees it: its data, and the stages that run on that."""

from typing import NamedTuple

from msgspec.structs import replace

from streammix.order.source_info import SourceInfo
from streammix.readers.reader import Data
from streammix.stages.stage import Pipeline


class Source(NamedTuple):
    data: Data
    pipeline: Pipeline
    only_alone: tuple[str, ...] = ()  # the options that it was given and that a mix decides itself

    def __repr__(self) -> str:
        return f"{self.data!r}{self.pipeline!r}"

    def info(self, counted: bool) -> SourceInfo:
        info = self.data.info(counted, self.pipeline.skips)
        computable = info.kind == "counted" and self.pipeline.keeps_count
        return replace(info, computable=computable, may_drop=self.pipeline.may_drop)

    @property
    def draws(self) -> bool:
        """Whether it may draw from the global generators, so that serving it needs `randomness.borrowed()`."""
        return self.data.draws or self.pipeline.draws
