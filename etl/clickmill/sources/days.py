"""Turns files, folders, archives, globs and URLs into days."""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from clickmill.errors import DataError
from clickmill.remote.urls import Place, Url, place_at, without_secrets
from clickmill.sources import packing
from clickmill.sources.forms import Member, RawFile, may_unpack_to
from clickmill.sources.names import day_name, is_part, natural_key

_NOT_DATA = re.compile(
    r"[._].*|(readme|licen[cs]e|checksums?|(md5|sha\d*)sums?)(\..*)?|.*\.(md|md5|sha\d*|crc)(sum)?",
    re.IGNORECASE,
)

Lister = Callable[[Place], Sequence[Member] | None]


@dataclass(frozen=True)
class Day:
    name: str
    files: tuple[Place, ...]
    whole_folder: bool = False
    """Whether the day is every part in its folder, also those that arrive later."""
    members: tuple[Member, ...] = ()
    """Where the day is in an archive, which is then its one file."""
    packed_copies: tuple[Place, ...] = ()
    """Compressed files that are passed over, because their names say that they hold the same."""
    is_foreign: bool = False
    """Whether this is a crit_parquet/ of another tool's, which may be normalized already."""

    def __str__(self) -> str:
        return str(self.contents[0] if self.members else self.location)

    @property
    def location(self) -> Place:
        return self.files[0].parent if is_part(self.files[0]) else self.files[0]

    @property
    def contents(self) -> list[RawFile]:
        inside = [RawFile(self.files[0], member) for member in self.members]
        return inside or list(map(RawFile, self.files))

    @property
    def available(self) -> bool:
        return all(path.is_file() for path in self.files)


def read_members(path: Place) -> list[Member] | None:
    """None for a file that is no archive."""
    with path.open("rb") as file:
        if not (layers := packing.archive_layers(file, path)):
            return None
        members = [Member(*each, layers) for each in packing.list_members(file, layers, path)]
    for member in members:
        _check_name(member.name)
    if any(member.name == "[Content_Types].xml" for member in members):
        raise DataError(f"{path} is a spreadsheet or a document.\nGive the click log itself.")
    return members


@dataclass(frozen=True)
class Finder:
    passed_over: Collection[Path] = ()
    members_of: Lister = read_members

    def find(self, inputs: Iterable[str], gone: Collection[Day] = ()) -> dict[str, Day]:
        """An input may still name one of the days whose files are `gone`."""
        found: list[Day] = []
        for given in inputs:
            if not given:  # Most likely an unset shell variable, and not the current folder.
                raise DataError("An input's name is empty.\nName click logs, or a folder of them.")
            pattern = place_at(given)
            remembered = [day for day in gone if _would_find(str(pattern), day)]
            paths = _expand(pattern)
            days = [day for path in paths for day in self._days_at(path)]
            names = {day.name for day in days}
            days += [day for day in remembered if day.name not in names]
            if not days:
                if isinstance(pattern, Url) and not glob.has_magic(str(pattern)):
                    pattern.stat()  # Raises with the server's answer.
                problem = "holds no data files" if paths else "does not exist"
                raise DataError(
                    f"{without_secrets(given)} {problem}.\nName click logs, or a folder of them."
                )
            found += days
        return _by_name(found)

    def days_in(self, folder: Path) -> dict[str, Day]:
        """The days in a folder, which may be empty or absent."""
        return _by_name(self._days_at(folder) if folder.is_dir() else [])

    def files_in(self, folder: Path) -> Iterator[Path]:
        """All that may be data, also a packed file beside its copy, but not behind a link."""
        for entry in _listing(folder) if folder.is_dir() else []:
            assert isinstance(entry, Path)
            if entry.is_file():
                yield entry
            elif not entry.is_symlink():
                yield from self.files_in(entry)

    def _days_at(self, path: Place) -> Iterator[Day]:
        _check_name(str(path))
        if path.is_dir():
            entries = _listing(path)
            if parts := _parts(entries):
                yield _with_parts_of([Day(day_name(parts[0]), parts, whole_folder=True)])
            for entry in sorted(set(entries).difference(parts, self.passed_over), key=str):
                if not _links_upwards(entry):
                    yield from self._days_at(entry)
        elif not path.is_file():
            raise DataError(
                f"{path} is a pipe, a device or a broken link.\n"
                "Save the rows to a file, and name that."
            )
        elif path.stat().st_size < 0:
            raise DataError(
                f"{path} does not tell its size, so a cut transfer could pass for a whole one.\n"
                "Fetch it first, with `download --source` or another tool."
            )
        elif not is_part(path) and (members := self.members_of(path)) is not None:
            yield from days_of_archive(path, members)
        else:
            yield Day(day_name(path), (path,))


