"""The stages in a source's table. sources/from_file.py adds them to the source."""

from typing import Any

from streammix.errors import ConfigError
from streammix.spec.mixfile.checking import checked_arguments
from streammix.spec.mixfile.keys import STAGES

StageTables = dict[str, Any]  # by stage, its arguments, or a list of them if it is repeatable
_REPEATABLE = ("fetch", "decode_image", "decode_video")


def take_stages(source: dict[str, Any], place: str) -> StageTables:
    """Remove the stages from a source's table, and return them."""
    stages: StageTables = {}
    for name, signature in STAGES.items():
        is_option_of_shards = name == "shuffle" and isinstance(source.get(name), bool)
        if is_option_of_shards:
            continue
        given = source.pop(name, False)
        if given is False:
            continue
        if name in _REPEATABLE:
            tables = given if isinstance(given, list) else [given]
            stages[name] = [checked_arguments(table, signature, f"{place}.{name}") for table in tables]
            continue
        if given is True:
            given = {}
        elif not isinstance(given, dict):  # sort_by = "txt" is short for sort_by = { field = "txt" }
            first_key = next(iter(signature.keys))
            given = {first_key: given}
        stages[name] = checked_arguments(given, signature, f"{place}.{name}")
    if "sort_by" in stages and "group_by" in stages:
        raise ConfigError(f"{place} has sort_by and group_by, but a source has one pool. Leave one out.")
    return stages
