"""What INPUT may be. `--help` needs it, so it imports nothing slow."""

from enum import Enum, StrEnum, auto


class Input(StrEnum):
    FILES = "files"
    JSONL = "jsonl"
    PARQUET = "parquet"
    TARS = "tars"


class Dots(StrEnum):
    """Whether the dots in a name such as `a.left.png` belong to the key or to the field."""

    KEY = "key"
    FIELD = "field"


class KeyEnd(Enum):
    """Where the key ends and the field begins, in a name such as `s1/a.left.png`."""

    FIRST_DOT = auto()  # s1/a, left.png
    EXTENSION = auto()  # s1/a_left, png
    FOLDER = auto()  # s1, a.left.png
