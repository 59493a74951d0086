"""A day's files, and what results when a day is found twice."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import PurePosixPath

from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources import compression
from clickmill.sources.archives import Member
from clickmill.sources.discovery.names import part_order
from clickmill.sources.discovery.partitions import partition_of, partitions_above
from clickmill.sources.discovery.table_logs import LiveFiles
from clickmill.sources.file_format import MemberForms, RawFile, may_unpack_to
from clickmill.sources.parquet.partition_columns import may_be_column
from clickmill.storage.documents import digest
from clickmill.storage.remote.urls import Location


@dataclass(frozen=True)
class Day:
    name: str
    files: tuple[Location, ...]
    whole_folder: bool = False
    """Whether the day is all of its parts in `folder`, also those that arrive later."""
    members: tuple[Member, ...] = ()
    """Where the day is in an archive, which is then its one file."""
    folder: Location | None = None
    """For a day of parts, the folder that they all lie under."""
    packed_copies: tuple[Location, ...] = ()
    """Compressed files that are passed over, because their names say that they hold the same."""
    is_foreign: bool = False
    """Whether this is a crit_parquet/ of another tool's, which may be normalized already."""
    live_files: LiveFiles | None = field(default=None, compare=False)
    """For a day of a table with a log, the files that the table now consists of."""
    member_forms: MemberForms | None = field(default=None, compare=False)
    """All days of one archive share this."""

    def __str__(self) -> str:
        return str(self.contents[0] if self.members else self.location)

    @property
    def location(self) -> Location:
        return self.folder or self.files[0]

    @cached_property
    def contents(self) -> list[RawFile]:
        if self.members:
            return [member_file(self.files[0], member) for member in self.members]
        found = []
        for _, paths in groupby(self.files, lambda path: str(path).rpartition("/")[0]):
            first, *others = paths
            partitions = partitions_above(first, self.folder)
            found += [RawFile(path, None, partitions) for path in (first, *others)]
        return found

    def partitions_key(self, schema: Schema) -> str:
        """Stands for the partitions that can be columns. It is empty if there are none."""
        found = [
            [pair for pair in file.partitions if may_be_column(pair[0], schema)]
            for file in self.contents
        ]
        return digest(found) if any(found) else ""

    @property
    def available(self) -> bool:
        return all(path.is_file() for path in self.files)


def member_file(archive: Location, member: Member) -> RawFile:
    inside = filter(None, map(partition_of, PurePosixPath(member.name).parent.parts))
    return RawFile(archive, member, (*partitions_above(archive, None), *inside))


def by_name(found: Iterable[Day]) -> dict[str, Day]:
    """Joins the findings of each day. Two different days with one name raise a DataError."""
    findings: dict[tuple[str, Location, tuple[Member, ...]], list[Day]] = defaultdict(list)
    for day in found:  # Each part is found on its own.
        findings[day.name, day.location, day.members].append(day)
    days: dict[str, Day] = {}
    for day in map(_with_parts_of, findings.values()):
        known = days.get(day.name)
        both = joined(known, day) if known else day
        if both is None:
            raise name_clash(days[day.name], day, "Rename one of them, or leave it out.")
        days[day.name] = both
    return days


def joined(first: Day, second: Day) -> Day | None:
    """The one day that two findings of a name make, if they do. `second` is the fresher."""
    if first.location.resolve() == second.location.resolve():
        if first.folder:
            return _with_parts_of([_without_replaced_parts(first, second), second])
        same = [member.name for member in first.members] == [m.name for m in second.members]
        return second if same else None
    for packed, unpacked in (first, second), (second, first):
        if _is_unpacked_copy(unpacked, packed):
            return unpacked if packed.members else replace(unpacked, packed_copies=packed.files)
    return None


def check_copies(day: Day) -> None:
    """An unpacked copy may be the remains of an interrupted gunzip."""
    for packed in day.packed_copies:
        copy = packed.with_name(packed.name.rpartition(".")[0])
        if packed.is_file() and not may_unpack_to(packed, copy.stat().st_size):
            raise DataError(
                f'Both {copy} and {packed} would be the day "{day.name}", and they differ in '
                "size.\nOne may be cut short or edited. Remove or rename the one that is wrong."
            )


def check_no_file_twice(days: Iterable[Day]) -> None:
    """A folder and a folder above it can give the same file two different days."""
    owners: dict[tuple[Location, Member | None], Day] = {}
    for day in days:
        for file in day.contents:
            if (other := owners.setdefault((file.path, file.member), day)) is not day:
                raise DataError(
                    f'{file} would be in both the days "{other.name}" and "{day.name}", and count '
                    "twice.\nName only one of the folders that it lies in."
                )


def name_clash(first: Day, second: Day, remedy: str) -> DataError:
    return DataError(f'Both {first} and {second} would be the day "{first.name}".\n{remedy}')


def _without_replaced_parts(known: Day, fresh: Day) -> Day:
    """A table with a log keeps the files that it has replaced, whose rows must not count twice."""
    if not (live := fresh.live_files):
        return known
    searched = {path.parent for path in (known if fresh.whole_folder else fresh).files}
    kept = (path for path in known.files if path in live or path.parent not in searched)
    return replace(known, files=tuple(kept))


def _with_parts_of(days: Sequence[Day]) -> Day:
    if not days[0].folder:
        return days[-1]
    files = {str(path).removeprefix(str(day.folder)): path for day in days for path in day.files}
    twins = {name + suffix for name in files for suffix in compression.SUFFIXES} & files.keys()
    packed = {*map(files.pop, twins), *(path for day in days for path in day.packed_copies)}
    # Two findings may reach the folder by different links, and all paths must lie under one.
    folder = days[-1].location
    ordered = [
        files[name] if str(files[name]) == f"{folder}{name}" else folder / name.lstrip("/")
        for name in sorted(files, key=part_order)
    ]
    whole_folder = any(day.whole_folder for day in days)
    return replace(
        days[-1], files=tuple(ordered), whole_folder=whole_folder, packed_copies=tuple(packed)
    )


def _is_unpacked_copy(copy: Day, packed: Day) -> bool:
    if copy.members:
        return False
    if not packed.members:
        names = [[f"{path}{end}" for path in copy.files] for end in compression.SUFFIXES]
        return list(map(str, packed.files)) in names
    return f"{copy.location}/".startswith(f"{packed.location.parent}/") and (
        [(path.name, path.is_file() and path.stat().st_size) for path in copy.files]
        == [(PurePosixPath(member.name).name, member.size) for member in packed.members]
    )
