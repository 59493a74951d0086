"""Walks a folder tree, and lists the files in it that may contain rows."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import DataError
from clickmill.sources.discovery import table_logs
from clickmill.sources.discovery.names import is_part_file, natural_key
from clickmill.sources.discovery.partitions import is_day_partition, parse_partition, table_root
from clickmill.sources.discovery.side_files import is_side_file, is_underscore_hidden
from clickmill.sources.discovery.table_logs import LiveFiles
from clickmill.storage.remote.base import Url
from clickmill.storage.remote.urls import Location


@dataclass(frozen=True)
class FoundFile:
    """A file that a walk has found, with what is needed to assign it to a day."""

    path: Location
    depth: int
    """The number of parent folders that the user's input covers, which is at least 1."""
    live_files: LiveFiles | None
    """The current files of the table that this file is in, if that table has a log."""


class FileWalker:
    """One search for data files, which caches the table logs that it looks up above a path.

    It skips the `excluded` paths, and calls `log` for each other skipped entry that may have rows.
    """

    def __init__(self, excluded: Collection[Path], log: Callable[[str], None]) -> None:
        self._excluded = excluded
        self._log = log
        self._live_files_by_table: dict[Location, LiveFiles | None] = {}

    def list_files(
        self, path: Location, depth: int = 0, *, only_part_files: bool = False
    ) -> list[FoundFile]:
        """Returns the file at `path`, or the data files under that folder in natural order.

        `depth` is the number of the path's components that a glob has matched. With
        `only_part_files`, subfolders that cannot belong to this folder's own days are skipped.
        """
        if not path.is_dir():
            live_files = self._live_files(table_root(path.parent))
            return list(self._visit_file(path, max(1, depth), live_files))
        may_be_inside_table = parse_partition(path.name) or path.name == table_logs.ICEBERG_DATA
        live_files = self._live_files(table_root(path)) if may_be_inside_table else None
        return list(self._visit_folder(path, depth + 1, live_files, only_part_files))

    def is_replaced(self, path: Location) -> bool:
        """Returns whether the file is in a table whose log does not list it."""
        live_files = self._live_files(table_root(path.parent))
        return live_files is not None and path not in live_files

    def _live_files(self, table: Location) -> LiveFiles | None:
        if table not in self._live_files_by_table:
            self._live_files_by_table[table] = table_logs.probe_live_files(table)
        return self._live_files_by_table[table]

    def _visit_folder(
        self, folder: Location, depth: int, live_files: LiveFiles | None, only_part_files: bool
    ) -> list[FoundFile]:
        check_utf8_name(str(folder))
        entries: list[Location] = list(folder.iterdir())
        entries.sort(key=lambda entry: natural_key(entry.name))
        entry_names = {entry.name for entry in entries}
        own_live_files = table_logs.read_live_files(folder, entry_names)
        if own_live_files:
            live_files = own_live_files
        if is_day_partition(folder):  # Everything below a day partition belongs to that day.
            only_part_files = False
        has_part_files = bool(parse_partition(folder.name)) or any(map(is_part_file, entries))

        files: list[FoundFile] = []
        for entry in entries:
            if is_side_file(entry.name) or entry in self._excluded or _is_link_loop(entry):
                continue
            is_folder = entry.is_dir()
            if only_part_files and is_folder and not parse_partition(entry.name):
                continue
            if is_underscore_hidden(entry.name) and (is_folder or has_part_files):
                self._log(f"{entry} is skipped, because its name starts with an underscore.")
            elif is_folder:
                files += self._visit_folder(entry, depth + 1, live_files, only_part_files)
            elif not only_part_files or entry.is_file():
                files += self._visit_file(entry, depth, live_files)

        if own_live_files:
            _check_none_missing(own_live_files, [file.path for file in files])
        elif table_logs.SUMMARY in entry_names and (folder / table_logs.SUMMARY).is_file():
            part_files = [
                file.path
                for file in files
                if is_part_file(file.path) and table_root(file.path.parent) == folder
            ]
            table_logs.check_summary(folder, part_files)
        return files

    def _visit_file(
        self, path: Location, depth: int, live_files: LiveFiles | None
    ) -> Iterator[FoundFile]:
        """Yields the file unless its table has replaced it, and raises if it cannot be an input."""
        check_utf8_name(str(path))
        if live_files and path not in live_files:
            return
        if not path.is_file():
            raise DataError(
                f"{path} is a pipe, a device or a broken link.\n"
                "Save the rows to a regular file, and use that as the input."
            )
        if path.stat().st_size < 0:
            raise DataError(
                f"The server does not report the size of {path}, so an incomplete transfer could "
                "go unnoticed.\nDownload it first, with `download --source` or another tool."
            )
        yield FoundFile(path, depth, live_files)


def check_utf8_name(name: str) -> None:
    """Raises a DataError if a file's name is not valid UTF-8."""
    if re.search("[\ud800-\udfff]", name):  # Python decodes invalid bytes to these surrogates.
        raise DataError(f"The name {name!a} is not UTF-8 text.\nRename the file.")


def _check_none_missing(live_files: LiveFiles, paths: Collection[Location]) -> None:
    if missing := live_files.names - set(map(live_files.name_in_log, paths)):
        raise DataError(
            f"The log of the table {live_files.table} lists {min(missing)}, which is missing.\n"
            "Get the whole table again."
        )


def _is_link_loop(entry: Location) -> bool:
    """Returns whether the entry is a link to a folder that contains it."""
    if isinstance(entry, Url) or not entry.is_symlink():
        return False
    return entry.parent.resolve().is_relative_to(entry.resolve())
