"""Read a TOML mix file into plain, checked data. It runs no code, opens no shard and imports no torch."""

import glob
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from streammix.errors import ConfigError, placed
from streammix.plan.recipe import Recipe, Schedule
from streammix.settings import Cache, Limits, byte_size
from streammix.storage.files import is_local, printable, redact

FORMAT = 1
_LARGEST_FILE = 16_000_000

StageFns = Mapping[str, Callable[[Any], Any]]


class _Kind(NamedTuple):
    type: Any
    words: str


_Text = Annotated[str, msgspec.Meta(min_length=1)]
_COUNT = _Kind(Annotated[int, msgspec.Meta(ge=0)], "a whole number, 0 or more")
_POSITIVE = _Kind(Annotated[int, msgspec.Meta(ge=1)], "a whole number, 1 or more")
_NUMBER = _Kind(Annotated[float, msgspec.Meta(ge=0)], "a number, 0 or more")
_SIZE = _Kind(int | float | str, 'a number of bytes or a size such as "256MB"')
_FLAG = _Kind(bool, "true or false")
_TABLE = _Kind(dict[str, Any], "a table")
_TEXTS = _Kind(_Text | Annotated[list[_Text], msgspec.Meta(min_length=1)], "a string or a list of strings")

_TOP = {
    "format": _POSITIVE,
    "sources": _Kind(dict[str, Any], "a table for each source, written [sources.NAME]"),
    "schedule": _Kind(list[dict[str, Any]], "a list of tables, each written [[schedule]]"),
    "batch_size": _POSITIVE,
    "steps_per_epoch": _POSITIVE,
    "until": _Kind(Literal["longest", "shortest", "once"], '"longest", "shortest" or "once"'),
    "pad": _FLAG,
    "seed": _COUNT,
    "lanes": _POSITIVE,
    "rank": _COUNT,
    "world_size": _POSITIVE,
    "buffer": _SIZE,
    "by_source": _FLAG,
}
_SOURCE = {
    "urls": _TEXTS,
    "count": _Kind(_COUNT.type, f"{_COUNT.words} (for other shares, use weight)"),
    "weight": _NUMBER,
    "format": _Kind(Literal["tar", "parquet", "jsonl"], '"tar", "parquet" or "jsonl"'),
    "columns": _TEXTS,
    "shuffle": _FLAG,
    "index": _Kind(bool | _Text, "true, false or the index's location"),
    "fields": _TEXTS,
    "on_error": _Kind(Literal["raise", "skip"], '"raise" or "skip"'),
    "storage_options": _TABLE,
    "cache": _Kind(_Text | dict[str, Any], "a folder, or a table with folder and size"),
    "limits": _TABLE,
    "decode_image": _TABLE,
}
_NAME, _BOUNDS = _Kind(_Text, "a field's name"), _Kind(tuple[float, float], "two numbers, [least, most]")
_IMAGE = {
    "field": _NAME,
    "size": _Kind(int | list[int], "a side or [height, width] in pixels"),
    "to": _NAME,
    "box": _NAME,
    "crop": _Kind(Literal["center", "random"], '"center" or "random"'),
    "scale": _BOUNDS,
    "ratio": _BOUNDS,
    "flip": _FLAG,
    "threads": _POSITIVE,
    "on_error": _Kind(Literal["raise", "skip"], '"raise" or "skip"'),
}
_CACHE = {"folder": _Kind(_Text, "a path"), "size": _SIZE}
_LIMITS = {
    name: _SIZE if name.endswith("_bytes") else _NUMBER if isinstance(default, float) else _COUNT
    for name, default in vars(Limits()).items()
}
_CHANGE = {"step": _COUNT, "counts": _TABLE, "weights": _TABLE}


