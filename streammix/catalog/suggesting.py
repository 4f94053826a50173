"""Make up the pattern that an error suggests in place of an ambiguous folder."""

import glob
import os
import posixpath
import re
from fnmatch import fnmatchcase

from streammix.catalog.splits import SPLIT
from streammix.formats.registry import FORMATS
from streammix.storage.files import is_http, is_local, printable, show


def pattern_for(root: str, wanted: list[str], names: list[str]) -> str:
    """A quoted pattern that matches the `wanted` names below `root`, and none of the other `names`."""
    others = set(names) - set(wanted)
    folders = sorted({name[: name.rfind("/") + 1] for name in wanted})
    bases = [posixpath.basename(name) for name in wanted]
    extensions = sorted({_extension(base) for base in bases})

    # From the widest to the narrowest.
    folder_choices = [[glob.escape(folder) for folder in folders]]
    if folders != [""] and not is_http(root):
        common = os.path.commonprefix(folders)  # noqa: RUF071 (commonpath would drop the last slash)
        folder_choices[:0] = [["**/"], [glob.escape(common[: common.rfind("/") + 1]) + "**/"]]
    start = re.sub(r"[0-9].*", "", os.path.commonprefix(bases))  # noqa: RUF071 (these are not paths)
    stem_choices = ["*", glob.escape(start) + "*", "[0-9]*"]
    for split in SPLIT.finditer(bases[0]):
        with_separator = bases[0][max(split.start() - 1, 0) : split.end()]
        stem_choices += [f"*{split[0]}*", f"*{with_separator}*"]

    for folder_parts in folder_choices:
        for stem in stem_choices:
            patterns = [folder + stem + extension for folder in folder_parts for extension in extensions]
            matches_all = all(_matches_any(name, patterns) for name in wanted)
            if matches_all and not any(_matches_any(name, patterns) for name in others):
                return _quoted(root, _alternatives(folder_parts) + stem + _alternatives(extensions))
    if len(wanted) > 20:
        return f"a list of files such as {printable(wanted[0])}"
    return _quoted(root, _alternatives(wanted))


def _extension(name: str) -> str:
    for format in FORMATS:
        found = format.names.search(name)
        if found:
            return found[0]
    return posixpath.splitext(name)[1]


def _matches_any(name: str, patterns: list[str]) -> bool:
    folder, _, base = name.rpartition("/")
    for pattern in patterns:
        folder_pattern, _, base_pattern = pattern.rpartition("/")
        if folder_pattern.endswith("**"):
            is_in_folder = fnmatchcase(f"{folder}/", folder_pattern)
        else:
            is_in_folder = fnmatchcase(folder, folder_pattern)
        if is_in_folder and fnmatchcase(base, base_pattern):
            return True
    return False


def _alternatives(texts: list[str]) -> str:
    return texts[0] if len(texts) == 1 else "{" + ",".join(texts) + "}"


def _quoted(root: str, pattern: str) -> str:
    folder = glob.escape(root) if is_local(root) else root
    return f"'{show(folder)}/{printable(pattern)}'"