def days_of_archive(archive: Place, members: Iterable[Member]) -> Iterator[Day]:
    folders: dict[PurePosixPath, list[Member]] = defaultdict(list)
    for member in sorted(members, key=lambda each: natural_key(each.name)):
        inside = PurePosixPath(day_name(archive), member.name.lstrip("/"))
        if any(_NOT_DATA.fullmatch(name) for name in inside.parts[1:] if name != ".."):
            continue
        if is_part(inside):
            folders[inside.parent].append(member)
        else:
            yield Day(day_name(inside), (archive,), members=(member,))
    for folder, parts in folders.items():
        yield Day(day_name(folder / "part-"), (archive,), members=tuple(parts))


def parts_in(folder: Place) -> tuple[Place, ...]:
    return _parts(_listing(folder))


def joined(first: Day, second: Day) -> Day | None:
    """The one day that two findings of a name make, if they do. `second` is the fresher."""
    if first.location.resolve() == second.location.resolve():
        if is_part(first.files[0]):
            return _with_parts_of([first, second])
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


def name_clash(first: Day, second: Day, remedy: str) -> DataError:
    return DataError(f'Both {first} and {second} would be the day "{first.name}".\n{remedy}')


def _by_name(found: Iterable[Day]) -> dict[str, Day]:
    findings: dict[tuple[str, Place, tuple[Member, ...]], list[Day]] = defaultdict(list)
    for day in found:  # A glob finds each part on its own.
        findings[day.name, day.location, day.members].append(day)
    days: dict[str, Day] = {}
    for day in map(_with_parts_of, findings.values()):
        known = days.get(day.name)
        both = joined(known, day) if known else day
        if both is None:
            raise name_clash(days[day.name], day, "Rename one of them, or leave it out.")
        days[day.name] = both
    return days


def _with_parts_of(days: Sequence[Day]) -> Day:
    files = {path.name: path for day in days for path in day.files}
    twins = {name + suffix for name in files for suffix in packing.SUFFIXES} & files.keys()
    packed = {*map(files.pop, twins), *(path for day in days for path in day.packed_copies)}
    ordered = tuple(files[name] for name in sorted(files, key=natural_key))
    whole_folder = any(day.whole_folder for day in days)
    return replace(days[0], files=ordered, whole_folder=whole_folder, packed_copies=tuple(packed))


def _is_unpacked_copy(copy: Day, packed: Day) -> bool:
    if copy.members:
        return False
    if not packed.members:
        names = [[f"{path}{end}" for path in copy.files] for end in packing.SUFFIXES]
        return list(map(str, packed.files)) in names
    return f"{copy.location}/".startswith(f"{packed.location.parent}/") and (
        [(path.name, path.is_file() and path.stat().st_size) for path in copy.files]
        == [(PurePosixPath(member.name).name, member.size) for member in packed.members]
    )


def _expand(pattern: Place) -> list[Place]:
    if pattern.is_file() or pattern.is_dir() or (isinstance(pattern, Path) and pattern.exists()):
        return [pattern]
    matches: Iterable[Place]
    if isinstance(pattern, Url):
        matches = pattern.matches()
    else:
        matches = map(Path, glob.glob(os.fspath(pattern), recursive=True))
    return sorted((path for path in matches if not _NOT_DATA.fullmatch(path.name)), key=str)


def _would_find(pattern: str, day: Day) -> bool:
    return any(
        f"{path}/".startswith(f"{pattern}/") or fnmatch.fnmatchcase(str(path), pattern)
        for path in day.files
    )


def _check_name(name: str) -> None:
    if re.search("[\ud800-\udfff]", name):  # How Python carries bytes that are no UTF-8.
        raise DataError(f"The name {name!a} is not UTF-8 text.\nRename the file.")


def _links_upwards(entry: Place) -> bool:
    if isinstance(entry, Url) or not entry.is_symlink():
        return False
    return entry.parent.resolve().is_relative_to(entry.resolve())


def _listing(folder: Place) -> list[Place]:
    entries = [entry for entry in folder.iterdir() if not _NOT_DATA.fullmatch(entry.name)]
    return sorted(entries, key=lambda entry: natural_key(entry.name))


def _parts(entries: Sequence[Place]) -> tuple[Place, ...]:
    return tuple(entry for entry in entries if is_part(entry) and entry.is_file())
