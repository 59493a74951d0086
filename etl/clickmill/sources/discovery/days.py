"""Turns files, folders, archives, globs and URLs into days."""

import fnmatch
import glob
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, dropwhile
from pathlib import Path, PurePosixPath

from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources import archives
from clickmill.sources.archives import Member
from clickmill.sources.discovery.day import Day, by_name, check_copies, member_file
from clickmill.sources.discovery.kept_names import KeptNames
from clickmill.sources.discovery.names import is_part, natural_key, part_order, without_extensions
from clickmill.sources.discovery.partitions import DAY_KEYS, Home, home_of
from clickmill.sources.discovery.side_files import is_set_aside, is_side_file, is_writers_file
from clickmill.sources.discovery.walking import Found, Walk, check_name
from clickmill.sources.file_format import MemberForms, RawFile
from clickmill.sources.input_splits import has_rows
from clickmill.storage.remote.urls import Location, Url, place_at, without_secrets

__all__ = ["Day", "Finder", "check_copies"]

ARCHIVE_EXTENSIONS = {".zip", ".tar", ".tgz"}


@dataclass(frozen=True)
class Finder:
    schema: Schema
    passed_over: Collection[Path] = ()
    members_of: Callable[[Location], Sequence[Member] | None] = archives.read_members
    kept_names: KeptNames = field(default_factory=KeptNames)
    say: Callable[[str], None] = lambda _: None
    """Hears of what is passed over although it may hold rows."""

    def find(self, inputs: Sequence[str], gone: Collection[Day] = ()) -> dict[str, Day]:
        """An input may still name one of the days whose files are `gone`."""
        found = chain.from_iterable(self._found_by_input(inputs, gone))
        return self._without_empty_partitions(by_name(found))

    def find_in_order(self, inputs: Sequence[str]) -> list[Day]:
        """Returns each input's days in natural order, and joins no parts of different inputs.

        A shell's `*` makes an input of each part, so parts without rows are left out.
        """
        by_input = (by_name(found) for found in self._found_by_input(inputs, ()))
        days = [each[name] for each in by_input for name in sorted(each, key=natural_key)]
        return [day for day in days if not (day.folder and _has_no_rows(day, self.schema))] or days

    def days_in(self, folder: Path) -> dict[str, Day]:
        """The days in a folder, which may be empty or absent."""
        walk = Walk(self.passed_over, self.say)
        days = by_name(self._days_at(walk, folder, 0) if folder.is_dir() else [])
        return self._without_empty_partitions(days)

    def parts_in(self, folder: Location) -> dict[str, Day]:
        """Returns the days whose parts lie in this folder. It looks for no other days."""
        files = self._silent_walk.files_at(folder, only_parts=True)
        homes = ((each, self._home_of(each)) for each in files if not _may_be_packed(each.path))
        return by_name(_part(each, home, folder) for each, home in homes if home.folder == folder)

    def files_in(self, folder: Path) -> Iterator[Path]:
        """All that may be data, also a packed file beside its copy, but not behind a link."""
        entries = folder.iterdir() if folder.is_dir() else []
        for entry in sorted(entries, key=lambda entry: natural_key(entry.name)):
            if is_side_file(entry.name):
                continue
            if entry.is_file():
                yield entry
            elif not entry.is_symlink() and not is_set_aside(entry.name):
                yield from self.files_in(entry)

    def days_of_archive(self, archive: Location, members: Iterable[Member]) -> list[Day]:
        top = PurePosixPath(without_extensions(archive.name))
        groups: dict[tuple[str, object], list[Member]] = defaultdict(list)
        for member in sorted(members, key=lambda each: part_order(each.name)):
            check_name(member.name)
            inside = PurePosixPath(member.name.lstrip("/"))
            if any(is_side_file(name) for name in inside.parts if name != ".."):
                continue
            home = home_of(top / inside, len(inside.parts))
            if any(map(is_set_aside, inside.parts)) and not self._is_wanted(
                member_file(archive, member),
                may_be_day=not home.folder and is_set_aside(inside.name),
            ):
                continue
            kept = self.kept_names.name_of_member(archive, inside)
            groups[kept or home.name, home.folder or member].append(member)
        days = [Day(name, (archive,), members=tuple(each)) for (name, _), each in groups.items()]
        forms = MemberForms([file for day in days for file in day.contents])
        return [replace(day, member_forms=forms) for day in days]

    @cached_property
    def _silent_walk(self) -> Walk:
        return Walk(self.passed_over, lambda _: None)

    def _found_by_input(self, inputs: Sequence[str], gone: Collection[Day]) -> list[list[Day]]:
        found: list[list[Day]] = []
        walk = Walk(self.passed_over, self.say)
        for given in inputs:
            if not given:  # Most likely an unset shell variable, and not the current folder.
                raise DataError("An input's name is empty.\nName click logs, or a folder of them.")
            pattern = place_at(given)
            if is_writers_file(pattern.name):  # A shell's * finds these too.
                continue
            paths = _expand(pattern)
            days = [day for path, depth in paths for day in self._days_at(walk, path, depth)]
            names = {day.name for day in days}
            days += [d for d in gone if d.name not in names and _would_find(str(pattern), d)]
            if not days and not (paths and all(walk.is_replaced(path) for path, _ in paths)):
                if isinstance(pattern, Url) and not glob.has_magic(str(pattern)):
                    pattern.stat()  # Raises with the server's answer.
                raise _nothing_in(given, exists=bool(paths))
            found.append(days)
        if inputs and not any(found):
            raise _nothing_in(inputs[0], exists=True)
        return found

    def _days_at(self, walk: Walk, path: Location, depth: int) -> Iterator[Day]:
        """Yields each part as a day of its own, which `by_name` joins with the others."""
        for each in walk.files_at(path, depth):
            is_named = each.path == path and not depth
            is_doubtful = is_set_aside(each.path.name) and not is_named
            if is_doubtful and not self._is_wanted(RawFile(each.path), may_be_day=True):
                continue
            is_plain = is_part(each.path) and not _may_be_packed(each.path)
            if not is_plain and (members := self.members_of(each.path)) is not None:
                yield from self.days_of_archive(each.path, members)
            else:
                yield _part(each, self._home_of(each), path)

    def _home_of(self, found: Found) -> Home:
        is_table_file = found.live_files is not None
        return self.kept_names.home_of(found.path, found.depth, is_table_file=is_table_file)

    def _is_wanted(self, file: RawFile, *, may_be_day: bool) -> bool:
        """Decides on a name with an underscore, which tools also give to files of their own."""
        reason = "its name starts with an underscore"
        if may_be_day:
            try:
                if has_rows(file, self.schema):
                    return True
                reason += " and it has no rows"
            except DataError:
                reason += " and it is not readable as a click log"
        self.say(f"{file} is passed over, as {reason}.")
        return False

    def _without_empty_partitions(self, days: dict[str, Day]) -> dict[str, Day]:
        """A tool that reads a table back finds no day where a partition has no rows."""
        kept = {
            name: day
            for name, day in days.items()
            if name in self.kept_names.days or not _is_empty_partition(day, self.schema)
        }
        for name in (name for name in days if kept and name not in kept):
            self.say(f"{name} is passed over, as its parts have no rows.")
        return kept or days


