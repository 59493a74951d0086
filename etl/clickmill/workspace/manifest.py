"""Defines the manifest, the JSON file that records a workspace's days, options and results.

The field names of every class here are the keys in that file, so they must not change. Paths are
stored as `Layout.stored_path` returns them: relative to the workspace if they are inside it.
"""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import UNSET, UnsetType

from clickmill.backends.steps import ListTotals
from clickmill.criteo import CRITEO
from clickmill.schema import Schema
from clickmill.sources.archives import ArchiveMember
from clickmill.sources.reading import ReadSettings
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, write_file

FORMAT = 3
"""The format version of a manifest that needs nothing newer."""
DAILY_FORMAT = 4
"""The newest format version, which adds retired days and the settings `DAILY_SETTINGS`."""
DAILY_SETTINGS = "daily"
"""The name under which the workspace remembers --grow and --keep-last, once either is used."""
OLDEST_FORMAT = 2
"""The oldest format version that this release reads."""


@dataclass(frozen=True)
class RequestedDay:
    """The stored form of a `Day`, from which later commands find its files without any INPUT."""

    files: tuple[str, ...]
    """The paths or URLs of the files in reading order, or of the archive that holds the day."""
    whole_folder: bool
    """Whether part files that are later added to the folder belong to the day too."""
    members: tuple[ArchiveMember, ...]
    """The members that hold the rows, if the day is inside an archive."""
    folder: str | None = None
    """The folder that contains all part files, if the day has any. Version 2 lacks this field."""


@dataclass(frozen=True)
class ArchiveListing:
    """A cached list of an archive's members."""

    of: tuple[int, ...]
    """The archive's size and file times when it was listed. A change makes the list stale."""
    members: list[ArchiveMember]


@dataclass(frozen=True)
class RetiredDay:
    """A day that --drop or --keep-last has retired, with what the fit's cache key needs of it."""

    fit: str = ""
    """The cache key of the transform that prepared the day, or "" if none did."""
    key: str = ""
    """The day's `CountedDay.key` at that time."""
    labelled: bool = True


@dataclass
class WorkspaceRequest:
    """The days and settings that commands have asked for, which later commands start from."""

    days: dict[str, RequestedDay] = field(default_factory=dict)
    """The workspace's days, by name."""
    dropped: list[str] = field(default_factory=list)
    """The names of the days in crit_orig/ that --replace left out, and that stay out."""
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The remembered settings, under the names that jobs pass to `Session.settings`."""
    schema: Schema | UnsetType = UNSET
    """The schema, unless it is Criteo's. The stored file leaves this field out if it is unset."""
    retired: dict[str, RetiredDay] | UnsetType = UNSET
    """The retired days by name, if there are any. A search of a folder passes over them."""


@dataclass
class CountedDay:
    """The record of a day that has been read: its raw files, its totals, and its counts."""

    name: str
    key: str
    """A digest that identifies the rows, from the raw content and the rejected and padded rows."""
    sources: dict[str, FileFingerprint]
    """The fingerprint of each raw file as it is stored, by path."""
    contents: list[FileFingerprint]
    """The fingerprint of each raw file or archive member after decompression."""
    labelled: bool
    """Whether the rows have a label column."""
    synthetic: bool
    """Whether `synth` made the day."""
    partial: bool
    """Whether only some of the day's files had been downloaded."""
    reading: ReadSettings
    """The settings with which the rows were parsed."""
    rejected: int
    """The number of malformed rows that were skipped."""
    rejected_file: str | None
    """The file that keeps those rows, or None if there were none."""
    padded: int
    """The number of short rows that were padded with missing values."""
    clicks: int
    """The number of rows whose label is 1."""
    nulls: dict[str, int]
    """The number of missing values in each feature column."""
    part_rows: int
    """The limit on the number of rows in a part when the day was read."""
    cut: str
    """A digest of `part_rows` and the bounds of the input splits, which determine the parts."""
    parts: list[list[int]]
    """The number of rows in each part, with one inner list for each input split."""
    files: dict[str, FileFingerprint]
    """The files that hold the day's counts, by path."""
    fractional: bool = False
    """Whether the keys of the dense columns stand for float32 values, as in normalized rows."""
    first_nulls: dict[str, int] | None = None
    """The row index of the first null in each column that has one.

    This is None unless the counts record the first row of each value, as some recipes need.
    """
    partitions: str = ""
    """A digest of the partition folders (`key=value`) that may supply columns, or "" if none do."""
    schema: str = ""
    """The `schema_key` of the schema with which the rows were read."""
    lists: dict[str, ListTotals] = field(default_factory=dict)
    """The totals of each column of lists."""

    @property
    def rows(self) -> int:
        """Returns the number of rows, without the rejected ones."""
        return sum(map(sum, self.parts))

    def is_valid_for(self, reading: ReadSettings) -> bool:
        """Returns whether reading the day with these settings would give the same rows."""
        if self.rejected:
            return reading == self.reading
        return reading.pad_short_rows or not self.padded


