"""Read a TOML mix file into plain, checked data. It runs no code and opens no shard."""

import glob
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streammix.errors import ConfigError, placed
from streammix.mixing.weights import WeightSchedule
from streammix.settings import Cache, Limits, byte_size
from streammix.spec.mixfile.amounts import take_amounts
from streammix.spec.mixfile.keys import CACHE, JOIN, LIMITS, SOURCE, TOP, Kind, arguments_in, check, checked, nearest
from streammix.spec.mixfile.stages import Stages, take_stages, with_stages
from streammix.spec.terms import terms_and_weight_schedule
from streammix.storage.files import is_local, printable, redact

FORMAT = 1
_LARGEST_FILE = 16_000_000

StageFns = Mapping[str, Callable[[Any], Any]]


class Join(NamedTuple):
    sidecars: dict[str, Any]  # the arguments of Shards
    on: str | None
    missing: str


@dataclass(frozen=True)
class MixFile:
    sources: dict[str, dict[str, Any]]  # for each name, the arguments of Shards
    options: dict[str, Any]  # the other arguments of Mix
    stages: dict[str, Stages] = field(default_factory=dict)  # of the sources that have any
    joins: dict[str, list[Join]] = field(default_factory=dict)  # likewise

    def opened(self, name: str, shards: Callable[..., Any], **overrides: Any) -> Any:
        """A source with its joins and stages. `overrides` are arguments of `shards`."""
        with placed(name):
            source = shards(**self.sources[name] | overrides)
            for join in self.joins.get(name, ()):
                source = source.join(shards(**join.sidecars), on=join.on, missing=join.missing)
            return with_stages(source, self.stages.get(name, {}))

    def arguments(self, shards: Callable[..., Any], stages: StageFns | None, overrides: Mapping[str, Any]) -> Any:
        """The arguments of Mix, with each source opened by `shards` and passed through its function in `stages`."""
        if not isinstance(stages, Mapping | None) or not all(map(callable, (stages or {}).values())):
            raise ConfigError(f"stages must be a dict of source name to function, but is {stages!r:.80}.")
        stages = stages or {}
        for name in stages.keys() - self.sources.keys():
            raise ConfigError(f"stages names {name!r}, which is not a source. {nearest(str(name), self.sources)}")
        sources = {}
        for name in self.sources:
            source = self.opened(name, shards)
            sources[name] = stages[name](source) if name in stages else source
            if sources[name] is None:
                raise ConfigError(f"stages[{name!r}] returned None. It must return the source with its stages added.")
        if overrides.get("one_source", self.options.get("one_source")):
            replaces = {"counts": {"batch_size"}, "batch_size": {"counts"}}
        else:
            replaces = {"counts": {"weights", "batch_size", "batch_length"}, "weights": {"counts"}}
        replaced = {option for given in overrides for option in replaces.get(given, ())}
        replaced |= {"steps_per_epoch"} if overrides.get("until") == "once" else set()
        kept = {option: value for option, value in self.options.items() if option not in replaced}
        return {"sources": sources, **kept, **overrides}

    @property
    def needs_length(self) -> bool:
        return bool(self.options.get("pad", True) and not self.options.get("steps_per_epoch"))

    def weight_schedule(self) -> tuple[WeightSchedule, tuple[int, ...]]:
        """With the blueprint's `sizes`."""
        given = [self.options.get(key) for key in ("counts", "weights", "batch_size")]
        batch_length, one_source = self.options.get("batch_length"), self.options.get("one_source", False)
        return terms_and_weight_schedule(list(self.sources), given[0], given[1], given[2], batch_length, one_source)[1:]


def read_mix_file(path: str | os.PathLike[str]) -> MixFile:
    path = os.path.expanduser(path)
    with placed(printable(redact(path))):
        document = _parse(path)
        if type(version := document.get("format")) is int and version > FORMAT:
            raise ConfigError(f"it has format {version}, but this release reads format {FORMAT}. Upgrade streammix.")
        options = checked(document, TOP, "")
        options.pop("format", None)
        if not (tables := options.pop("sources", None)):
            raise ConfigError('it has no source. Add a table [sources.NAME] with urls = "..." and count = N.')
        if "buffer" in options:
            byte_size("buffer", options["buffer"])
        if options.get("until") == "once" and "steps_per_epoch" in options:
            raise ConfigError('until = "once" sets the epoch\'s length itself. Leave steps_per_epoch out.')
        if not options.get("pad", True) and options.get("until") != "once":
            raise ConfigError('pad = false is for evaluation. Add until = "once", or leave pad out.')
        mix_file = MixFile({}, options)
        for name, table in tables.items():
            _add_source(mix_file, name, table, os.path.dirname(path))
        options.update(take_amounts(mix_file.sources, options))
        mix_file.weight_schedule()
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
    place = f"sources.{printable(name)}"
    if not name or not name.isprintable():
        raise ConfigError(f"A source's name must be printable text, but one is {name!r}.")
    check(table, Kind(dict[str, Any], "a table with urls and count, written [sources.NAME]"), place)
    source = checked(table, SOURCE, f"{place}.")
    if "urls" not in source:
        raise ConfigError(f"{place} has no urls. Give it a path, folder, glob, brace pattern or URL.")
    joins = source.pop("join", [])
    for number, join in enumerate([joins] if isinstance(joins, dict) else joins, 1):
        where = f"{place}.join" + f"[{number}]" * isinstance(joins, list)
        sidecars = _located(arguments_in(join, JOIN, where), folder, where)
        mix_file.joins.setdefault(name, []).append(
            Join(sidecars, sidecars.pop("on", None), sidecars.pop("missing", "raise"))
        )
    if stages := take_stages(source, place):
        mix_file.stages[name] = stages
    mix_file.sources[name] = _located(source, folder, place)


def _located(source: dict[str, Any], folder: str, place: str) -> dict[str, Any]:
    """With paths that start at the file's folder, and with its cache and limits made."""
    urls = [source["urls"]] if isinstance(source["urls"], str) else source["urls"]
    source["urls"] = [_beside(glob.escape(folder) if glob.has_magic(url) else folder, url) for url in urls]
    if isinstance(source.get("index"), str):
        source["index"] = _beside(folder, source["index"])
    if "cache" in source:
        given = {"folder": source["cache"]} if isinstance(source["cache"], str) else source["cache"]
        cache = checked(given, CACHE, f"{place}.cache.")
        if not is_local(cache.get("folder", "://")):
            raise ConfigError(f"{place}.cache needs a folder on a local disk.")
        with placed(f"{place}.cache"):
            source["cache"] = Cache(_beside(folder, cache.pop("folder")), **cache)
    if "limits" in source:
        limits = checked(source["limits"], LIMITS, f"{place}.limits.")
        with placed(f"{place}.limits"):
            source["limits"] = Limits(**limits)
    return source


def _beside(folder: str, url: str) -> str:
    stays = not is_local(url) or url.startswith(("file:/", "pipe:"))  # the listing refuses pipe:, with advice
    return url if stays else os.path.join(folder, os.path.expanduser(url))
