"""Replays the transaction log of a Delta table to find the Parquet files of its latest version.

The names and rules here follow PROTOCOL.md in Delta Lake's repository.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from clickmill.errors import DataError
from clickmill.sources.discovery.partitions import parse_partition
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.remote.urls import Location

LOG = "_delta_log"

_COMMIT = re.compile(r"(?P<version>[0-9]{20})\.json")
_CHECKPOINT = re.compile(
    r"(?P<version>[0-9]{20})\.checkpoint(?:\.[0-9]{10}\.(?P<file_count>[0-9]{10}))?\.parquet"
)
_TABLE_ACTIONS = "metaData", "protocol", "sidecar"
_ALLOWED_READER_FEATURES = {
    # These three are refused only if the table actually uses them.
    "columnMapping",
    "deletionVectors",
    "v2Checkpoint",
    # These do not affect which files or rows belong to the table.
    "timestampNtz",
    "vacuumProtocolCheck",
    "typeWidening",
    "typeWidening-preview",
    "variantType",
    "variantType-preview",
    "variantShredding",
    "variantShredding-preview",
}


class _FileAction(msgspec.Struct, rename="camel"):
    path: str
    deletion_vector: Any = None
    partition_values: Any = None


class _Metadata(msgspec.Struct):
    configuration: dict[str, str | None] | list[tuple[str, str | None]] | None = None
    """The table's properties, which are a dict in JSON and a list of pairs in a checkpoint."""


class _Protocol(msgspec.Struct, rename="camel"):
    reader_features: list[str] | None = None


class _Action(msgspec.Struct, rename="camel"):
    """One line of a commit, or one row of a checkpoint."""

    add: _FileAction | None = None
    remove: _FileAction | None = None
    meta_data: _Metadata | None = None
    protocol: _Protocol | None = None
    sidecar: _FileAction | None = None


def live_paths(table: Location) -> frozenset[str]:
    """Returns the paths of the table's current files, relative to the table.

    It raises a DataError if reading those files as plain Parquet might not give the table's rows.
    """
    live_files: dict[str, _FileAction] = {}
    metadata = _Metadata()
    protocol = _Protocol()
    for path in _log_files(table):
        actions = _read_actions(path)
        # A commit may remove a file and add it again with a deletion vector, in either order. All
        # its removals are therefore applied first.
        for action in actions:
            if action.remove:
                live_files.pop(unquote(action.remove.path), None)
        for action in actions:
            if action.add:
                live_files[unquote(action.add.path)] = action.add
            if action.sidecar:
                raise _unsupported_error(table, "a checkpoint with sidecar files")
            if action.meta_data:
                metadata = action.meta_data
            if action.protocol:
                protocol = action.protocol
    if dict(metadata.configuration or {}).get("delta.columnMapping.mode", "none") != "none":
        raise _unsupported_error(table, "column mapping")
    if unknown_features := set(protocol.reader_features or ()) - _ALLOWED_READER_FEATURES:
        raise _unsupported_error(table, f"the feature {min(unknown_features)}")
    for relative_path, file in live_files.items():
        _check_file(table, relative_path, file)
    return frozenset(live_files)


def _check_file(table: Location, relative_path: str, file: _FileAction) -> None:
    if file.deletion_vector:
        raise _unsupported_error(table, "deletion vectors")
    # clickmill takes partition values from the folder names, and not from the log.
    folders = relative_path.split("/")[:-1]
    if not all(map(parse_partition, folders)) or len(folders) < len(file.partition_values or ()):
        raise _unsupported_error(table, "files outside its partition folders")


def _log_files(table: Location) -> list[Location]:
    """Returns the files of the newest complete checkpoint, and then the later commits in order."""
    commits: dict[int, Location] = {}
    checkpoints: dict[tuple[int, int], list[Location]] = defaultdict(list)
    for entry in (table / LOG).iterdir():
        if match := _COMMIT.fullmatch(entry.name):
            commits[int(match["version"])] = entry
        elif match := _CHECKPOINT.fullmatch(entry.name):
            checkpoints[int(match["version"]), int(match["file_count"] or 1)].append(entry)
    checkpoint_version = -1
    checkpoint_files: list[Location] = []
    for (version, file_count), files in sorted(checkpoints.items()):
        if len(files) == file_count:
            checkpoint_version = version
            checkpoint_files = files
    later_versions = sorted(version for version in commits if version > checkpoint_version)
    for expected, version in enumerate(later_versions, checkpoint_version + 1):
        if version != expected:
            raise _unsupported_error(
                table, f"a log that lacks version {expected} or a plain checkpoint"
            )
    return [*checkpoint_files, *(commits[version] for version in later_versions)]


def _read_actions(path: Location) -> list[_Action]:
    try:
        if path.name.endswith(".parquet"):
            return [msgspec.convert(row, _Action) for row in _checkpoint_rows(path)]
        with path.open("rb") as file:
            return [msgspec.json.decode(line, type=_Action) for line in file if line.strip()]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(f"{path} is damaged ({error}).\nGet the Delta table again.") from None


def _checkpoint_rows(path: Location) -> Iterator[dict[str, Any]]:
    """Yields a checkpoint's rows without the files' statistics, which make up most of its size."""
    with open_parquet(path) as file:
        columns = [name for name in _TABLE_ACTIONS if name in file.schema_arrow.names]
        columns += ["add.path", "add.deletionVector", "add.partitionValues"]
        for batch in file.iter_batches(columns=columns, use_threads=False):
            yield from batch.to_pylist()


def _unsupported_error(table: Location, feature: str) -> DataError:
    return DataError(
        f"{table} is a Delta table with {feature}, which clickmill cannot read.\n"
        "Export the table as plain Parquet, and use that as the input."
    )
