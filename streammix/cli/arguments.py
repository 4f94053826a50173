"""What the commands' words stand for: a mix file, URLS:COUNT pairs, or shards; and the options that commands share."""

import json
import os
import posixpath
import re
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streammix.cli.python_mix import python_mix, shards_to_inspect
from streammix.errors import ConfigError
from streammix.storage.files import is_local, printable, redact

if TYPE_CHECKING:
    from streammix.mix import Mix
    from streammix.spec.mixfile import MixFile, StageFns

MixWords = Annotated[
    list[str], typer.Argument(metavar="MIX", help="A mix file, URLS:COUNT for each source, or module:name of a Mix.")
]
UrlWords = Annotated[
    list[str], typer.Argument(metavar="URLS", help="Shards, folders, quoted patterns or URLs; or a mix.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option("--storage-option", "-o", metavar="KEY=VALUE", help="For fsspec, such as anon=true. Repeatable."),
]

# Overrides for a mix whose ranks the command chooses, whatever the file or torchrun's variables say.
ALONE: dict[str, Any] = {"rank": 0, "world_size": 1}


def storage_options_of(words: list[str] | None) -> dict[str, Any]:
    """true, false and {...} are JSON, and all else is text. No message shows a value, which may be a secret."""
    options = {}
    for word in words or ():
        key, equals, value = word.partition("=")
        if not equals or not key.isidentifier():
            raise ConfigError("Write --storage-option as KEY=VALUE, such as endpoint_url=http://localhost:9000.")
        value = value.lower() if value.lower() in ("true", "false") else value
        try:
            options[key] = json.loads(value) if value in ("true", "false") or value.startswith("{") else value
        except ValueError as error:
            raise ConfigError(f"The storage option {key} begins with {{, but is not JSON: {error}.") from None
    return options


def open_mix(
    words: list[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    stages: "StageFns | None" = None,
    **overrides: Any,
) -> "Mix":
    """The mix of a mix file or of URLS:COUNT pairs. `overrides` are arguments of `Mix`."""
    mix_file = read_mix(words, storage_options)  # first, so that a mistake is told before torch has loaded

    from streammix.mix import Mix
    from streammix.sources.shards import Shards

    return Mix(**mix_file.arguments(Shards, stages, overrides))


def read_mix(words: list[str], storage_options: Mapping[str, Any] | None = None) -> "MixFile":
    from streammix.spec.mixfile import MixFile, read_mix_file

    if len(words) == 1 and words[0].lower().endswith(".toml"):
        mix_file = read_mix_file(words[0])
    else:
        sources: dict[str, dict[str, Any]] = {}
        counts = {}
        for word in words:
            if not (pair := _pair(word)):
                raise ConfigError(
                    "A mix is one .toml file, or URLS:COUNT for each source, such as 'photos/*.tar:84' "
                    f"'drawings:42'. {redact(word)!r} has no :COUNT with a whole number."
                )
            name = _name_for(pair[1], sources)
            sources[name], counts[name] = {"urls": [pair[1]]}, int(pair[2])
        mix_file = MixFile(sources, {"counts": counts})
        mix_file.weight_schedule()
    sidecars = [join.sidecars for joins in mix_file.joins.values() for join in joins]
    _add_options([*mix_file.sources.values(), *sidecars], storage_options)
    return mix_file


def read_sources(words: list[str], storage_options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments of Shards by name. Each word is a source, but a folder's shards, as a shell lists them, are one."""
    if (mix := python_mix(words, storage_options)) is not None:
        return shards_to_inspect(mix)
    if any(word.lower().endswith(".toml") or _pair(word) for word in words):
        mix_file = read_mix(words, storage_options)
        return {name: one | {"joins": mix_file.joins.get(name, [])} for name, one in mix_file.sources.items()}
    groups: dict[str, list[str]] = {}
    for word in words:
        is_file = (
            os.path.isfile(word)
            if is_local(word)
            else bool(re.fullmatch(r"[^*{\[]*\.(t|parq|pq|(nd)?json)[\w.]*", redact(word)))
        )
        groups.setdefault(posixpath.dirname(redact(word)) + "/\0" if is_file else word, []).append(word)
    sources: dict[str, dict[str, Any]] = {}
    for urls in groups.values():
        named_after = urls[0] if len(urls) == 1 else posixpath.dirname(redact(urls[0]))
        sources[_name_for(named_after, sources)] = {"urls": urls}
    _add_options(sources.values(), storage_options)
    return sources


def _add_options(sources: Iterable[dict[str, Any]], storage_options: Mapping[str, Any] | None) -> None:
    for source in sources if storage_options else ():
        source["storage_options"] = {**source.get("storage_options", {}), **(storage_options or {})}


def _pair(word: str) -> re.Match[str] | None:
    is_port = re.fullmatch(r"https?://[^/:]+:\d+", word)
    return None if is_port or os.path.exists(word) else re.fullmatch(r"(.+):(\d{1,18})", word)


def _name_for(url: str, taken: Container[str]) -> str:
    """The last word of the path that is not a shard's number: 'data/photos/{00..99}.tar' is "photos"."""
    path = os.path.abspath(url) if is_local(url) else redact(url)
    parts = [
        re.sub(r"[-_.\d]*([*?\[{].*|\.(t(ar|gz|bz|xz|zst)|parquet|jsonl?)\b.*)", "", part) for part in path.split("/")
    ]
    name = stem = printable(next(filter(None, reversed(parts)), "shards"))
    number = 1
    while name in taken:
        name = f"{stem}-{(number := number + 1)}"
    return name
