"""Lists the files under a folder that may hold rows."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import DataError
from clickmill.sources.discovery import table_logs
from clickmill.sources.discovery.names import is_part, natural_key
from clickmill.sources.discovery.partitions import is_day_partition, partition_of, table_of
from clickmill.sources.discovery.side_files import is_set_aside, is_side_file
from clickmill.sources.discovery.table_logs import LiveFiles
from clickmill.storage.remote.urls import Location, Url


@dataclass(frozen=True)
class Found:
    path: Location
    depth: int
    """The number of folders above the file that the user named."""
    live_files: LiveFiles | None


class Walk:
    """One search for files. It reads the log of each table once."""

    def __init__(self, passed_over: Collection[Path], say: Callable[[str], None]) -> None:
        self._passed_over, self._say = passed_over, say
        self._logs: dict[Location, LiveFiles | None] = {}

    def files_at(self, path: Location, depth: int = 0, *, only_parts: bool = False) -> list[Found]:
        """Lists a file, or all files under a folder, which is `depth` below what the user named.

        With `only_parts`, folders that cannot hold parts of this folder's days are left out.
        """
        if not path.is_dir():
            live = self._log_of(table_of(path.parent))
            return list(self._file(path, max(1, depth), live))
        is_inside_table = partition_of(path.name) or path.name == "data"
        live = self._log_of(table_of(path)) if is_inside_table else None
        return list(self._folder(path, depth + 1, live, only_parts))

    def is_replaced(self, path: Location) -> bool:
        """Tells whether this is a file of a table whose log does not list it."""
        live = self._log_of(table_of(path.parent))
        return live is not None and path not in live

    def _log_of(self, table: Location) -> LiveFiles | None:
        if table not in self._logs:
            self._logs[table] = table_logs.live_files_above(table)
        return self._logs[table]

    def _folder(
        self, folder: Location, depth: int, live: LiveFiles | None, only_parts: bool
    ) -> Iterator[Found]:
        check_name(str(folder))
        entries: list[Location] = list(folder.iterdir())
        entries.sort(key=lambda entry: natural_key(entry.name))
        names = {entry.name for entry in entries}
        own_log = table_logs.live_files(folder, names)
        live, found = own_log or live, list[Found]()
        only_parts = only_parts and not is_day_partition(folder)
        has_parts = bool(partition_of(folder.name)) or any(map(is_part, entries))
        for entry in entries:
            if is_side_file(entry.name) or entry in self._passed_over or _links_upwards(entry):
                continue
            is_folder = entry.is_dir()
            if only_parts and is_folder and not partition_of(entry.name):
                continue
            if is_set_aside(entry.name) and (is_folder or has_parts):
                self._say(f"{entry} is passed over, as its name starts with an underscore.")
            elif is_folder:
                found += self._folder(entry, depth + 1, live, only_parts)
            elif not only_parts or entry.is_file():
                found += self._file(entry, depth, live)
        if own_log:
            _check_none_missing(own_log, [each.path for each in found])
        elif table_logs.SUMMARY in names and (folder / table_logs.SUMMARY).is_file():
            paths = (each.path for each in found if is_part(each.path))
            parts = [path for path in paths if table_of(path.parent) == folder]
            table_logs.check_summary(folder, parts)
        yield from found

    def _file(self, path: Location, depth: int, live: LiveFiles | None) -> Iterator[Found]:
        check_name(str(path))
        if live and path not in live:
            return
        if not path.is_file():
            raise DataError(
                f"{path} is a pipe, a device or a broken link.\n"
                "Save the rows to a file, and name that."
            )
        if path.stat().st_size < 0:
            raise DataError(
                f"{path} does not tell its size, so a cut transfer could pass for a whole one.\n"
                "Fetch it first, with `download --source` or another tool."
            )
        yield Found(path, depth, live)


def check_name(name: str) -> None:
    if re.search("[\ud800-\udfff]", name):  # How Python carries bytes that are no UTF-8.
        raise DataError(f"The name {name!a} is not UTF-8 text.\nRename the file.")


def _check_none_missing(live: LiveFiles, paths: Collection[Location]) -> None:
    if missing := live.names - set(map(live.name_of, paths)):
        raise DataError(
            f"The log of the table {live.table} lists {min(missing)}, which is not there.\n"
            "Get the whole table again."
        )


def _links_upwards(entry: Location) -> bool:
    if isinstance(entry, Url) or not entry.is_symlink():
        return False
    return entry.parent.resolve().is_relative_to(entry.resolve())
