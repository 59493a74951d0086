"""Defines `Day`, and merges or rejects days that are found more than once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import PurePosixPath

from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources import compression
from clickmill.sources.archives import ArchiveMember
from clickmill.sources.discovery.names import held_out_split, part_file_sort_key
from clickmill.sources.discovery.partitions import parse_partition, partitions_above
from clickmill.sources.discovery.table_logs import LiveFiles
from clickmill.sources.file_format import MemberFormatCache, RawFile, may_decompress_to
from clickmill.sources.parquet.partition_columns import may_be_column
from clickmill.storage.documents import digest
from clickmill.storage.remote.urls import Location


@dataclass(frozen=True)
class Day:
    """A named set of input rows, which is one file, a folder of part files, or archive members."""

    name: str
    files: tuple[Location, ...]
    """The files in reading order. For a day inside an archive, this is just the archive."""
    whole_folder: bool = False
    """Whether the day takes all of its part files in `folder`, including those added later."""
    members: tuple[ArchiveMember, ...] = ()
    """The members that hold the rows, if the day is inside an archive."""
    folder: Location | None = None
    """The folder that contains all the part files, or None if the day has no part files."""
    compressed_copies: tuple[Location, ...] = ()
    """The compressed files that are skipped, because by their names they duplicate `files`."""
    is_external: bool = False
    """Whether the day is another tool's crit_parquet/, whose rows may already be normalized."""
    live_files: LiveFiles | None = field(default=None, compare=False)
    """The files that the table's log lists, if the day belongs to a table that has a log."""
    member_formats: MemberFormatCache | None = field(default=None, compare=False)
    """A cache of the file formats of the archive's members, which all of its days share."""

    def __str__(self) -> str:
        return str(self.raw_files[0] if self.members else self.location)

    @property
    def location(self) -> Location:
        """Returns the day's folder if it has one, and otherwise its first file."""
        return self.folder or self.files[0]

    @cached_property
    def raw_files(self) -> list[RawFile]:
        """Returns the files or archive members to read, in order, each with its partitions."""
        if self.members:
            return [member_file(self.files[0], member) for member in self.members]
        raw_files = []
        # Files in one folder have the same partitions, so those are parsed once for each folder.
        for _, group in groupby(self.files, lambda path: str(path).rpartition("/")[0]):
            paths = list(group)
            partitions = partitions_above(paths[0], self.folder)
            raw_files += [RawFile(path, None, partitions) for path in paths]
        return raw_files

    def partitions_key(self, schema: Schema) -> str:
        """Returns a digest of the partitions that may supply columns, or "" if there are none."""
        partitions_by_file = [
            [(key, value) for key, value in file.partitions if may_be_column(key, schema)]
            for file in self.raw_files
        ]
        return digest(partitions_by_file) if any(partitions_by_file) else ""

    @property
    def available(self) -> bool:
        """Returns whether all of the day's files still exist."""
        return all(path.is_file() for path in self.files)


def member_file(archive: Location, member: ArchiveMember) -> RawFile:
    """Returns the member as a file to read, with the partitions above and inside the archive."""
    inner_partitions = filter(None, map(parse_partition, PurePosixPath(member.name).parent.parts))
    return RawFile(archive, member, (*partitions_above(archive, None), *inner_partitions))


def merge_by_name(found_days: Iterable[Day]) -> dict[str, Day]:
    """Merges the days that have the same name, or raises a DataError if they are different days."""
    # The search yields each part file as a separate day. Grouping them first merges a folder in one
    # step, instead of once for each file.
    groups: dict[tuple[str, Location, tuple[ArchiveMember, ...]], list[Day]] = defaultdict(list)
    for day in found_days:
        groups[day.name, day.location, day.members].append(day)
    days: dict[str, Day] = {}
    for day in _with_splits_apart([_merge_part_files(group) for group in groups.values()]):
        known = days.get(day.name)
        merged = merge_days(known, day) if known else day
        if merged is None:
            raise name_clash_error(days[day.name], day, "Rename one of them, or leave it out.")
        days[day.name] = merged
    return days


def _with_splits_apart(days: list[Day]) -> Iterator[Day]:
    """Yields the days, but with the name "log.test" for log.test.csv beside log.train.csv."""
    splits = [None if day.folder or day.members else held_out_split(day.files[0]) for day in days]
    splits_by_name = defaultdict(set)
    for day, split in zip(days, splits, strict=True):
        splits_by_name[day.name].add(split)
    for day, split in zip(days, splits, strict=True):
        is_renamed = split and len(splits_by_name[day.name]) > 1
        yield replace(day, name=f"{day.name}.{split}") if is_renamed else day


