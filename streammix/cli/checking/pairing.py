"""Hold each shard of a joined source against its twin."""

from typing import Any, NamedTuple, Self

from streammix.catalog.shardset import ShardSet
from streammix.catalog.twins import Twins, key_text
from streammix.cli.checking.findings import Findings
from streammix.cli.common.fields import payloads, why_undecodable
from streammix.errors import ShardError
from streammix.mixfile import Join
from streammix.settings import Limits
from streammix.storage.faults import MissingError
from streammix.storage.store import Store


class Pairing(NamedTuple):
    twins: Twins
    missing: str

    @classmethod
    def of(cls, shards: ShardSet, join: Join | tuple[Twins, str]) -> Self:
        if isinstance(join, Join):
            return cls(Twins(shards, ShardSet.of(join.twins), join.on, False), join.missing)
        return cls(*join)

    def inspect(self, shard: int, name: str, keys: list[Any], decoding: Limits | None, findings: Findings) -> None:
        try:
            with Store(self.twins.shards.access) as store:
                rows, problems = self.twins.read(store, shard)
        except (ShardError, MissingError) as error:
            return findings.add("unreadable", str(error))
        shown = self.twins.shards.files[shard].shown
        for problem in problems:
            findings.add("damage", f"{problem}.")
        for key in map(key_text, keys):
            if key is None or key not in rows:
                example = f", whose keys are like {next(iter(rows))!r}" if rows else ""
                kind = "no-twin" if self.missing == "raise" else "unjoined"
                findings.add(kind, f"{name}: {key!r} is not in {shown}{example}")
            elif decoding:
                for field, data in payloads(rows[key]).items():
                    if why := why_undecodable(field, data, decoding):
                        findings.add("undecodable", f"{shown}: {key}.{field} ({why})")
