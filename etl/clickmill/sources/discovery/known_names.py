"""Keeps each file in the day that the workspace already has it in, however it is found again."""

from collections.abc import Iterable
from pathlib import PurePath, PurePosixPath

from clickmill.sources import compression
from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.names import hub_day_number, is_part_file, without_extensions
from clickmill.sources.discovery.partitions import DayAssignment, assign_day
from clickmill.storage.remote.base import Url
from clickmill.storage.remote.urls import Location


class KnownDayNames:
    """A look-up from files to days, in which the workspace's known days override the naming rules.

    Without it, a known file could be found under another day's name and be counted twice.
    """

    def __init__(self, known_days: Iterable[Day] = ()) -> None:
        self.day_names: set[str] = set()
        self._by_file: dict[str, DayAssignment] = {}
        self._by_folder: dict[str, DayAssignment] = {}
        """The day of the known part files in each folder, which new part files there join."""
        self._movable_v2_names: set[str] = set()
        """The days whose files may reappear elsewhere, and that today's rules name differently."""
        self._new_folder_cache: dict[tuple[str, int], DayAssignment] = {}
        """The day of the part files in each unknown folder, by the folder and its depth."""
        for day in known_days:
            self._add(day)

    def assign_day(
        self, path: PurePath | Url, depth: int, *, is_table_file: bool = False
    ) -> DayAssignment:
        """Returns the file's known day, or for a new file what `partitions.assign_day` returns."""
        if known := self._by_file.get(_without_compression_suffix(path)):
            return known
        folder = _parent_name(path)
        if is_part_file(path) and (sibling := self._by_folder.get(folder)):
            if sibling.folder:
                return sibling
            # The known part files in this folder are one day each, so this one is too.
            return DayAssignment(without_extensions(path.name))
        if self._movable_v2_names:
            v2_assignment = assign_day_as_in_v2(path)
            if v2_assignment.name in self._movable_v2_names:
                return v2_assignment
        if not is_part_file(path):
            return assign_day(path, depth, is_table_file=is_table_file)
        if (folder, depth) not in self._new_folder_cache:
            self._new_folder_cache[folder, depth] = assign_day(path, depth)
        return self._new_folder_cache[folder, depth]

    def day_of_member(self, archive: Location, member: PurePosixPath) -> str | None:
        """Returns the name of the known day that has this archive member, or None."""
        known = self._by_file.get(_member_key(archive, member))
        return known.name if known else None

    def _add(self, day: Day) -> None:
        self.day_names.add(day.name)
        first_path: PurePath | Url
        if day.members:
            member_paths = [PurePosixPath(member.name.lstrip("/")) for member in day.members]
            for path in member_paths:
                self._by_file[_member_key(day.location, path)] = DayAssignment(day.name)
            first_path = member_paths[0]
        else:
            assignment = DayAssignment(day.name, day.folder)
            for file in day.files:
                self._by_file[_without_compression_suffix(file)] = assignment
                if is_part_file(file):
                    self._by_folder[_parent_name(file)] = assignment
            first_path = day.files[0]
        has_v2_name = assign_day_as_in_v2(first_path).name == day.name
        is_named_differently_now = assign_day(first_path, 1).name != day.name
        # An archive may be extracted, and files that are gone may have been moved.
        if has_v2_name and is_named_differently_now and (day.members or not day.available):
            self._movable_v2_names.add(day.name)


def assign_day_as_in_v2(path: PurePath | Url) -> DayAssignment:
    """Returns the file's day by the rules of manifest version 2, which ignore partitions."""
    if not path.name.startswith("part-"):
        return DayAssignment(without_extensions(path.name))
    number = hub_day_number(path.parent.name)
    name = path.parent.name if number is None else f"day_{number}"
    return DayAssignment(name, path.parent)


def _member_key(archive: Location, member: PurePosixPath) -> str:
    return f"{archive}//{member}"


def _parent_name(path: PurePath | Url) -> str:
    return str(path).rpartition("/")[0]


def _without_compression_suffix(path: PurePath | Url) -> str:
    stem, dot, extension = str(path).rpartition(".")
    return stem if dot + extension in compression.SUFFIXES else str(path)