@dataclass(frozen=True)
class MixFile:
    sources: dict[str, dict[str, Any]]  # for each name, the arguments of Shards
    options: dict[str, Any]  # the other arguments of Mix
    images: dict[str, dict[str, Any]] = field(default_factory=dict)  # by source, the arguments of decode_image

    def arguments(self, shards: Callable[..., Any], stages: StageFns | None, overrides: Mapping[str, Any]) -> Any:
        """The arguments of Mix, with each source opened by `shards` and passed through its function in `stages`."""
        if not isinstance(stages, Mapping | None) or not all(map(callable, (stages or {}).values())):
            raise ConfigError(f"stages must be a dict of source name to function, but is {stages!r:.80}.")
        stages = stages or {}
        for name in stages.keys() - self.sources.keys():
            raise ConfigError(f"stages names {name!r}, which is not a source. {_nearest(str(name), self.sources)}")
        sources = {}
        for name, options in self.sources.items():
            with placed(name):
                source = shards(**options)
                source = source.decode_image(**self.images[name]) if name in self.images else source
            sources[name] = stages[name](source) if name in stages else source
            if sources[name] is None:
                raise ConfigError(f"stages[{name!r}] returned None. It must return the source with its stages added.")
        replaced = {"counts", "weights", "batch_size"} if "counts" in overrides else set()
        replaced |= {"counts"} if "weights" in overrides else set()
        replaced |= {"steps_per_epoch"} if overrides.get("until") == "once" else set()
        kept = {option: value for option, value in self.options.items() if option not in replaced}
        return {"sources": sources, **kept, **overrides}

    @property
    def needs_length(self) -> bool:
        return bool(self.options.get("pad", True) and not self.options.get("steps_per_epoch"))

    def recipe(self) -> Recipe:
        return Recipe.of(list(self.sources), *(self.options.get(key) for key in ("counts", "weights", "batch_size")))


def read_mix_file(path: str | os.PathLike[str]) -> MixFile:
    path = os.path.expanduser(path)
    with placed(printable(redact(path))):
        document = _parse(path)
        if type(version := document.get("format")) is int and version > FORMAT:
            raise ConfigError(f"it has format {version}, but this release reads format {FORMAT}. Upgrade streammix.")
        options = _checked(document, _TOP, "")
        options.pop("format", None)
        if not (tables := options.pop("sources", None)):
            raise ConfigError('it has no source. Add a table [sources.NAME] with urls = "..." and count = N.')
        if "buffer" in options:
            byte_size("buffer", options["buffer"])
        if options.get("until") == "once" and "steps_per_epoch" in options:
            raise ConfigError('until = "once" sets the epoch\'s length itself. Leave steps_per_epoch out.')
        if not options.get("pad", True) and options.get("until") != "once":
            raise ConfigError('pad = false is for evaluation. Add until = "once", or leave pad out.')
        sources = {name: _source(name, table, os.path.dirname(path)) for name, table in tables.items()}
        amounts = _amounts(sources, options.pop("schedule", []))
        images = {name: source.pop("decode_image") for name, source in sources.items() if "decode_image" in source}
        mix_file = MixFile(sources, options | amounts, images)
        mix_file.recipe()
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


def _checked(table: dict[str, Any], kinds: Mapping[str, _Kind], place: str) -> dict[str, Any]:
    for key, value in table.items():
        if key not in kinds:
            raise ConfigError(f"{place}{printable(key)} is not a known key. {_advice(key, kinds)}")
        _check(value, kinds[key], place + printable(key))
    return dict(table)


def _check(value: object, kind: _Kind, place: str) -> None:
    try:
        msgspec.convert(value, kind.type, builtin_types=())
    except msgspec.ValidationError:
        # Tables and storage options may hold credentials.
        shown = f"a {type(value).__name__}" if place.endswith("storage_options") else _spelled(value)
        fix = ""
        if isinstance(value, str) and get_origin(kind.type) is Literal:
            fix = " " + _nearest(value, get_args(kind.type))
        elif isinstance(value, str) and kind.words.startswith(("a whole number", "a number,", "true or")):
            fix = " Write it without quotes."
        raise ConfigError(f"{place} must be {kind.words}, but is {shown}.{fix}") from None


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        return "a table"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value[:3]))}{', ...' * (len(value) > 3)}]"
    return printable(f'"{redact(value):.80}"' if isinstance(value, str) else str(value).lower())


def _advice(key: str, kinds: Mapping[str, _Kind]) -> str:
    if kinds is _SOURCE and key in _IMAGE:
        return "It belongs in the source's decode_image = { ... }."
    if kinds is not _TOP and key in _TOP:
        return "It belongs to the whole mix: move it to the top of the file, above the first [table]."
    if kinds is not _SOURCE and kinds is not _CHANGE and key in _SOURCE:
        return "It belongs to a source: move it right under [sources.NAME]."
    if key in ("decode", "map", "flat_map", "select", "to_tuple", "pack_tokens", "stages", "collate_fn"):
        return "A mix file runs no code: pass stages= or collate_fn= to Mix.from_file."
    return _nearest(key, kinds)


