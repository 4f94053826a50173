"""Tell what a file is that was taken for a shard of some format, and what to do about it."""

import re

from streammix.formats.expanding import Damage

WHAT_IS_READ = (
    "Shards reads tars, Parquet and JSON Lines, and Tokens reads flat token files. For a command, name those in a mix "
    "file, with tokens = { length = N }. Open MDS, Arrow, CSV and the like with their own reader, and pass that to "
    "Indexed. Loose files go through Indexed too, or become tars with "
    "`streammix shard FOLDER OUT --from files`"
)
_FOR_A_ZIP = "Read it with zipfile through Indexed, or unpack it and write shards with `streammix shard`"

# Text that names a shard, in quotes, on a line of its own or before a count.
_LIST = re.compile(rb"[^\0]*[\w}*]\.(tar(\.\w+)?|tgz|parquet|jsonl(\.\w+)?)([?\"',\]\r\n\t]|:? \d|\Z)", re.IGNORECASE)
_ARRAY = re.compile(rb"\[(\s*[{\]]|[ \r]*\n)")
_OBJECTS = re.compile(rb"\{[^\n]*\}\s*\n\s*\{")


def impostor(head: bytes, expected: str) -> Damage | None:
    """From the file's first 512 bytes. `expected` is what it was taken for, such as "a tar"."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    is_list = b"\0" not in head and _LIST.match(text) and not _OBJECTS.match(text)
    kinds = [
        (text.startswith(b"version https://git-lfs"), "a Git LFS pointer", "Fetch the real file with `git lfs pull`"),
        (text.startswith(b"<?xml"), "an XML error page", "Copy or write it again"),
        (text.startswith(b"<"), "an HTML page", "Copy or write it again"),
        (head.startswith(b"PAR1"), "Parquet", 'Read it in a source of its own, with format="parquet"'),
        (head[257:262] == b"ustar", "a tar", 'Read it in a source of its own, with format="tar"'),
        (head.startswith(b"PK\3\4"), "a zip file", _FOR_A_ZIP),
        (head.startswith(b"\x93NUMPY"), "a NumPy array", WHAT_IS_READ),
        (head.startswith(b"ARROW1"), "an Arrow file", WHAT_IS_READ),
        (head.startswith((b"\xff\xfe", b"\xfe\xff")), "UTF-16 text", "Save it as UTF-8"),
        (is_list, "a list of shards", "Pass the paths or URLs in it as a list, or put them in a mix file's urls"),
        (_ARRAY.match(text), "a JSON array", "Write one object a line, as `jq -c '.[]'` does, to a .jsonl file"),
        (text.startswith(b"{"), "JSON", 'If it has one object a line, read it with format="jsonl"; else copy it again'),
    ]
    if not head:
        return Damage(0, f"is an empty file (0 bytes), not {expected}")
    for fits, kind, remedy in kinds:
        if fits:
            return None if kind == expected else Damage(0, f"looks like {kind}, not {expected}", remedy)
    # JSON Lines have no signature, so a bad first line is just that. Zeros are what a crash leaves of any file.
    if expected == "JSON Lines" or not any(head):
        return None
    return Damage(0, f"is not {expected}", f"If it was one, its start is damaged, so restore it. {WHAT_IS_READ}")
