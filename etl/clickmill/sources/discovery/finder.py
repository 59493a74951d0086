"""Turns the files, folders, archives, globs and URLs that a user names into days."""

import fnmatch
import glob
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path, PurePosixPath

from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources import archives
from clickmill.sources.archives import ArchiveMember
from clickmill.sources.discovery.day import (
    Day,
    member_file,
    merge_by_name,
)
from clickmill.sources.discovery.known_names import KnownDayNames
from clickmill.sources.discovery.names import (
    is_part_file,
    natural_key,
    part_file_sort_key,
    without_extensions,
)
from clickmill.sources.discovery.partitions import DAY_KEYS, DayAssignment, assign_day
from clickmill.sources.discovery.side_files import (
    is_side_file,
    is_underscore_hidden,
    is_writer_metadata,
)
from clickmill.sources.discovery.walking import FileWalker, FoundFile, check_utf8_name
from clickmill.sources.file_format import MemberFormatCache, RawFile
from clickmill.sources.input_splits import has_rows
from clickmill.storage.remote.base import Url, without_secrets
from clickmill.storage.remote.urls import Location, parse_location

ARCHIVE_EXTENSIONS = {".zip", ".tar", ".tgz"}

_INPUT_REMEDY = "Name click logs, or a folder of them."


@dataclass(frozen=True)
class DayFinder:
    """A search that finds input files and groups them into days."""

    schema: Schema
    excluded: Collection[Path] = ()
    """The files and folders to skip inside any folder, such as the workspace's own outputs."""
    list_members: Callable[[Location], Sequence[ArchiveMember] | None] = archives.read_members
    """A function that lists an archive's members, and returns None for any other file."""
    known_names: KnownDayNames = field(default_factory=KnownDayNames)
    log: Callable[[str], None] = lambda _: None
    """A function that is given a message for each input that is skipped but may contain rows."""

    def find(self, inputs: Sequence[str], unavailable_days: Collection[Day] = ()) -> dict[str, Day]:
        """Returns the days in all the inputs by name, or raises if an input has no data files.

        `unavailable_days` are known days whose files no longer exist. An input may still name them.
        """
        days = chain.from_iterable(self._days_by_input(inputs, unavailable_days))
        return self._without_empty_partitions(merge_by_name(days))

    def find_in_order(self, inputs: Sequence[str]) -> list[Day]:
        """Returns the days input by input, in natural order within each input.

        Part files from different inputs are not merged. A shell's `*` turns each part file into an
        input, so those without rows are left out, unless that would leave nothing.
        """
        days: list[Day] = []
        for input_days in self._days_by_input(inputs, ()):
            by_name = merge_by_name(input_days)
            days += [by_name[name] for name in sorted(by_name, key=natural_key)]
        nonempty_days = [day for day in days if not (day.folder and _has_no_rows(day, self.schema))]
        return nonempty_days or days

    def days_in(self, folder: Path) -> dict[str, Day]:
        """Returns the days in a folder by name. The folder may be empty or missing."""
        if not folder.is_dir():
            return {}
        walker = FileWalker(self.excluded, self.log)
        return self._without_empty_partitions(merge_by_name(self._days_at(walker, folder, 0)))

    def part_file_days_in(self, folder: Location) -> dict[str, Day]:
        """Returns the days that consist of part files in this folder, and looks for no others."""
        days = []
        for file in self._quiet_walker.list_files(folder, only_part_files=True):
            if _has_archive_extension(file.path):
                continue
            assignment = self._assign_day(file)
            if assignment.folder == folder:
                days.append(_single_file_day(file, assignment, folder))
        return merge_by_name(days)

    def files_in(self, folder: Path) -> Iterator[Path]:
        """Yields every file under the folder that may hold data, without following folder links.

        Unlike `days_in`, it includes a compressed file that has a decompressed copy beside it.
        """
        if not folder.is_dir():
            return
        for entry in sorted(folder.iterdir(), key=lambda entry: natural_key(entry.name)):
            if is_side_file(entry.name):
                continue
            if entry.is_file():
                yield entry
            elif not entry.is_symlink() and not is_underscore_hidden(entry.name):
                yield from self.files_in(entry)

    def days_of_archive(self, archive: Location, members: Iterable[ArchiveMember]) -> list[Day]:
        """Groups an archive's members into days, as if the archive were a folder."""
        root = PurePosixPath(without_extensions(archive.name))
        groups: dict[tuple[str, object], list[ArchiveMember]] = defaultdict(list)
        for member in sorted(members, key=lambda member: part_file_sort_key(member.name)):
            check_utf8_name(member.name)
            path = PurePosixPath(member.name.lstrip("/"))
            if any(is_side_file(name) for name in path.parts if name != ".."):
                continue
            assignment = assign_day(root / path, len(path.parts))
            if any(map(is_underscore_hidden, path.parts)):
                may_be_day = not assignment.folder and is_underscore_hidden(path.name)
                if not self._accept_underscore(member_file(archive, member), may_be_day=may_be_day):
                    continue
            day_name = self.known_names.day_of_member(archive, path) or assignment.name
            # Part files are grouped by their folder. Any other member is a day by itself.
            groups[day_name, assignment.folder or member].append(member)
        days = [Day(name, (archive,), members=tuple(group)) for (name, _), group in groups.items()]
        formats = MemberFormatCache([file for day in days for file in day.raw_files])
        return [replace(day, member_formats=formats) for day in days]

    @cached_property
    def _quiet_walker(self) -> FileWalker:
        return FileWalker(self.excluded, lambda _: None)

    def _days_by_input(
        self, inputs: Sequence[str], unavailable_days: Collection[Day]
    ) -> list[list[Day]]:
        """Returns a list of unmerged days for each input that is not a writer's metadata file."""
        days_by_input: list[list[Day]] = []
        walker = FileWalker(self.excluded, self.log)
        for name in inputs:
            if not name:  # This is most likely an unset shell variable, and not the current folder.
                raise DataError(f"An input's name is empty.\n{_INPUT_REMEDY}")
            if not is_writer_metadata(parse_location(name).name):  # A shell's * matches these too.
                days_by_input.append(self._days_of_input(walker, name, unavailable_days))
        if inputs and not any(days_by_input):
            raise _no_data_error(inputs[0], exists=True)
        return days_by_input

    def _days_of_input(
        self, walker: FileWalker, name: str, unavailable_days: Collection[Day]
    ) -> list[Day]:
        pattern = parse_location(name)
        matches = _expand_glob(pattern)
        days = [day for path, depth in matches for day in self._days_at(walker, path, depth)]
        found_names = {day.name for day in days}
        for day in unavailable_days:
            if day.name not in found_names and _would_match(str(pattern), day):
                days.append(day)
        if days:
            return days
        # A shell's * also matches the files that a table has replaced, which is not an error.
        if matches and all(walker.is_replaced(path) for path, _ in matches):
            return []
        if isinstance(pattern, Url) and not glob.has_magic(str(pattern)):
            pattern.stat()  # If the server refused the URL, this raises with its answer.
        raise _no_data_error(name, exists=bool(matches))

    def _days_at(self, walker: FileWalker, path: Location, depth: int) -> Iterator[Day]:
        """Yields the days at a path. Each part file is a separate day until they are merged."""
        for file in walker.list_files(path, depth):
            is_named_by_user = file.path == path and depth == 0
            needs_check = is_underscore_hidden(file.path.name) and not is_named_by_user
            if needs_check and not self._accept_underscore(RawFile(file.path), may_be_day=True):
                continue
            # There can be thousands of part files, so they are not opened to look for archives.
            may_be_archive = not is_part_file(file.path) or _has_archive_extension(file.path)
            members = self.list_members(file.path) if may_be_archive else None
            if members is None:
                yield _single_file_day(file, self._assign_day(file), path)
            else:
                yield from self.days_of_archive(file.path, members)

    def _assign_day(self, file: FoundFile) -> DayAssignment:
        is_table_file = file.live_files is not None
        return self.known_names.assign_day(file.path, file.depth, is_table_file=is_table_file)

    def _accept_underscore(self, file: RawFile, *, may_be_day: bool) -> bool:
        """Returns whether to read a file whose name starts with an underscore, and logs if not.

        Tools give such names to their own files, so it is read only if it may be a day by itself
        and has rows.
        """
        reason = "its name starts with an underscore"
        if may_be_day:
            try:
                if has_rows(file, self.schema):
                    return True
                reason += " and it has no rows"
            except DataError:
                reason += " and it is not readable as a click log"
        self.log(f"{file} is skipped, because {reason}.")
        return False

    def _without_empty_partitions(self, days: dict[str, Day]) -> dict[str, Day]:
        """Drops each new day that is a partition without rows, unless that would leave no day.

        A dataframe tool that reads the table back would not find such a day either.
        """
        remaining = {
            name: day
            for name, day in days.items()
            if name in self.known_names.day_names or not _is_empty_partition(day, self.schema)
        }
        if not remaining:
            return days
        for name in days:
            if name not in remaining:
                self.log(f"{name} is skipped, because its part files have no rows.")
        return remaining


