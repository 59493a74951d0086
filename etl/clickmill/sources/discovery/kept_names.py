"""Lets the files that a workspace knows keep their days' names, however they are found again."""

from collections.abc import Iterable
from pathlib import PurePath, PurePosixPath
from typing import Any

from clickmill.sources import compression
from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.names import hub_day, is_part, without_extensions
from clickmill.sources.discovery.partitions import Home, home_of
from clickmill.storage.remote.urls import Url


class KeptNames:
    """Gives each file its day. Without this, a file could count again under another name."""

    def __init__(self, remembered: Iterable[Day] = ()) -> None:
        self.days: set[str] = set()
        self._by_file: dict[str, Home] = {}
        self._by_folder: dict[str, Home] = {}
        """The day of a part in each folder."""
        self._moved: set[str] = set()
        """Days that may turn up moved or unpacked, and that the usual rule would name otherwise."""
        self._new_parts: dict[tuple[str, int], Home] = {}
        """The day of the parts in each other folder, which is worked out only once."""
        for day in remembered:
            self.days.add(day.name)
            home = Home(day.name, None if day.members else day.folder)
            inside = [PurePosixPath(member.name.lstrip("/")) for member in day.members]
            for path in inside:
                self._by_file[_in_archive(day.location, path)] = home
            for file in () if inside else day.files:
                self._by_file[_unpacked_name(file)] = home
                if is_part(file):
                    self._by_folder[_folder_of(file)] = home
            first = inside[0] if inside else day.files[0]
            is_unusual = name_by_file(first).name == day.name != home_of(first, 1).name
            if is_unusual and (day.members or not day.available):
                self._moved.add(day.name)

    def home_of(self, path: PurePath | Url, depth: int, *, is_table_file: bool = False) -> Home:
        """Returns the file's day, as `partitions.home_of` does for files that are new."""
        if home := self._by_file.get(_unpacked_name(path)):
            return home
        folder = _folder_of(path)
        if is_part(path) and (beside := self._by_folder.get(folder)):
            return beside if beside.folder else Home(without_extensions(path.name))
        if self._moved and (former := name_by_file(path)).name in self._moved:
            return former
        if not is_part(path):
            return home_of(path, depth, is_table_file=is_table_file)
        if (place := (folder, depth)) not in self._new_parts:
            self._new_parts[place] = home_of(path, depth)
        return self._new_parts[place]

    def name_of_member(self, archive: Any, member: PurePosixPath) -> str | None:
        home = self._by_file.get(_in_archive(archive, member))
        return home.name if home else None


def name_by_file(path: PurePath | Url) -> Home:
    """Returns the day that a manifest of version 2 has for a file. It knows no partitions."""
    if not path.name.startswith("part-"):
        return Home(without_extensions(path.name))
    number = hub_day(path.parent.name)
    return Home(path.parent.name if number is None else f"day_{number}", path.parent)


def _in_archive(archive: Any, member: PurePosixPath) -> str:
    return f"{archive}//{member}"


def _folder_of(path: PurePath | Url) -> str:
    return str(path).rpartition("/")[0]


def _unpacked_name(path: PurePath | Url) -> str:
    name, dot, extension = str(path).rpartition(".")
    return name if dot + extension in compression.SUFFIXES else str(path)
