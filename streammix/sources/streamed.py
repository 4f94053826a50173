"""What `Shards` and `Stream` share: the stages that change the number of samples, and a pass outside a mix."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from msgspec.structs import replace
from torch.utils.data import IterableDataset

from streammix.errors import ConfigError
from streammix.pipeline.feed import Source
from streammix.pipeline.packing import Packing
from streammix.pipeline.stage import OnError, Stage
from streammix.plan.blueprint import Blueprint
from streammix.plan.layout import DEFAULT_BUFFER
from streammix.plan.quota import Span
from streammix.plan.recipe import Recipe
from streammix.run.lane import LocalSupply
from streammix.run.ranks import Ranks
from streammix.run.run import Run
from streammix.settings import byte_size, whole_number
from streammix.sources.staged import Staged

_TAKEN_AT_ONCE = 32


class Streamed(Staged, IterableDataset[Any]):
    def __init__(self, source: Source, ranks: Ranks, seed: int = 0, counted: bool = False) -> None:
        super().__init__(source)
        self._ranks, self._seed, self._counted = ranks, seed, counted

    def __iter__(self) -> Iterator[Any]:
        (topology, worker), epoch = self._ranks.in_worker(), self._epoch.get()
        name = str(epoch)  # a source's seed is derived from its name
        facts, recipe = {name: self._source.facts(self._counted)}, Recipe.of([name], [_TAKEN_AT_ONCE])
        blueprint = Blueprint(facts, recipe, self._seed, byte_size("buffer", DEFAULT_BUFFER), None, None, "once", False)
        state = blueprint.start(topology)
        source = state.sources[name]
        state.sources[name] = replace(source, deal=replace(source.deal, planned=(Span(0, 0, 0),), next_pass=epoch))
        for parcel in Run(LocalSupply({name: self._source}, blueprint, alone=True), state, topology).batches(worker):
            yield from parcel.batch.get(name, ())

    def select(
        self, keep: Callable[..., object], *, rng: bool = False, threads: int = 1, on_error: OnError | None = None
    ) -> Self:
        """Keep the samples for which `keep(sample)` is true. In a mix, the others are replaced from this source.

        Args:
            rng, threads, on_error: as for `map`.
        """
        return self._then(Stage.of("select", keep, "filter", rng=rng, threads=threads, on_error=on_error))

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

    def pack_tokens(self, length: int, *, field: str, separator: int | None = None) -> Self:
        """Join the token sequences in `field` into rows of exactly `length`, so that counts are exact token shares.

        A document that does not fit goes on in the next row. Beside `field`, a row has `document_ids` (0, 1, ... for
        the documents in it) and `position_ids` (from 0 in each of them).

        Args:
            separator: a token to put after each document.
        """
        if not isinstance(field, str):
            raise ConfigError(f"field must be the name of the tokens' field, but is {field!r}.")
        ending = None if separator is None else whole_number("separator", separator, 0)
        packing = Packing(whole_number("length", length, 1), field, ending)
        return self._then(Stage("pack_tokens", packing.document, "packed", settings=packing))
