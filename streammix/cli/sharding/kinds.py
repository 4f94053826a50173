"""What INPUT may be. `--help` needs it, so it imports nothing slow."""

from enum import StrEnum


class Input(StrEnum):
    FILES = "files"
    JSONL = "jsonl"
    PARQUET = "parquet"
    TARS = "tars"