def _single_file_day(file: FoundFile, assignment: DayAssignment, searched_path: Location) -> Day:
    folder = assignment.folder
    is_folder_searched = folder is not None and f"{folder}/".startswith(f"{searched_path}/")
    return Day(
        assignment.name,
        (file.path,),
        whole_folder=is_folder_searched,
        folder=folder,
        live_files=file.live_files,
    )


def _has_archive_extension(path: Location) -> bool:
    return not ARCHIVE_EXTENSIONS.isdisjoint(PurePosixPath(path.name).suffixes)


def _is_empty_partition(day: Day, schema: Schema) -> bool:
    if day.members:
        return False
    is_day_partition = any(key.lower() in DAY_KEYS for key, _ in day.raw_files[0].partitions)
    return is_day_partition and _has_no_rows(day, schema)


def _has_no_rows(day: Day, schema: Schema) -> bool:
    """Returns whether the day is valid but empty. A damaged day is left for reading to report."""
    try:
        if any(has_rows(file, schema) for file in day.raw_files):
            return False
    except DataError:
        return False
    # No writer produces a Parquet file of zero bytes, but a failed copy does.
    return all(path.stat().st_size for path in day.files if path.name.endswith(".parquet"))


def _expand_glob(pattern: Location) -> list[tuple[Location, int]]:
    """Returns each path that the pattern matches, with its depth.

    The depth is the number of the path's components from the first wildcard on. It is 0 for a path
    that exists as it is written.
    """
    if pattern.is_file() or pattern.is_dir() or (isinstance(pattern, Path) and pattern.exists()):
        return [(pattern, 0)]
    paths: Iterable[Location]
    if isinstance(pattern, Url):
        paths = pattern.expand_glob()
    else:
        paths = map(Path, glob.glob(os.fspath(pattern), recursive=True))
    literal_prefix = list(takewhile(lambda name: not glob.has_magic(name), str(pattern).split("/")))
    matches = []
    for path in sorted(paths, key=str):
        matched_names = str(path).split("/")[len(literal_prefix) :]
        if not is_side_file(path.name) and not any(map(is_writer_metadata, matched_names)):
            matches.append((path, len(matched_names)))
    return matches


def _would_match(pattern: str, day: Day) -> bool:
    """Returns whether the pattern would find one of the day's files if they still existed."""
    return any(
        f"{path}/".startswith(f"{pattern}/") or fnmatch.fnmatchcase(str(path), pattern)
        for path in day.files
    )


def _no_data_error(name: str, *, exists: bool) -> DataError:
    problem = "contains no data files" if exists else "does not exist"
    return DataError(f"{without_secrets(name)} {problem}.\n{_INPUT_REMEDY}")
