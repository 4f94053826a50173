"""What JSON may become: how much memory its values take, and how deep they are nested."""

import gc
import json
from typing import Any

import numpy as np

MOST_DEPTH = 128  # copying, collating and pickling recurse, and Python allows them a few hundred levels
MOST_BYTES_PER_CHARACTER = 48  # of memory, as in "[[[]]]"

_STEP = 1 << 20
_OBJECT_BYTES = np.zeros(256, np.uint8)  # by character: about what the list, dict, entry or item that it begins takes
_OBJECT_BYTES[list(b"[{:,")] = 96, 64, 64, 32


def takes_more_than(line: bytes, most: int) -> bool:
    """Whether the line's objects would take more bytes than this. It is not parsed to find out."""
    without_escapes = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    characters = np.frombuffer(without_escapes, np.uint8)
    total = 0
    starts_in_text = False
    for start in range(0, len(characters), _STEP):
        part = characters[start : start + _STEP]
        in_text = np.logical_xor.accumulate(part == ord('"')) ^ starts_in_text
        starts_in_text = bool(in_text[-1])
        total += int(_OBJECT_BYTES[part[~in_text]].sum())
        if total > most:
            return True
    return False


def read_json(data: bytes) -> Any:
    """A field's value."""
    value = json.loads(data)
    if len(data) > 2 * MOST_DEPTH and is_too_deep(value):
        raise ValueError(f"its JSON is nested more than {MOST_DEPTH} deep")
    return value


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        level = gc.get_referents(*level)  # what these lists and dicts hold, without a loop in Python
        if not level:
            return False
    return True
