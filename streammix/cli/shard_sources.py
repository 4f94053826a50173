"""A source's stored data, as `check`, `index` and `plan` look at it, wherever the source was written down."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from streammix.catalog.shardset import IndexOption, ShardSet
from streammix.catalog.sidecars import Sidecars
from streammix.catalog.token_files import TokenFiles
from streammix.cli.arguments import names_a_mix, read_mix, urls_by_source
from streammix.cli.python_mix import python_mix
from streammix.errors import ConfigError
from streammix.fields import Fields
from streammix.spec.mixfile import Join

if TYPE_CHECKING:
    from streammix.mix import Mix
    from streammix.stages.source import Source


class ListedJoin(NamedTuple):
    sidecars: Sidecars
    missing: str  # as `Shards.join` takes it


@dataclass(frozen=True)
class ShardSource:
    shards: ShardSet
    skips: bool = False  # on_error="skip"
    required: Fields | None = None  # fields=
    joins: tuple[ListedJoin, ...] = ()

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], joins: tuple[Join, ...] = ()) -> Self:
        """From the arguments of `Shards`. It lists the shards, and needs no torch."""
        required = None
        if "fields" in arguments:
            required = Fields.of(arguments["fields"], "fields")
        shards = ShardSet.of(arguments)
        listed_joins = []
        for join in joins:
            sidecars = Sidecars(shards, ShardSet.of(join.sidecars), join.on, skips=False)
            listed_joins.append(ListedJoin(sidecars, join.missing))
        return cls(shards, arguments.get("on_error") == "skip", required, tuple(listed_joins))

    @classmethod
    def from_source(cls, source: "Source") -> Self | None:
        """None if it is not a `Shards`."""
        from streammix.readers.shards import ShardData

        if not isinstance(source.data, ShardData):
            return None
        required = None
        missing_rules = []
        for call in source.pipeline.calls:
            if call.method == "fields=":
                required = Fields(call.arguments["fields"])
            elif call.method == "join":
                missing_rules.append(call.arguments.get("missing", "raise"))
        joins = tuple(ListedJoin(*join) for join in zip(source.data.sidecars, missing_rules, strict=True))
        return cls(source.data.shards, source.pipeline.skips, required, joins)

    def with_index(self, index: IndexOption) -> Self:
        return replace(self, shards=self.shards.with_index(index))


class TokenSource(NamedTuple):
    files: TokenFiles
    separator: int | None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """From the arguments of `Tokens`. It lists the files, and needs no torch."""
        return cls(TokenFiles.of(arguments), arguments.get("separator"))


StoredSource = ShardSource | TokenSource


def token_sources_among(sources: Mapping[str, "Source"]) -> dict[str, TokenSource]:
    from streammix.readers.tokens import TokenData

    return {
        name: TokenSource(source.data.files, source.data.fields.separator)
        for name, source in sources.items()
        if isinstance(source.data, TokenData)
    }


def shard_sources_among(sources: Mapping[str, "Source"]) -> dict[str, ShardSource]:
    found = {name: ShardSource.from_source(source) for name, source in sources.items()}
    return {name: source for name, source in found.items() if source is not None}


def read_stored_sources(
    words: list[str], storage_options: Mapping[str, Any], *, index: str | None = None, with_joins: bool = True
) -> dict[str, StoredSource]:
    """From a command's URLS: paths and URLs, or a mix in any of its forms.

    Args:
        index: replaces each source's own `index=`.
        with_joins: False spares listing the sidecars of a mix file.
    """
    mix = python_mix(words, storage_options)
    if mix is not None:
        return _stored_sources_of(mix, index)

    joins: dict[str, list[Join]] = {}
    token_sources: set[str] = set()
    if names_a_mix(words):
        mix_file = read_mix(words, storage_options)
        tables = mix_file.sources
        token_sources = mix_file.token_sources
        if with_joins:
            joins = mix_file.joins
    else:
        options = storage_options or None
        tables = {name: {"urls": urls, "storage_options": options} for name, urls in urls_by_source(words).items()}
    if index:
        tables = {name: table | {"index": index} for name, table in tables.items()}
    sources: dict[str, StoredSource] = {}
    for name, table in tables.items():
        if name in token_sources:
            sources[name] = TokenSource.from_arguments(table)
        else:
            sources[name] = ShardSource.from_arguments(table, tuple(joins.get(name, ())))
    return sources


def _stored_sources_of(mix: "Mix", index: str | None) -> dict[str, StoredSource]:
    from streammix.mix import lane_factory_of

    sources = lane_factory_of(mix).sources
    shard_sources = shard_sources_among(sources)
    if index:
        shard_sources = {name: source.with_index(index) for name, source in shard_sources.items()}
    found: dict[str, StoredSource] = {**shard_sources, **token_sources_among(sources)}
    if not found:
        raise ConfigError("No source of this mix is a Shards or Tokens. Name the shards by their paths or URLs.")
    for name in sources:
        if name not in found:
            print(f"{name} is left out, since it is not a Shards or Tokens.", file=sys.stderr)
    return {name: found[name] for name in sources if name in found}
