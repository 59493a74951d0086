"""Turns files, folders and globs into days."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import DataError
from clickmill.sources.names import day_name, is_part, natural_key

_NOT_DATA = re.compile(
    r"[._].*|(readme|licen[cs]e|checksums?|(md5|sha\d*)sums?)(\..*)?|.*\.(md|md5|sha\d*|crc)(sum)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Day:
    name: str
    files: tuple[Path, ...]
    whole_folder: bool = False
    """Whether the day is every part in its folder, also those that arrive later."""

    @property
    def location(self) -> Path:
        return self.files[0].parent if is_part(self.files[0]) else self.files[0]

    @property
    def available(self) -> bool:
        return all(path.is_file() for path in self.files)


def find_days(
    inputs: Iterable[str], passed_over: Collection[Path] = (), gone: Collection[Day] = ()
) -> dict[str, Day]:
    """An input may still name one of the days whose files are `gone`."""
    days: dict[str, Day] = {}
    for given in inputs:
        pattern = os.path.abspath(os.path.expanduser(given))
        paths = _expand(given, pattern)
        found = [day for path in paths for day in _days_at(path, passed_over)]
        names = {day.name for day in found}
        found += [day for day in gone if day.name not in names and _would_find(pattern, day)]
        if not found:
            problem = "holds no data files" if paths else "does not exist"
            raise DataError(f"{given} {problem}.\nName click logs, or a folder of them.")
        _add(days, found)
    return days


def days_in(folder: Path) -> dict[str, Day]:
    """The days in a folder, which may be empty or absent."""
    days: dict[str, Day] = {}
    _add(days, _days_at(folder, ()) if folder.is_dir() else [])
    return days


def parts_in(folder: Path) -> tuple[Path, ...]:
    return tuple(path for path in _listing(folder) if is_part(path) and path.is_file())


def joined(first: Day, second: Day) -> Day | None:
    """The one day that two findings of a name make, if they do."""
    if first.location.resolve() == second.location.resolve():
        files = {path.name: path for path in (*second.files, *first.files)}
        ordered = tuple(files[name] for name in sorted(files, key=natural_key))
        whole_folder = first.whole_folder or second.whole_folder
        return Day(first.name, ordered if is_part(ordered[0]) else first.files, whole_folder)
    for archive, unpacked in (first, second), (second, first):
        if archive.location == Path(f"{unpacked.location}.gz"):
            return unpacked
    return None


def name_clash(first: Day, second: Day, remedy: str) -> DataError:
    return DataError(
        f'Both {first.location} and {second.location} would be the day "{first.name}".\n{remedy}'
    )


def _add(days: dict[str, Day], found: Iterable[Day]) -> None:
    for day in found:
        known = days.setdefault(day.name, day)
        if known is not day:
            both = joined(known, day)
            if both is None:
                raise name_clash(known, day, "Rename one of them, or leave it out.")
            days[day.name] = both


def _expand(given: str, pattern: str) -> list[Path]:
    if re.match(r"[a-z][a-z0-9+]*://", given):
        raise DataError(f"{given} is a URL, and clickmill reads local files.\nDownload it first.")
    if not given:  # Most likely an unset shell variable, and not the current folder.
        raise DataError("An input's name is empty.\nName click logs, or a folder of them.")
    if os.path.exists(pattern):
        return [Path(pattern)]
    matches = map(Path, glob.glob(pattern, recursive=True))
    return sorted(path for path in matches if not _NOT_DATA.fullmatch(path.name))


def _would_find(pattern: str, day: Day) -> bool:
    return any(
        path.is_relative_to(pattern) or fnmatch.fnmatchcase(str(path), pattern)
        for path in day.files
    )


def _days_at(path: Path, passed_over: Collection[Path]) -> Iterator[Day]:
    if path.is_dir():
        if parts := parts_in(path):
            yield Day(day_name(parts[0]), parts, whole_folder=True)
        for entry in sorted(set(_listing(path)).difference(parts, passed_over)):
            links_upwards = entry.is_symlink() and path.resolve().is_relative_to(entry.resolve())
            if not links_upwards:
                yield from _days_at(entry, passed_over)
    elif path.is_file():
        yield Day(day_name(path), (path,))
    else:
        raise DataError(
            f"{path} is a pipe, a device or a broken link.\nSave the rows to a file, and name that."
        )


def _listing(folder: Path) -> list[Path]:
    names = [name for name in os.listdir(folder) if not _NOT_DATA.fullmatch(name)]
    return [folder / name for name in sorted(names, key=natural_key)]
