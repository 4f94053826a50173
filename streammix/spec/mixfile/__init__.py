"""Read a TOML mix file into plain, checked data. It runs no code and opens no shard."""

import glob
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from streammix.errors import ConfigError, placed
from streammix.settings import Cache, Limits
from streammix.spec.mix_spec import MixSpec, check_source_name
from streammix.spec.mixfile.amounts import take_amounts
from streammix.spec.mixfile.checking import check_value, checked_arguments, checked_table
from streammix.spec.mixfile.keys import CACHE, JOIN, LIMITS, ONLY_FOR_SHARDS, SOURCE, TOKENS, TOP
from streammix.spec.mixfile.stage_tables import StageTables, take_stages
from streammix.spec.value_types import Table, ValueType
from streammix.storage.files import is_local, printable, redact

FORMAT = 1
_LARGEST_FILE = 16_000_000
_SOURCE_TABLE = ValueType(Table, "a table with urls and count, written [sources.NAME]")


class Join(NamedTuple):
    sidecars: dict[str, Any]  # the arguments of Shards
    on: str | None
    missing: Literal["raise", "drop", "keep"]


@dataclass(frozen=True)
class MixFile:
    sources: dict[str, dict[str, Any]]  # for each name, the arguments of Shards or Tokens
    options: dict[str, Any]  # the other arguments of Mix, as far as the file gives them
    stages: dict[str, StageTables] = field(default_factory=dict)  # of the sources that have any
    joins: dict[str, list[Join]] = field(default_factory=dict)  # likewise
    token_sources: set[str] = field(default_factory=set)  # the names of those that are Tokens

    def spec(self) -> MixSpec:
        """Raises what `Mix` would raise for these options."""
        return MixSpec(tuple(self.sources), **self.options)

    def options_with(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """An override also removes the file's options that would clash with it, as counts= does its weights."""
        if overrides.get("one_source", self.options.get("one_source")):
            clashes = {"counts": {"batch_size"}, "batch_size": {"counts"}}
        else:
            clashes = {"counts": {"weights", "batch_size", "batch_length"}, "weights": {"counts"}}
        removed = {option for override in overrides for option in clashes.get(override, ())}
        if overrides.get("until") == "once":
            removed.add("steps_per_epoch")
        kept = {option: value for option, value in self.options.items() if option not in removed}
        return {**kept, **overrides}


def read_mix_file(path: str | os.PathLike[str]) -> MixFile:
    path = os.path.expanduser(path)
    with placed(printable(redact(path))):
        document = _parse(path)
        version = document.get("format")
        if type(version) is int and version > FORMAT:
            raise ConfigError(f"it has format {version}, but this release reads format {FORMAT}. Upgrade streammix.")
        options = checked_table(document, TOP, "")
        options.pop("format", None)
        tables = options.pop("sources", None)
        if not tables:
            raise ConfigError('it has no source. Add a table [sources.NAME] with urls = "..." and count = N.')

        mix_file = MixFile({}, options)
        for name, table in tables.items():
            _add_source(mix_file, name, table, os.path.dirname(path))
        options.update(take_amounts(mix_file.sources, options))
        mix_file.spec()  # here, so that an error names the file
        return mix_file


def _parse(path: str) -> dict[str, Any]:
    if not is_local(path):
        raise ConfigError("a mix file is read from a disk, not from a URL. Download it first.")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise ConfigError(f"a mix file has at most {_LARGEST_FILE:,} characters. Name shards by a pattern.")
        return tomllib.loads(text)
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"the mix file cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"a mix file is UTF-8 text, but byte {error.start:,} is not. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"it is not valid TOML: {printable(str(error))}. Write key = value, with plain spaces, text in straight "
            "quotes, and / in paths. Look out for no-break spaces and ``` lines in pasted text."
        ) from None


def _add_source(mix_file: MixFile, name: str, table: Any, folder: str) -> None:
    check_source_name(name)  # before messages show it
    place = f"sources.{printable(name)}"
    check_value(table, _SOURCE_TABLE, place)
    source = checked_table(table, SOURCE, f"{place}.")
    if "urls" not in source:
        raise ConfigError(f"{place} has no urls. Give it a path, folder, glob, brace pattern or URL.")
    if "tokens" in source:
        mix_file.token_sources.add(name)
        source = _with_tokens_arguments(source, place)
    joins = _joins(source.pop("join", []), folder, f"{place}.join")
    if joins:
        mix_file.joins[name] = joins
    stages = take_stages(source, place)
    for fetch in stages.get("fetch", ()):
        fetch["root"] = _relative_to(folder, fetch["root"])
        if "cache" in fetch:
            fetch["cache"] = _cache(fetch["cache"], folder, f"{place}.fetch.cache")
    if stages:
        mix_file.stages[name] = stages
    mix_file.sources[name] = _shards_arguments(source, folder, place)


def _with_tokens_arguments(source: Table, place: str) -> Table:
    for key in ONLY_FOR_SHARDS:
        if key in source:
            raise ConfigError(f"{place} has tokens, but {key} is for shards and not for token files. Leave it out.")
    shared = {key: value for key, value in source.items() if key != "tokens"}
    return shared | checked_arguments(source["tokens"], TOKENS, f"{place}.tokens")


def _joins(given: Table | list[Table], folder: str, place: str) -> list[Join]:
    if isinstance(given, dict):
        return [_join(given, folder, place)]
    return [_join(table, folder, f"{place}[{number}]") for number, table in enumerate(given, 1)]


def _join(table: Table, folder: str, place: str) -> Join:
    arguments = checked_arguments(table, JOIN, place)
    on = arguments.pop("on", None)
    missing = arguments.pop("missing", "raise")
    return Join(_shards_arguments(arguments, folder, place), on, missing)


def _shards_arguments(table: Table, folder: str, place: str) -> dict[str, Any]:
    """The table with paths that start at the file's folder, and with its `Cache` and `Limits` made."""
    arguments = dict(table)
    arguments["urls"] = _urls(table["urls"], folder)
    if isinstance(table.get("index"), str):
        arguments["index"] = _relative_to(folder, table["index"])
    if "cache" in table:
        arguments["cache"] = _cache(table["cache"], folder, f"{place}.cache")
    if "limits" in table:
        limits = checked_table(table["limits"], LIMITS, f"{place}.limits.")
        with placed(f"{place}.limits"):
            arguments["limits"] = Limits(**limits)
    return arguments


def _urls(given: str | list[str], folder: str) -> list[str]:
    if isinstance(given, str):
        given = [given]
    urls = []
    for url in given:
        if glob.has_magic(url):  # the folder's own name is no pattern
            urls.append(_relative_to(glob.escape(folder), url))
        else:
            urls.append(_relative_to(folder, url))
    return urls


def _cache(given: str | Table, folder: str, place: str) -> Cache:
    if isinstance(given, str):
        given = {"folder": given}
    arguments = checked_table(given, CACHE, f"{place}.")
    if "folder" not in arguments or not is_local(arguments["folder"]):
        raise ConfigError(f"{place} needs a folder on a local disk.")
    arguments["folder"] = _relative_to(folder, arguments["folder"])
    with placed(place):
        return Cache(**arguments)


def _relative_to(folder: str, url: str) -> str:
    is_path = is_local(url) and not url.startswith(("file:/", "pipe:"))  # the listing refuses pipe:, with advice
    if is_path:
        return os.path.join(folder, os.path.expanduser(url))
    return url
