"""Group files, or a tar's members, into samples by their names: 17.jpg and 17.cls are the sample "17"."""

import re
from collections import defaultdict
from typing import Generic, NamedTuple, TypeVar

from streammix.cli.shard.inputs import is_clutter
from streammix.cli.shard.kinds import KeyEnd
from streammix.errors import SampleError

Location = TypeVar("Location")

_DOT_BEFORE_EXTENSION = r"\.(?=[^.]*(?:\.gz)?$)"


class Member(NamedTuple, Generic[Location]):
    name: str
    location: Location  # of its bytes


class SampleGroups(Generic[Location]):
    """`where` is the folder or tar that messages name."""

    def __init__(self, key_end: KeyEnd, where: str) -> None:
        self.samples: dict[str, dict[str, Member[Location]]] = defaultdict(dict)  # by key and field
        self.skipped: list[str] = []
        self._stems: dict[str, str] = {}  # by key, since a.b and a_b give the same one
        self._key_end = key_end
        self._where = where

    def add(self, name: str, location: Location) -> bool:
        """False if it belongs to no sample."""
        *folders, base = name.split("/")
        parts = [part for part in (*folders, base) if part not in (".", "..")]
        has_extension = "." in base.strip(".")
        is_metadata = re.match(r"__[^/]*__/", name)
        if not has_extension or is_metadata or any(map(is_clutter, parts)):
            self.skipped.append(name)
            return False

        if self._key_end is KeyEnd.FOLDER:
            if len(parts) < 2:
                raise SampleError(f"In {self._where}, {name} lies in no folder. Move it away, or leave --key out.")
            stem = folders.pop()
            suffix = base
        elif self._key_end is KeyEnd.FIRST_DOT:
            stem, suffix = base.split(".", 1)
        else:
            stem, suffix = re.split(_DOT_BEFORE_EXTENSION, base, maxsplit=1)
        key = "/".join([*folders, stem.replace(".", "_")])
        field = suffix.lower()

        sample = self.samples[key]
        if field in sample or self._stems.setdefault(key, stem) != stem:
            other = sample.get(field, next(iter(sample.values()))).name
            raise SampleError(f"In {self._where}, {other} and {name} would both be sample {key!r}. Rename one of them.")
        sample[field] = Member(name, location)
        return True
