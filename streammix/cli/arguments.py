"""The arguments and options that several commands take, and the mix that MIX stands for."""

import json
import os
import posixpath
import re
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streammix.errors import ConfigError
from streammix.storage.files import is_local, printable, redact

if TYPE_CHECKING:
    from streammix.mix import Mix
    from streammix.sources.from_file import StageFns
    from streammix.spec.mixfile import MixFile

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

_URL_OF_ONE_SHARD = r"[^*{\[]*\.(t|parq|pq|(nd)?json)[\w.]*"
_NUMBER_AND_EXTENSION = r"[-_.\d]*([*?\[{].*|\.(t(ar|gz|bz|xz|zst)|parquet|jsonl?)\b.*)"


def storage_options_of(words: list[str] | None) -> dict[str, Any]:
    """true, false and {...} are JSON, and all else is text. No message shows a value, which may be a secret."""
    options = {}
    for word in words or ():
        key, equals, value = word.partition("=")
        if not equals or not key.isidentifier():
            raise ConfigError("Write --storage-option as KEY=VALUE, such as endpoint_url=http://localhost:9000.")
        options[key] = _storage_value(key, value)
    return options


def _storage_value(key: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not text.startswith("{"):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise ConfigError(f"The storage option {key} begins with {{, but is not JSON: {error}.") from None


def open_mix(mix_file: "MixFile", stages: "StageFns | None" = None, **overrides: Any) -> "Mix":
    """As `Mix.from_file`. It loads torch, so read the file first, and a mistake in it is told at once."""
    from streammix.mix import Mix, mix_arguments

    return Mix(**mix_arguments(mix_file, stages, overrides))


def read_mix(words: list[str], storage_options: Mapping[str, Any] | None = None) -> "MixFile":
    """From the path of a mix file, or from URLS:COUNT pairs."""
    from streammix.spec.mixfile import read_mix_file

    is_one_file = len(words) == 1 and _is_mix_file(words[0])
    mix_file = read_mix_file(words[0]) if is_one_file else _mix_of_pairs(words)
    if storage_options:
        sidecars = [join.sidecars for joins in mix_file.joins.values() for join in joins]
        fetches = [fetch for stages in mix_file.stages.values() for fetch in stages.get("fetch", ())]
        for arguments in [*mix_file.sources.values(), *sidecars, *fetches]:
            arguments["storage_options"] = {**arguments.get("storage_options", {}), **storage_options}
    return mix_file


def _mix_of_pairs(words: list[str]) -> "MixFile":
    from streammix.spec.mixfile import MixFile

    sources: dict[str, dict[str, Any]] = {}
    counts = {}
    for word in words:
        pair = _urls_and_count(word)
        if pair is None:
            raise ConfigError(
                "A mix is one .toml file, or URLS:COUNT for each source, such as 'photos/*.tar:84' "
                f"'drawings:42'. {redact(word)!r} has no :COUNT with a whole number."
            )
        urls, count = pair
        name = _name_for(urls, sources)
        sources[name] = {"urls": [urls]}
        counts[name] = count
    mix_file = MixFile(sources, {"counts": counts})
    mix_file.spec()  # to refuse wrong counts now
    return mix_file


def names_a_mix(words: list[str]) -> bool:
    """Whether they are meant for `read_mix`, and are not plain paths or URLs."""
    return any(_is_mix_file(word) or _urls_and_count(word) for word in words)


def urls_by_source(words: list[str]) -> dict[str, list[str]]:
    """Each path or URL is a source of its own. But the shards of one folder, as a shell lists them, are one."""
    groups: dict[tuple[str, str], list[str]] = {}
    for word in words:
        group = ("shards in", _folder_of(word)) if _is_one_shard(word) else ("itself", word)
        groups.setdefault(group, []).append(word)
    sources: dict[str, list[str]] = {}
    for urls in groups.values():
        named_after = urls[0] if len(urls) == 1 else _folder_of(urls[0])
        sources[_name_for(named_after, sources)] = urls
    return sources


def _is_mix_file(word: str) -> bool:
    return word.lower().endswith(".toml")


def _is_one_shard(url: str) -> bool:
    if is_local(url):
        return os.path.isfile(url)
    return re.fullmatch(_URL_OF_ONE_SHARD, redact(url)) is not None


def _folder_of(url: str) -> str:
    return posixpath.dirname(redact(url))


def _urls_and_count(word: str) -> tuple[str, int] | None:
    pair = re.fullmatch(r"(.+):(\d{1,18})", word)
    ends_in_a_port = re.fullmatch(r"https?://[^/:]+:\d+", word)
    if not pair or ends_in_a_port or os.path.exists(word):
        return None
    return pair[1], int(pair[2])


def _name_for(url: str, taken: Container[str]) -> str:
    """The last word of the path that is not a shard's number: 'data/photos/{00..99}.tar' is "photos"."""
    path = os.path.abspath(url) if is_local(url) else redact(url)
    words = [re.sub(_NUMBER_AND_EXTENSION, "", part) for part in path.split("/")]
    stem = printable(next((word for word in reversed(words) if word), "shards"))
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name
