"""Refuse Delta, Iceberg and Hudi tables. Their folders keep the files of deleted and rewritten rows."""

import re
from typing import NamedTuple

from streammix.catalog.partitions import is_partition
from streammix.errors import ConfigError
from streammix.formats.parquet.format import Parquet
from streammix.storage.faults import MissingError
from streammix.storage.files import File, is_http, origin_of, show
from streammix.storage.globbing import list_folder
from streammix.storage.store import Store, concurrently


class _TableKind(NamedTuple):
    name: str
    log_folder: str  # in the table's folder
    log_file: re.Pattern[str]  # in that
    current_files: str  # how its own library lists them


_KINDS = [
    _TableKind("a Delta", "_delta_log", re.compile(r"/\d+\.[^/]+$"), "`deltalake.DeltaTable(path).file_uris()`"),
    _TableKind("an Iceberg", "metadata", re.compile(r"\.metadata\.json"), "pyiceberg's `table.scan().plan_files()`"),
    _TableKind("a Hudi", ".hoodie", re.compile(r"/hoodie\.properties$"), "its latest file slices"),
]


def refuse_versioned_tables(root: str, files: list[File], store: Store) -> None:
    """`files` were found in or below the folder `root`."""
    folders = {file.url.rpartition("/")[0] for file in files if Parquet.names.search(file.url)}
    tables = sorted({table for folder in folders for table in _possible_tables(folder, root)})
    candidates = [(table, kind) for table in tables for kind in _KINDS]
    found = concurrently(lambda candidate: _has_log(*candidate, store), candidates)
    for (table, kind), has_log in zip(candidates, found, strict=True):
        if has_log:
            raise ConfigError(
                f"{show(table)} is {kind.name} table, whose folder also keeps the files of deleted and rewritten rows. "
                "Export it as plain Parquet. Or, if no row is deleted by a vector or a delete file, pass the list of "
                f"its current files, from {kind.current_files}."
            )


def _possible_tables(folder: str, root: str) -> list[str]:
    """Where the log would lie, for the files of this folder."""
    while is_partition(folder):
        folder = folder.rpartition("/")[0]
    parent, _, name = folder.rpartition("/")
    is_bucket = "://" in folder and folder == origin_of(folder)
    # Iceberg keeps its files in data/, and Delta may spread them over folders with random names.
    if (name == "data" or len(folder) > len(root)) and not is_bucket:
        return [folder, parent]
    return [folder]


def _has_log(table: str, kind: _TableKind, store: Store) -> bool:
    log = f"{table}/{kind.log_folder}"
    try:
        # Web hosts answer a missing path in any way, so there only a link on the index page counts.
        if is_http(table):
            is_folder = any(url.endswith(f"/{kind.log_folder}") for url in list_folder(table, store).folders)
        else:
            is_folder = store.stat(log) is None
        return is_folder and any(kind.log_file.search(file.url) for file in list_folder(log, store).files)
    except (MissingError, ConfigError):  # a ConfigError is the Hub's answer to a path above a repository
        return False
