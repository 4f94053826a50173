"""Expand brace patterns such as `{000..099}.tar`, and refuse the spellings of other tools that mean something else."""

import os
import re

from braceexpand import braceexpand

from streammix.errors import ConfigError
from streammix.storage.files import is_local, show

_END = r"-?\d{1,99}|[a-zA-Z]"
_TOKEN = re.compile(rf"\{{(?P<first>{_END})\.\.(?P<last>{_END})(?:\.\.-?(?P<step>\d{{1,99}}))?\}}|[{{}},]")
_IPV6_HOST_OR_QUERY = re.compile(r"\[[0-9a-fA-F:]+\]|\?.*")


def expand_braces(pattern: str, limit: int, so_far: int) -> list[str]:
    """The names in `pattern`. Together with the `so_far` names of earlier patterns, they may be `limit` at most."""
    if pattern.startswith("pipe:"):
        raise _pipe_refusal(pattern)
    if is_local(pattern) and re.search("[{}]|::", pattern) and os.path.exists(pattern):
        return [pattern]
    if "::" in _IPV6_HOST_OR_QUERY.sub("", pattern):
        raise ConfigError(
            f"'::' is ambiguous in {show(pattern)}. Give several patterns as a list, and cache= for a local copy."
        )
    if so_far + _count_expansions(pattern) > limit:
        raise ConfigError(f"{show(pattern)} expands to more than {limit:,} URLs. Check it, or raise Limits(urls=...).")
    try:
        return list(braceexpand(pattern, escape=False))
    except (ValueError, OverflowError, RecursionError):
        raise ConfigError(f"The braces in {show(pattern)} do not pair up. Write a range as {{000..099}}.") from None


def _pipe_refusal(command: str) -> ConfigError:
    url = re.search(r"\w+://[^\s'\"]+", command)
    if not url:
        instead = "the shards' own path or URL"
    elif "?" in url[0]:
        instead = f"{show(url[0])!r} with its query"
    else:
        instead = repr(show(url[0]))
    return ConfigError(f"streammix runs no shell, so it does not read 'pipe:' commands. Pass {instead} instead.")


def _count_expansions(pattern: str) -> int:
    """How many names a pattern gives, without making them: braceexpand holds them all before it gives the first.

    `{a,b{1..3}}{x,y}` gives (1 + 3) * 2.
    """
    levels = [[1]]  # for the whole pattern and each open brace: how many names each alternative gives
    for token in _TOKEN.finditer(pattern):
        is_within_braces = len(levels) > 1
        if token["first"]:
            distance = abs(_as_number(token["last"]) - _as_number(token["first"]))
            step = max(1, int(token["step"] or 1))
            levels[-1][-1] *= distance // step + 1
        elif token[0] == "{":
            levels.append([1])
        elif token[0] == "," and is_within_braces:
            levels[-1].append(1)
        elif token[0] == "}" and is_within_braces:
            alternatives = sum(levels.pop())
            levels[-1][-1] *= alternatives
    return levels[0][0]


def _as_number(end: str) -> int:
    return ord(end) if end.isalpha() else int(end)
