"""Compare the keys in each shard of a joined source with those in its sidecar."""

from typing import Any

from streammix.catalog.sidecars import Sidecar, key_text, unrelated
from streammix.cli.check.columns import ColumnCheck
from streammix.cli.check.findings import Findings
from streammix.cli.payloads import payloads, why_undecodable
from streammix.cli.shard_sources import ListedJoin
from streammix.errors import ConfigError, ShardError
from streammix.settings import Limits
from streammix.storage.faults import MissingError
from streammix.storage.store import Store

_KIND_OF_MISSING = {"drop": "unjoined", "keep": "kept-unjoined"}


class JoinCheck:
    def __init__(self, join: ListedJoin) -> None:
        self.sidecars = join.sidecars
        self._missing = join.missing
        self._field_sets: set[frozenset[str]] = set()  # of the rows that samples get

    def inspect(
        self, shard: int, name: str, keys: list[Any], decoding: Limits | None, findings: Findings, columns: ColumnCheck
    ) -> None:
        """`decoding` holds the limits under which the sidecar's fields are decoded, if they are."""
        try:
            with Store(self.sidecars.shards.access) as store:
                sidecar = self.sidecars.read(store, shard)
        except (ShardError, MissingError) as error:
            findings.add("unreadable", str(error))
            return
        for problem in sidecar.problems:
            findings.add("damage", f"{problem}.")
        if keys and sidecar.rows and not any(map(sidecar.knows, keys)):
            findings.add("wrong-sidecar", unrelated(name, keys[0], sidecar))
            return
        for value in keys:
            key = key_text(value)
            if key not in sidecar.rows:
                self._report_missing(name, value, sidecar, findings)
                continue
            fields = payloads(sidecar.rows[key])
            self._field_sets.add(frozenset(fields))
            columns.inspect(sidecar.rows[key], fields, f"{sidecar.shown}: {key}", is_row=True)
            if decoding is None:
                continue
            for field, data in fields.items():
                why = why_undecodable(field, data, decoding)
                if why:
                    findings.add("undecodable", f"{sidecar.shown}: {key}.{field} ({why})")

    def report_uneven_fields(self, findings: Findings) -> None:
        """Once all the shards have been inspected."""
        for field in sorted(frozenset().union(*self._field_sets)):
            if not all(field in fields for fields in self._field_sets):
                findings.add("uneven-fields", f"{field} is in only some rows of the sidecars")

    def _report_missing(self, name: str, value: Any, sidecar: Sidecar, findings: Findings) -> None:
        try:
            sidecar.refuse_lost_zeros(value)
        except ConfigError as error:
            findings.add("wrong-sidecar", f"{name}: {error}")
            return
        kind = _KIND_OF_MISSING.get(self._missing, "no-sidecar")
        findings.add(kind, f"{name}: {key_text(value)!r} is not in {sidecar.described}")
