"""What a workspace remembers. Paths are as `Layout.stored` gives them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import UNSET, UnsetType

from clickmill.criteo import CRITEO
from clickmill.errors import WorkspaceError
from clickmill.schema import Schema
from clickmill.sources.archives import ArchiveMember
from clickmill.sources.reading import ReadSettings
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.workspace.layout import Layout

FORMAT = 3
OLDEST_FORMAT = 2


@dataclass(frozen=True)
class NamedDay:
    files: tuple[str, ...]
    whole_folder: bool
    members: tuple[ArchiveMember, ...]
    folder: str | None = None
    """For a day of parts, the folder that they all lie under. Version 2 lacks this."""


@dataclass(frozen=True)
class Listing:
    of: tuple[int, ...]
    """The archive's size and times."""
    members: list[ArchiveMember]


@dataclass
class Request:
    """What commands have asked for."""

    days: dict[str, NamedDay] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    """Days in crit_orig/ that --replace left out."""
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By job."""


@dataclass
class CountedDay:
    name: str
    key: str
    """Of the rows."""
    sources: dict[str, FileFingerprint]
    contents: list[FileFingerprint]
    """Of each file or member, unpacked."""
    labelled: bool
    synthetic: bool
    partial: bool
    reading: ReadSettings
    rejected: int
    rejected_file: str | None
    padded: int
    clicks: int
    nulls: dict[str, int]
    part_rows: int
    cut: str
    parts: list[list[int]]
    """The rows in each part of each stretch."""
    files: dict[str, FileFingerprint]
    fractional: bool = False
    """Whether the dense keys stand for float32, as those of normalized rows do."""
    first_nulls: dict[str, int] | None = None
    """None unless the counts tell where each value first stands. Then this is of missing cells."""
    partitions: str = ""
    """Stands for the partitions above the files, as far as they can be columns of the rows."""

    @property
    def rows(self) -> int:
        return sum(map(sum, self.parts))

    def holds_under(self, reading: ReadSettings) -> bool:
        """Whether reading the day with these settings would give the same rows."""
        if self.rejected:
            return reading == self.reading
        return reading.pad_short_rows or not self.padded


@dataclass
class Result:
    key: str
    """Of all that the result depends on: inputs, settings and format version."""
    files: dict[str, FileFingerprint]
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Publication:
    """Steps that put results in place. Repeating them is harmless, so a crash can be made good."""

    hidden: list[str]
    """Folders that readers must not see until every step is done."""
    removals: list[str]
    moves: dict[str, str]
    """The draft for each path."""


@dataclass
class Manifest:
    format: int = FORMAT
    request: Request = field(default_factory=Request)
    counted: list[CountedDay] = field(default_factory=list)
    results: dict[str, Result] = field(default_factory=dict)
    publication: Publication | None = None
    listings: dict[str, Listing] = field(default_factory=dict)
    begun_part_rows: int | None = None
    """Of reading that is not finished."""
    scratch_dir: str | None = None
    scratch_owner: str = ""
    """Where unfinished work was last left, and where the workspace then was."""
    custom_schema: Schema | UnsetType = UNSET
    """The schema, unless it is Criteo's. The stored file leaves this field out if it is unset."""

    @property
    def schema(self) -> Schema:
        """Returns the schema of all of the workspace's days."""
        return CRITEO if self.custom_schema is UNSET else self.custom_schema


def create_workspace(root: Path, schema: Schema) -> None:
    """Starts an empty workspace for days with this schema, which cannot be changed later.

    A command that finds no manifest starts a workspace for Criteo's schema.
    """
    path = Layout.from_base_dir(root).manifest
    if path.exists():
        raise WorkspaceError(f"{root} is a workspace already.\nUse another folder.")
    save_manifest(Manifest(custom_schema=UNSET if schema == CRITEO else schema), path)


def load_manifest(path: Path) -> Manifest:
    if not path.exists():
        return Manifest()
    return documents.decode(
        path.read_bytes(),
        Manifest,
        newest=FORMAT,
        path=path,
        remedy="Restore it from a backup, or start again with another --base-dir.",
        oldest=OLDEST_FORMAT,
        remedy_if_older="Start again with another --base-dir, and name the raw days as INPUT.",
    )


def save_manifest(manifest: Manifest, path: Path) -> None:
    write_file(path, [documents.encode(replace(manifest, format=FORMAT))], durable=True)
