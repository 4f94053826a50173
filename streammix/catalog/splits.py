"""Tell the splits of a dataset by the names of its files."""

import re
from collections import Counter, defaultdict
from functools import reduce
from operator import and_
from urllib.parse import unquote

_CAMEL_CASE = r"(?-i:(?<=[a-z])(?=[A-Z]))"

# The name of a split, as a word of a path: `train-0.parquet`, `c4-validation.json.gz`, `valset.tar`, `TestImages/`.
SPLIT = re.compile(
    rf"(?:(?<![^-_./= 0-9])|{_CAMEL_CASE})(?:mini)?"
    r"(?P<word>train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev(?:test)?|eval(?:uation)?|h[eo]ld[-_ ]?out)"
    r"(?: ?(?:set|data|dataset|split|mini)s?)?"
    rf"(?:(?![^-_./ 0-9])|{_CAMEL_CASE})",
    re.IGNORECASE,
)


def by_split(names: list[str]) -> dict[str, list[str]]:
    """The names of each split. Empty unless held-out files, such as `test-0.parquet`, lie beside others.

    A word that all names have tells nothing: `code_eval-train` and `code_eval-test` are of `train` and `test`.
    """
    words = {name: _split_words(name) for name in names}
    shared = reduce(and_, words.values())
    splits = defaultdict(list)
    is_any_held_out = False
    for name in names:
        own = words[name] - shared
        splits[" ".join(sorted(own)) or "the rest"].append(name)
        is_any_held_out |= any(not word.startswith("train") for word in own)
    return splits if is_any_held_out and len(splits) > 1 else {}


def _split_words(name: str) -> Counter[str]:
    path = unquote(unquote(name))  # a partition's value is quoted, and a link quotes it once more
    *folders, base = path.split("/")
    parts = [folder for folder in folders if not _is_phrase(folder)] + [base]
    return Counter(found["word"].lower() for part in parts for found in SPLIT.finditer(part))


def _is_phrase(folder: str) -> bool:
    """A partition whose value is ordinary text, such as `topic=unit test`."""
    column, _, value = folder.partition("=")
    return " " in value and "split" not in column.lower() and not SPLIT.fullmatch(value)
