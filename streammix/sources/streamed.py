"""What the iterable sources share: the stages that change the number of samples, and a pass outside a mix."""

import dataclasses
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, Self

from msgspec.structs import replace
from torch.utils.data import IterableDataset

from streammix.checkpoint.start import first_state_alone
from streammix.errors import ConfigError
from streammix.plan import Topology
from streammix.readers.lane_stores import files_as_bytes
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.rank_checks import RankChecks
from streammix.runtime.ranks import Ranks
from streammix.runtime.run import Run
from streammix.sources.alone import Pass
from streammix.sources.planning import reads_less_by_index, traits_of
from streammix.sources.staged import Staged, stage_method
from streammix.spec.mix_spec import MixSpec
from streammix.spec.planning import unchecked_plan
from streammix.stages.packing import DocumentSize, Packing
from streammix.stages.source import Source
from streammix.stages.stage import OnError, Pooling, Stage
from streammix.stages.subsets import reading_only

_TAKEN_AT_ONCE = 32


def check_shuffle(shuffle: object) -> None:
    if not isinstance(shuffle, bool):
        raise ConfigError(f"shuffle must be True or False, but is {shuffle!r}. Mix(buffer=...) sets how well.")


class Streamed(Staged, IterableDataset[Any]):
    def __init__(self, source: Source, ranks: Ranks, seed: int = 0, counted: bool = False) -> None:
        only_alone: tuple[str, ...] = ()  # the options that a mix refuses, since it has its own
        if ranks.given:
            only_alone += ("rank=", "world_size=")
        if seed:
            only_alone += ("seed=",)
        super().__init__(source._replace(only_alone=only_alone))
        self._ranks = ranks
        self._seed = seed
        self._counted = counted

    def __iter__(self) -> Iterator[Any]:
        topology, worker = self._ranks.in_worker()
        return Pass(partial(self._samples_of, topology, worker), self._epochs, topology.world_size > 1)

    def _samples_of(self, topology: Topology, worker: int, epoch: int) -> Generator[Any, None, None]:
        name = str(epoch)  # a source's seed is derived from its name
        sources = {name: self._source}
        spec = MixSpec((name,), counts=[_TAKEN_AT_ONCE], until="once", pad=False, seed=self._seed)
        plan = unchecked_plan(spec, traits_of(sources))
        counted = self._counted or reads_less_by_index(self._source)
        plan = replace(plan, sources={name: self._source.info(counted)})
        state = first_state_alone(plan, topology, epoch)
        checks = RankChecks(plan, topology)
        may_have_lazy_files = plan.sources[name].lazy or any(stage.opens for stage in self._source.pipeline.stages)
        for message in Run(LocalLaneFactory(sources, plan, alone=True), state, topology).batches(worker):
            checks.note_batch()
            samples = message.batch.get(name, ())
            if may_have_lazy_files:
                samples = map(files_as_bytes, samples)
            yield from samples
        checks.note_end()

    @stage_method
    def select(
        self,
        keep: Callable[..., object],
        *,
        reads: str | Iterable[str] | None = None,
        rng: bool = False,
        threads: int = 1,
        on_error: OnError | None = None,
    ) -> Self:
        """Keep the samples for which `keep(sample)` is true. In a mix, the others are replaced from this source.

        Args:
            reads: the only fields that `keep` is given, beside `__key__`. Where the index and the joined files hold
                them all, rejected samples are not fetched. `keep` may then be called twice for a sample.
            rng, threads, on_error: as for `map`.
        """
        stage = Stage.of("select", keep, "filter", rng=rng, threads=threads, on_error=on_error)
        if reads is not None:
            stage = reading_only(stage, reads)
        return self._then(stage)

    @stage_method
    def flat_map(
        self, fn: Callable[..., Iterable[Any]], *, rng: bool = False, threads: int = 1, on_error: OnError | None = None
    ) -> Self:
        """Replace each sample with the samples that `fn(sample)` returns or yields.

        A resume calls `fn` again on a sample that was half served, so it must give the same outputs again.

        >>> from streammix import Stream
        >>> list(Stream(["a b", "c"], split=True).flat_map(str.split))
        ['a', 'b', 'c']

        Args:
            rng, threads, on_error: as for `map`.
        """
        return self._then(Stage.of("flat_map", fn, "many", rng=rng, threads=threads, on_error=on_error))

    @stage_method
    def pack_tokens(
        self,
        length: int,
        *,
        field: str,
        separator: int | None = None,
        also: Mapping[str, float] | None = None,
        whole: bool = False,
        pad_token: int = 0,
        targets: str | None = None,
        keep: str | Iterable[str] = (),
    ) -> Self:
        """Join the token sequences in `field` into rows of exactly `length`, so that counts are exact token shares.

        A document that does not fit goes on in the next row. Beside `field`, a row has `document_ids` (0, 1, ... for
        the documents in it, and -1 for padding) and `position_ids` (from 0 in each of them).

        >>> from streammix import Stream
        >>> chats = Stream([{"ids": [5, 6, 7], "labels": [-100, 6, 7]}], split=True)
        >>> [row] = chats.pack_tokens(4, field="ids", also={"labels": -100}, whole=True)
        >>> row["ids"].tolist(), row["labels"].tolist(), row["document_ids"].tolist()
        ([5, 6, 7, 0], [-100, 6, 7, -100], [0, 0, 0, -1])

        Args:
            separator: a token to put after each document.
            also: fields whose last axis is aligned with `field`, each with its filler for padding and the separator.
            whole: split no document that fits a row, and pad instead.
            pad_token: what `field` is padded with.
            targets: a field for each token's next token, which is -100 at a document's end and in padding. If it
                names a field of `also`, that field is shifted instead.
            keep: with `whole=True`, fields such as images that stay with their document. A row has one list of each:
                its documents' values in order, with lists joined. A document that exceeds a row is then an error.
        """
        packing = Packing.of(length, field, separator, also, whole, pad_token, targets, keep)
        stages = [Stage("pack_tokens", packing.document, "packed", settings=packing)]
        if whole:
            stages.append(Stage("fit_rows=", DocumentSize.of, "pooled", settings=Pooling("whole=True")))
        return self._then(*stages)

    @stage_method
    def shuffle(self, pool: int) -> Self:
        """Mix what `flat_map` or `pack_tokens` put out, within `pool` items at a time."""
        pooling = Pooling("shuffle", None, Pooling.checked_size(pool))
        return self._then(Stage("shuffle", _nothing, "pooled", settings=pooling))

    @stage_method
    def sort_by(self, length: Callable[[Any], float], *, pool: int | None = None) -> Self:
        """Have this source's part of each batch hold samples of like `length(sample)`, alike on all ranks.

        >>> from streammix import Mix, Stream
        >>> words = Stream(["a", "three", "I", "seven"], split=True).sort_by(len)
        >>> sorted(map(sorted, Mix([words], [2], steps_per_epoch=2, collate_fn=list)))
        [['I', 'a'], ['seven', 'three']]

        Args:
            pool: how many samples are sorted together. By default 4,096, or as many as fit the mix's `buffer`.
        """
        return self._pooled("sort_by", length, pool)

    @stage_method
    def group_by(self, key: Callable[[Any], Hashable], *, pool: int | None = None) -> Self:
        """Have each batch hold samples of one `key(sample)`, which later stages find in `__group__`.

        A key that is too rare to fill a batch in time gets a short one.

        Args:
            key: gives text, a number, None or a tuple of them.
            pool: how many samples may wait for their batch. By default 4,096, or as many as fit the mix's `buffer`.
        """
        return self._pooled("group_by", key, pool)

    def _pooled(self, rule: Literal["sort_by", "group_by"], function: Callable[[Any], Any], pool: int | None) -> Self:
        if pool is not None:
            pool = Pooling.checked_size(pool)
        stage = Stage.of(rule, function, "pooled", custom=False)
        return self._then(dataclasses.replace(stage, settings=Pooling(rule, pool)))


def _nothing(sample: Any) -> None:
    return None
