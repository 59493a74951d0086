"""Replays the log of a Delta table, to learn which Parquet files it now consists of.

The names and rules are those of PROTOCOL.md in Delta Lake's repository.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from clickmill.errors import DataError
from clickmill.sources.discovery.partitions import partition_of
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.remote.urls import Location

LOG = "_delta_log"

_COMMIT = re.compile(r"([0-9]{20})\.json")
_CHECKPOINT = re.compile(r"([0-9]{20})\.checkpoint(?:\.[0-9]{10}\.([0-9]{10}))?\.parquet")
_TABLE_ACTIONS = "metaData", "protocol", "sidecar"
_HARMLESS_FEATURES = {
    *("columnMapping", "deletionVectors", "v2Checkpoint"),  # These are refused only when in use.
    *("timestampNtz", "vacuumProtocolCheck", "typeWidening", "typeWidening-preview"),
    *("variantType", "variantType-preview", "variantShredding", "variantShredding-preview"),
}


class _File(msgspec.Struct, rename="camel"):
    path: str
    deletion_vector: Any = None
    partition_values: Any = None


class _Metadata(msgspec.Struct):
    configuration: dict[str, str | None] | list[tuple[str, str | None]] | None = None


class _Protocol(msgspec.Struct, rename="camel"):
    reader_features: list[str] | None = None


class _Action(msgspec.Struct, rename="camel"):
    add: _File | None = None
    remove: _File | None = None
    meta_data: _Metadata | None = None
    protocol: _Protocol | None = None
    sidecar: _File | None = None


def live_paths(table: Location) -> frozenset[str]:
    """Returns the paths of the table's files, relative to it."""
    live: dict[str, _File] = {}
    metadata, protocol = _Metadata(), _Protocol()
    for path in _log_files(table):
        actions = _read_actions(path)
        # A commit may remove a file and add it again with a deletion vector, in either order.
        for action in actions:
            if action.remove:
                live.pop(unquote(action.remove.path), None)
        for action in actions:
            if action.add:
                live[unquote(action.add.path)] = action.add
            if action.sidecar:
                raise _unreadable(table, "a checkpoint with sidecar files")
            metadata, protocol = action.meta_data or metadata, action.protocol or protocol
    if dict(metadata.configuration or {}).get("delta.columnMapping.mode", "none") != "none":
        raise _unreadable(table, "column mapping")
    for feature in set(protocol.reader_features or ()) - _HARMLESS_FEATURES:
        raise _unreadable(table, f"the feature {feature}")
    for name, file in live.items():
        _check_file(table, name, file)
    return frozenset(live)


def _check_file(table: Location, name: str, file: _File) -> None:
    if file.deletion_vector:
        raise _unreadable(table, "deletion vectors")
    folders = name.split("/")[:-1]
    if not all(map(partition_of, folders)) or len(folders) < len(file.partition_values or ()):
        raise _unreadable(table, "files outside its partition folders")


def _log_files(table: Location) -> list[Location]:
    """Returns the newest whole checkpoint, and the commits after it."""
    commits: dict[int, Location] = {}
    checkpoints: dict[tuple[int, int], list[Location]] = defaultdict(list)
    for entry in (table / LOG).iterdir():
        if match := _COMMIT.fullmatch(entry.name):
            commits[int(match[1])] = entry
        elif match := _CHECKPOINT.fullmatch(entry.name):
            checkpoints[int(match[1]), int(match[2] or 1)].append(entry)
    whole = [key for key, files in checkpoints.items() if len(files) == key[1]]
    newest = max(whole, default=(-1, 0))
    later = sorted(version for version in commits if version > newest[0])
    for expected, version in enumerate(later, newest[0] + 1):
        if version != expected:
            raise _unreadable(table, f"a log that lacks version {expected} or a plain checkpoint")
    return [*checkpoints[newest], *(commits[version] for version in later)]


def _read_actions(path: Location) -> list[_Action]:
    try:
        if path.name.endswith(".parquet"):
            return [msgspec.convert(row, _Action) for row in _checkpoint_rows(path)]
        with path.open("rb") as file:
            return [msgspec.json.decode(line, type=_Action) for line in file if line.strip()]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(f"{path} is damaged ({error}).\nGet the Delta table again.") from None


def _checkpoint_rows(path: Location) -> Iterator[dict[str, Any]]:
    """Leaves out each file's statistics, which take most of a checkpoint."""
    with open_parquet(path) as file:
        wanted = [name for name in _TABLE_ACTIONS if name in file.schema_arrow.names]
        wanted += ["add.path", "add.deletionVector", "add.partitionValues"]
        for batch in file.iter_batches(columns=wanted, use_threads=False):
            yield from batch.to_pylist()


def _unreadable(table: Location, what: str) -> DataError:
    return DataError(
        f"{table} is a Delta table with {what}, which clickmill cannot read.\n"
        "Export the table as plain Parquet, and name that."
    )