def _nearest(word: str, choices: Collection[str]) -> str:
    near = get_close_matches(word, choices, 1) or get_close_matches(word.lower(), choices, 1)
    return f"Did you mean {near[0]!r}?" if near else f"The choices are {printable(', '.join(choices))}."


def _source(name: str, table: Any, folder: str) -> dict[str, Any]:
    place = f"sources.{printable(name)}"
    if not name or not name.isprintable():
        raise ConfigError(f"A source's name must be printable text, but one is {name!r}.")
    _check(table, _Kind(_TABLE.type, "a table with urls and count, written [sources.NAME]"), place)
    source = _checked(table, _SOURCE, f"{place}.")
    if "urls" not in source:
        raise ConfigError(f"{place} has no urls. Give it a path, folder, glob, brace pattern or URL.")
    urls = [source["urls"]] if isinstance(source["urls"], str) else source["urls"]
    source["urls"] = [_beside(glob.escape(folder) if glob.has_magic(url) else folder, url) for url in urls]
    if isinstance(source.get("index"), str):
        source["index"] = _beside(folder, source["index"])
    if "cache" in source:
        given = {"folder": source["cache"]} if isinstance(source["cache"], str) else source["cache"]
        cache = _checked(given, _CACHE, f"{place}.cache.")
        if not is_local(cache.get("folder", "://")):
            raise ConfigError(f"{place}.cache needs a folder on a local disk.")
        with placed(f"{place}.cache"):
            source["cache"] = Cache(_beside(folder, cache.pop("folder")), **cache)
    if "limits" in source:
        limits = _checked(source["limits"], _LIMITS, f"{place}.limits.")
        with placed(f"{place}.limits"):
            source["limits"] = Limits(**limits)
    if "decode_image" in source:
        given = _checked(source["decode_image"], _IMAGE, f"{place}.decode_image.")
        if not {"field", "size"} <= given.keys():
            raise ConfigError(f'{place}.decode_image needs a field and a size: {{ field = "jpg;png", size = 224 }}.')
    return source


def _beside(folder: str, url: str) -> str:
    stays = not is_local(url) or url.startswith(("file:/", "pipe:"))  # the listing refuses pipe:, with advice
    return url if stays else os.path.join(folder, os.path.expanduser(url))


def _amounts(sources: dict[str, dict[str, Any]], schedule: list[dict[str, Any]]) -> dict[str, Any]:
    """Take the counts or weights out of `sources`, and return them as the argument of Mix, with their changes."""
    entries: dict[int, dict[str, float]] = {}
    used: dict[str, str] = {}  # "count" or "weight": where it first stood
    for name, source in sources.items():
        for what in [what for what in ("count", "weight") if what in source]:
            used.setdefault(what, f"sources.{name}.{what}")
            entries.setdefault(0, {})[name] = source.pop(what)
    for number, table in enumerate(schedule, 1):
        place = f"schedule[{number}]"
        change = _checked(table, _CHANGE, f"{place}.")
        if "step" not in change or len(change) != 2:
            raise ConfigError(f"{place} needs a step, and either counts or weights.")
        if (step := change.pop("step")) in entries:
            also = "Give step 0 either there or in the sources' tables." if not step else "Give each step once."
            raise ConfigError(f"{place} is a second entry for step {step}. {also}")
        [(key, amounts)] = change.items()
        used.setdefault(key[:-1], f"{place}.{key}")
        for name, amount in amounts.items():
            if name not in sources:
                raise ConfigError(f"{place}.{key}.{printable(name)} is not a source. {_nearest(name, sources)}")
            _check(amount, _SOURCE[key[:-1]], f"{place}.{key}.{name}")
        entries[step] = amounts
    if len(used) > 1:
        raise ConfigError(f"A mix has counts or weights, but here are {' and '.join(used.values())}. Use one kind.")
    if unused := [name for name in sources if not any(name in amounts for amounts in entries.values())]:
        raise ConfigError(f"sources.{unused[0]} has no count or weight. Give it one; 0 is allowed.")
    return {f"{what}s": Schedule(entries) if schedule else entries[0] for what in used}
