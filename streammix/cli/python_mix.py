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


def python_mix(words: list[str], storage_options: Mapping[str, Any] | None) -> "Mix | None":
    """None if the words name something else."""
    if len(words) != 1 or not _is_module_and_name(words[0]):
        return None
    if storage_options:
        raise ConfigError("--storage-option cannot reach a Mix that is built in Python. Pass it to Shards there.")
    module, _, name = words[0].rpartition(":")
    variables = _variables_of(module)

    from streammix.mix import Mix

    mix = variables.get(name)
    if isinstance(mix, Mix):
        return mix
    problem = f"is a {type(mix).__name__}" if name in variables else "does not exist"
    mixes = [variable for variable, value in variables.items() if isinstance(value, Mix)]
    raise ConfigError(f"{words[0]} must be a Mix, but {problem}. The module's mixes are {mixes}.")


def _is_module_and_name(word: str) -> bool:
    match = re.fullmatch(r"(.+):((?!\d)\w+)", word)
    if not match or os.path.exists(word):
        return False
    module = match[1]
    return module.endswith(".py") or all(part.isidentifier() for part in module.split("."))


def _variables_of(path: str) -> dict[str, Any]:
    folder, module = os.path.split(path.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        return vars(importlib.import_module(module))
    except StreamMixError:
        raise
    except Exception as error:
        # What is missing may also be something that the module imports.
        is_missing_itself = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        if is_missing_itself:
            raise ConfigError(
                f"There is no module {path!r}. Give module:name or file.py:name, or URLS:COUNT with a whole number."
            ) from None
        raise ConfigError(f"Importing {module} failed{_where(error)}: {type(error).__name__}: {error}") from None


def _where(error: Exception) -> str:
    if isinstance(error, SyntaxError):  # its own message tells
        return ""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f" in {frame.filename}, line {frame.lineno}"