def merge_days(first: Day, second: Day) -> Day | None:
    """Merges two days of the same name, or returns None if they are different days.

    They are the same day if they are in the same location, or if one is a decompressed copy of the
    other, which is then preferred. `second` is the one that was found more recently.
    """
    if first.location.resolve() == second.location.resolve():
        if first.folder:
            return _merge_part_files([_without_replaced_files(first, second), second])
        first_names = [member.name for member in first.members]
        second_names = [member.name for member in second.members]
        return second if first_names == second_names else None
    for compressed, copy in (first, second), (second, first):
        if _is_decompressed_copy(copy, compressed):
            return copy if compressed.members else replace(copy, compressed_copies=compressed.files)
    return None


def check_decompressed_copies(day: Day) -> None:
    """Raises a DataError if a decompressed file does not have the size of its original's content.

    Such a file may be left over from an interrupted gunzip.
    """
    for compressed in day.compressed_copies:
        copy = compressed.with_name(compressed.name.rpartition(".")[0])
        if compressed.is_file() and not may_decompress_to(compressed, copy.stat().st_size):
            raise DataError(
                f'Both {copy} and {compressed} would be the day "{day.name}", and they differ in '
                "size.\nOne may be cut short or edited. Remove or rename the one that is wrong."
            )


def check_no_file_twice(days: Iterable[Day]) -> None:
    """Raises a DataError if a file belongs to two days.

    That can happen when the user names both a folder and one of its parents.
    """
    day_by_file: dict[tuple[Location, ArchiveMember | None], Day] = {}
    for day in days:
        for file in day.raw_files:
            other = day_by_file.setdefault((file.path, file.member), day)
            if other is not day:
                raise DataError(
                    f'{file} would be in both the days "{other.name}" and "{day.name}", and be '
                    "counted twice.\nName only one of the folders that contain it."
                )


def name_clash_error(first: Day, second: Day, remedy: str) -> DataError:
    """Returns the error to raise for two different days that have the same name."""
    return DataError(f'Both {first} and {second} would be the day "{first.name}".\n{remedy}')


def _without_replaced_files(known: Day, latest: Day) -> Day:
    """Drops the files of `known` that the table's log no longer lists.

    Such a table leaves replaced files on disk, and their rows must not be counted twice. Only files
    in folders that the latest search covered are dropped.
    """
    live_files = latest.live_files
    if live_files is None:
        return known
    searched_files = known.files if latest.whole_folder else latest.files
    searched_folders = {path.parent for path in searched_files}
    files = [
        path for path in known.files if path in live_files or path.parent not in searched_folders
    ]
    return replace(known, files=tuple(files))


def _merge_part_files(days: Sequence[Day]) -> Day:
    """Returns the last of the days, with the part files of all of them in reading order."""
    latest = days[-1]
    if not days[0].folder:
        return latest
    # Each key is a file's path relative to its day's folder, with a leading slash.
    files = {str(path).removeprefix(str(day.folder)): path for day in days for path in day.files}
    compressed_copies = {path for day in days for path in day.compressed_copies}
    compressed_names = {name + suffix for name in files for suffix in compression.SUFFIXES}
    for name in compressed_names & files.keys():
        compressed_copies.add(files.pop(name))
    # The days may reach the folder through different links, but all paths must start with one.
    folder = latest.location
    ordered_files = []
    for name in sorted(files, key=part_file_sort_key):
        is_under_folder = str(files[name]) == f"{folder}{name}"
        ordered_files.append(files[name] if is_under_folder else folder / name.lstrip("/"))
    return replace(
        latest,
        files=tuple(ordered_files),
        whole_folder=any(day.whole_folder for day in days),
        compressed_copies=tuple(compressed_copies),
    )


def _is_decompressed_copy(copy: Day, compressed: Day) -> bool:
    """Returns whether `copy` looks like the result of decompressing or extracting `compressed`."""
    if copy.members:
        return False
    if not compressed.members:
        compressed_names = [str(path) for path in compressed.files]
        return any(
            compressed_names == [f"{path}{suffix}" for path in copy.files]
            for suffix in compression.SUFFIXES
        )
    if not f"{copy.location}/".startswith(f"{compressed.location.parent}/"):
        return False
    extracted = [(path.name, path.stat().st_size if path.is_file() else 0) for path in copy.files]
    archived = [(PurePosixPath(member.name).name, member.size) for member in compressed.members]
    return extracted == archived
