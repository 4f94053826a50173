"""Read a source's token files from front to back, and note everything that would trouble training."""

from dataclasses import dataclass, field

import numpy as np

from streammix.catalog.index_builder import progress_bar
from streammix.cli.check.findings import Findings
from streammix.cli.output import Report
from streammix.cli.shard_sources import TokenSource
from streammix.errors import ConfigError, ShardError
from streammix.formats.protocol import Advance
from streammix.storage.faults import MissingError
from streammix.storage.store import Store, concurrently

_CHUNK_BYTES = 8 << 20
_LONG_RUN = 1 << 16  # tokens. An aligned run of one token that is so long is what a failed copy leaves


@dataclass
class _Tally:
    """What was seen in one file."""

    separators: int = 0
    largest: int = 0
    findings: Findings = field(default_factory=Findings)


def inspect_tokens(source: TokenSource, threads: int) -> Report:
    files = source.files
    stored_bytes = sum(file.size for file in files.files)
    with Store(files.access) as store, progress_bar("Checking", stored_bytes) as advance:
        tallies = concurrently(
            lambda number: _inspect(source, number, store, advance), range(len(files.files)), threads
        )
    findings = Findings()
    for tally in tallies:
        findings.merge(tally.findings)
    separators = sum(tally.separators for tally in tallies)
    if source.separator is not None and not separators:
        findings.add("no-separator", f"no token is {source.separator}")
    return {
        "shards": len(files.files),
        "bytes": stored_bytes,
        "samples": files.rows,
        "fields": {},
        "tokens": {
            "count": int(files.tokens.sum()),
            "layout": str(files.layout),
            "largest": max(tally.largest for tally in tallies),
            "separators": None if source.separator is None else separators,
        },
        "findings": findings.report(),
    }


def _inspect(source: TokenSource, number: int, store: Store, advance: Advance) -> _Tally:
    tally = _Tally()
    try:
        source.files.check(store, source.files.files[number])
        _inspect_values(source, number, store, advance, tally)
    except (ConfigError, ShardError, MissingError) as error:  # an outage ends the check instead
        tally.findings.add("unreadable", str(error))
    return tally


def _inspect_values(source: TokenSource, number: int, store: Store, advance: Advance, tally: _Tally) -> None:
    file = source.files.files[number]
    name = source.files.names[number]
    dtype, offset = source.files.layout
    found: dict[str, str] = {}  # by kind, the first in this file
    for start in range(offset, file.size, _CHUNK_BYTES):
        tokens = np.frombuffer(store.read(file, start, start + _CHUNK_BYTES), dtype)
        before = (start - offset) // dtype.itemsize
        advance(tokens.nbytes)
        tally.largest = max(tally.largest, int(tokens.max()))
        if source.separator is not None:
            tally.separators += int(np.count_nonzero(tokens == source.separator))
        lowest = int(tokens.argmin())
        if tokens[lowest] < 0:
            found.setdefault("negative-token", f"{name}: token {before + lowest:,} is {tokens[lowest]}")
        runs = tokens[: len(tokens) // _LONG_RUN * _LONG_RUN].reshape(-1, _LONG_RUN)
        for run in np.flatnonzero(runs.min(1) == runs.max(1)).tolist():
            found.setdefault("repeated-token", f"{name}: only {runs[run, 0]} from token {before + run * _LONG_RUN:,}")
    for kind, text in found.items():
        tally.findings.add(kind, text)