@dataclass
class Result:
    """A committed result, such as the transform or the Parquet files of one day."""

    key: str
    """The cache key, which is a digest of the result's inputs, settings and format version."""
    files: dict[str, FileFingerprint]
    """The files that make up the result, by path."""
    details: dict[str, Any] = field(default_factory=dict)
    """Facts about the result. workspace/details.py defines those that other jobs read."""


@dataclass(frozen=True)
class Commit:
    """The file operations of one commit. They can be repeated, to finish it after a crash."""

    hidden: list[str]
    """The folders that readers must not see until every operation is done."""
    removals: list[str]
    """The files to delete."""
    moves: dict[str, str]
    """The staged path of each new file, by its final path."""


@dataclass
class Manifest:
    """Everything that a workspace remembers from one command to the next."""

    format: int = FORMAT
    """The format version of the file."""
    request: WorkspaceRequest = field(default_factory=WorkspaceRequest)
    counted: list[CountedDay] = field(default_factory=list)
    """The counted days, the oldest record first. Until a job succeeds, a day may have several."""
    results: dict[str, Result] = field(default_factory=dict)
    """The committed results, by name."""
    publication: Commit | None = None
    """The commit that is under way, if any. The next command finishes one that is left here."""
    listings: dict[str, ArchiveListing] = field(default_factory=dict)
    """The members of each archive that has been listed, by the archive's path."""
    begun_part_rows: int | None = None
    """The part size of a counting pass that has not finished, or None if there is no such pass."""
    scratch_dir: str | None = None
    """The --scratch-dir under which unfinished work was last left, or None for the default."""
    scratch_owner: str = ""
    """The workspace's path at that time, which tells a moved workspace from a copied one."""

    @property
    def schema(self) -> Schema:
        """Returns the schema of all of the workspace's days."""
        return CRITEO if self.request.schema is UNSET else self.request.schema

    @property
    def retired(self) -> dict[str, RetiredDay]:
        """Returns the retired days by name."""
        return self.request.retired or {}

    def set_schema(self, schema: Schema | None) -> None:
        """Sets the schema with which the days are read from now on. None stands for Criteo's."""
        self.request.schema = UNSET if schema is None or schema == CRITEO else schema


@lru_cache(maxsize=4)
def schema_key(schema: Schema) -> str:
    """Returns a digest of the schema. It is empty for Criteo's, which is in no cache key."""
    return "" if schema == CRITEO else documents.digest(schema)


def load_manifest(path: Path) -> Manifest:
    """Reads and validates the manifest, or returns an empty one if the file does not exist."""
    if not path.exists():
        return Manifest()
    return documents.decode(
        path.read_bytes(),
        Manifest,
        newest=DAILY_FORMAT,
        path=path,
        remedy="Restore it from a backup, or start again with another --base-dir.",
        oldest=OLDEST_FORMAT,
        remedy_if_older="Start again with another --base-dir, and name the raw days as INPUT.",
    )


def save_manifest(manifest: Manifest, path: Path) -> None:
    """Writes the manifest atomically and durably, in the oldest version that can hold it."""
    is_daily = manifest.retired or DAILY_SETTINGS in manifest.request.options
    stored = replace(manifest, format=DAILY_FORMAT if is_daily else FORMAT)
    write_file(path, [documents.encode(stored)], durable=True)