def _part(found: Found, home: Home, searched: Location) -> Day:
    is_whole = bool(home.folder) and f"{home.folder}/".startswith(f"{searched}/")
    return Day(home.name, (found.path,), is_whole, folder=home.folder, live_files=found.live_files)


def _may_be_packed(path: Location) -> bool:
    return bool(ARCHIVE_EXTENSIONS.intersection(PurePosixPath(path.name).suffixes))


def _is_empty_partition(day: Day, schema: Schema) -> bool:
    if day.members or not any(key.lower() in DAY_KEYS for key, _ in day.contents[0].partitions):
        return False
    return _has_no_rows(day, schema)


def _has_no_rows(day: Day, schema: Schema) -> bool:
    try:
        if any(has_rows(file, schema) for file in day.contents):
            return False
    except DataError:  # Reading the day will say what is wrong.
        return False
    # No writer leaves a Parquet file without bytes, but a failed copy does.
    return all(path.stat().st_size for path in day.files if path.name.endswith(".parquet"))


def _expand(pattern: Location) -> list[tuple[Location, int]]:
    """Returns each path that the pattern names, and how many folders above it are searched."""
    if pattern.is_file() or pattern.is_dir() or (isinstance(pattern, Path) and pattern.exists()):
        return [(pattern, 0)]
    matches: Iterable[Location]
    if isinstance(pattern, Url):
        matches = pattern.matches()
    else:
        matches = map(Path, glob.glob(os.fspath(pattern), recursive=True))
    names = str(pattern).split("/")
    fixed = len(names) - len(list(dropwhile(lambda name: not glob.has_magic(name), names)))
    below = ((path, str(path).split("/")[fixed:]) for path in sorted(matches, key=str))
    return [
        (path, len(names))
        for path, names in below
        if not is_side_file(path.name) and not any(map(is_writers_file, names))
    ]


def _would_find(pattern: str, day: Day) -> bool:
    return any(
        f"{path}/".startswith(f"{pattern}/") or fnmatch.fnmatchcase(str(path), pattern)
        for path in day.files
    )


def _nothing_in(given: str, *, exists: bool) -> DataError:
    problem = "holds no data files" if exists else "does not exist"
    return DataError(f"{without_secrets(given)} {problem}.\nName click logs, or a folder of them.")
