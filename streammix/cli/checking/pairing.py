"""Hold each shard of a joined source against its twin."""

from typing import Any, Self

from streammix.catalog.shardset import ShardSet
from streammix.catalog.twins import Twin, Twins, key_text, unrelated
from streammix.cli.checking.findings import Findings
from streammix.cli.common.fields import payloads, why_undecodable
from streammix.errors import ConfigError, ShardError
from streammix.mixfile import Join
from streammix.settings import Limits
from streammix.storage.faults import MissingError
from streammix.storage.store import Store

_KIND_OF_MISSING = {"drop": "unjoined", "keep": "kept-unjoined"}


class Pairing:
    def __init__(self, twins: Twins, missing: str) -> None:
        self.twins = twins
        self._missing = missing
        self._field_sets: set[frozenset[str]] = set()  # of the rows that samples get

    @classmethod
    def of(cls, shards: ShardSet, join: Join | tuple[Twins, str]) -> Self:
        if isinstance(join, Join):
            return cls(Twins(shards, ShardSet.of(join.twins), join.on, False), join.missing)
        return cls(*join)

    def inspect(self, shard: int, name: str, keys: list[Any], decoding: Limits | None, findings: Findings) -> None:
        try:
            with Store(self.twins.shards.access) as store:
                twin = self.twins.read(store, shard)
        except (ShardError, MissingError) as error:
            return findings.add("unreadable", str(error))
        for problem in twin.problems:
            findings.add("damage", f"{problem}.")
        if keys and twin.rows and not any(map(twin.knows, keys)):
            return findings.add("wrong-twin", unrelated(name, keys[0], twin))
        for value in keys:
            key = key_text(value)
            if key not in twin.rows:
                self._report_missing(name, value, twin, findings)
                continue
            fields = payloads(twin.rows[key])
            self._field_sets.add(frozenset(fields))
            for field, data in fields.items():
                if decoding and (why := why_undecodable(field, data, decoding)):
                    findings.add("undecodable", f"{twin.shown}: {key}.{field} ({why})")

    def report_uneven_fields(self, findings: Findings) -> None:
        """Once all the shards have been inspected."""
        for field in sorted(frozenset().union(*self._field_sets)):
            if not all(field in fields for fields in self._field_sets):
                findings.add("uneven-fields", f"{field} is in only some rows of the twins")

    def _report_missing(self, name: str, value: Any, twin: Twin, findings: Findings) -> None:
        try:
            twin.refuse_lost_zeros(value)
        except ConfigError as error:
            return findings.add("wrong-twin", f"{name}: {error}")
        kind = _KIND_OF_MISSING.get(self._missing, "no-twin")
        return findings.add(kind, f"{name}: {key_text(value)!r} is not in {twin.described}")
