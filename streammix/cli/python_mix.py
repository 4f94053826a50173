"""A mix that is built in Python, named on the command line as module:name or file.py:name."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from streammix.errors import ConfigError, StreamMixError

if TYPE_CHECKING:
    from streammix.mix import Mix
    from streammix.stages.source import Source


def python_mix(words: list[str], storage_options: Mapping[str, Any] | None) -> "Mix | None":
    """None if the words name something else."""
    named = re.fullmatch(r"(.+):((?!\d)\w+)", words[0]) if len(words) == 1 else None
    if not named or not (named[1].endswith(".py") or all(map(str.isidentifier, named[1].split(".")))):
        return None
    if os.path.exists(words[0]):
        return None
    if storage_options:
        raise ConfigError("--storage-option cannot reach a Mix that is built in Python. Pass it to Shards there.")
    found = _names_in(named[1])

    from streammix.mix import Mix

    if not isinstance(mix := found.get(named[2]), Mix):
        what = f"is a {type(mix).__name__}" if named[2] in found else "does not exist"
        mixes = [name for name, value in found.items() if isinstance(value, Mix)]
        raise ConfigError(f"{words[0]} must be a Mix, but {what}. The module's mixes are {mixes}.")
    return mix


def shard_sources(sources: "Mapping[str, Source]") -> dict[str, dict[str, Any]]:
    """Those that are `Shards`, in the form that a mix file gives them. `joins` has each join's `missing` too."""
    from streammix.readers.shards import ShardData

    found: dict[str, dict[str, Any]] = {}
    for name, (data, pipeline, _) in sources.items():
        if isinstance(data, ShardData):
            functions: list[Any] = [stage.function for stage in pipeline.stages if stage.name == "join"]
            found[name] = {
                "listed": data.shards,
                "index": data.shards.index_option,
                "on_error": "skip" if pipeline.skips else "raise",
                "joins": [(sidecars, join.args[1]) for sidecars, join in zip(data.sidecars, functions, strict=True)],
            }
            for stage in pipeline.stages:
                if stage.name == "fields=":
                    found[name]["fields"] = [";".join(choice) for choice in stage.function.__self__.choices]  # type: ignore[attr-defined]
    return found


def shards_to_inspect(mix: "Mix") -> dict[str, dict[str, Any]]:
    from streammix.mix import lane_factory_of

    if not (sources := shard_sources(lane_factory_of(mix).sources)):
        raise ConfigError("No source of this mix is a Shards. Name the shards by their paths or URLs instead.")
    for name in [name for name in lane_factory_of(mix).sources if name not in sources]:
        print(f"{name} is left out, since it is not a Shards.", file=sys.stderr)
    return sources


def _names_in(path: str) -> dict[str, Any]:
    folder, module = os.path.split(path.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        return vars(importlib.import_module(module))
    except StreamMixError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no module {path!r}. Give module:name or file.py:name, or URLS:COUNT with a whole number."
            ) from None
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f" in {place.filename}, line {place.lineno}"
        raise ConfigError(f"Importing {module} failed{where}: {type(error).__name__}: {error}") from None
