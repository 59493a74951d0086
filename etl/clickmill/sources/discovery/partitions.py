"""Parses Hive-style `KEY=VALUE` partition folders, and assigns a file to a day by its path."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from clickmill.sources.discovery.names import (
    PUBLISHED_DAYS,
    hub_day_number,
    is_part_file,
    without_extensions,
)
from clickmill.storage.remote.base import Url

DAY_KEYS = "day", "date", "dt", "ds"
"""A partition with one of these keys, in upper or lower case, is a day."""
NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"

Partitions = tuple[tuple[str, str], ...]
"""The (key, value) pairs of nested partition folders, outermost first. A null's value is ""."""

_PARTITION = re.compile(r"(?P<key>.+?)(?:=|%3[Dd])(?P<value>.*)", re.DOTALL)
_WHOLE_NUMBER = re.compile(r"([0-9]{1,7})(?:\.0)?")
_DATE = re.compile(r"([0-9]{4}-?[0-9]{2}-?[0-9]{2})(?:[ T]00:00:00(?:\.0+)?(?:Z|[-+][0-9:]+)?)?")
"""Matches a date, or a timestamp at midnight. Group 1 is the date."""
_SYNTHETIC_PART_FILE = re.compile(r"part-[0-9]+-synthetic\..*")


@dataclass(frozen=True)
class DayAssignment:
    """The day that a file belongs to."""

    name: str
    folder: Any = None
    """The folder that contains all of the day's files, or None if the file is a day by itself.

    It has the same type as the file's path: a local path, a URL or a path inside an archive.
    """


def parse_partition(folder_name: str) -> tuple[str, str] | None:
    """Returns the URL-decoded key and value of a `KEY=VALUE` name, or None for any other name."""
    match = _PARTITION.fullmatch(folder_name)
    if not match:
        return None
    value = "" if match["value"] == NULL_VALUE else unquote(match["value"])
    return unquote(match["key"]), value


def is_day_partition(folder: PurePath | Url) -> bool:
    """Returns whether the folder is a partition whose key is one of DAY_KEYS."""
    partition = parse_partition(folder.name)
    if partition is None:
        return False
    key, _ = partition
    return key.lower() in DAY_KEYS


def table_root(folder: Any) -> Any:
    """Returns the folder itself, or if it is a partition, the nearest parent that is not one."""
    while parse_partition(folder.name):
        folder = folder.parent
    return folder


def assign_day(path: PurePath | Url, depth: int, *, is_table_file: bool = False) -> DayAssignment:
    """Returns the day that a file belongs to, by the first of these rules that applies.

    1. A file under a day partition, such as `day=3`, belongs to the outermost such partition.
    2. A part file belongs to a day that is named after its table's folder.
    3. Any other file belongs to a day that is named after the file.

    `depth` is the number of parent folders that the user's input covers. `is_table_file` says that
    a table's log lists the file, which makes it a part file whatever its name is.
    """
    for folder in reversed(list(_relevant_parents(path, depth))):
        if is_day_partition(folder):
            # Under an outer partition, a day's files are spread over the whole table.
            day_folder = table_root(folder) if parse_partition(folder.parent.name) else folder
            return DayAssignment(_partition_day_name(folder.name, path), day_folder)
    table = table_root(path.parent)
    if is_table_file or is_part_file(path):
        return DayAssignment(without_extensions(table.name), table)
    is_in_partition = table != path.parent
    return DayAssignment(without_extensions(path.name), table if is_in_partition else None)


def partitions_above(path: PurePath | Url, day_folder: PurePath | Url | None) -> Partitions:
    """Returns the partitions that contain one of a day's files, outermost first."""
    depth = str(path).removeprefix(str(day_folder)).count("/") if day_folder else 1
    parsed = [parse_partition(folder.name) for folder in _relevant_parents(path, depth)]
    return tuple(partition for partition in reversed(parsed) if partition)


def _relevant_parents(path: PurePath | Url, depth: int) -> Iterator[Any]:
    """Yields `depth` parents, innermost first, and then the rest of any run of partitions.

    `depth` must be at least 1. A `date=...` folder further up is unrelated to the user's input.
    """
    parents = _parents(path)
    for _ in range(depth):
        folder = next(parents)
        yield folder
    if parse_partition(folder.name):
        yield from takewhile(lambda outer: parse_partition(outer.name), parents)


def _parents(path: Any) -> Iterator[Any]:
    """Yields the path's parents without end, because a root is its own parent."""
    while True:
        path = path.parent
        yield path


def _partition_day_name(folder_name: str, path: PurePath | Url) -> str:
    """Returns the name of the day in a partition, such as "day_3" or "2026-03-01"."""
    number = hub_day_number(folder_name)
    # Synthetic data continues the Hub's layout beyond the published days.
    if number is not None and (
        number < PUBLISHED_DAYS or _SYNTHETIC_PART_FILE.fullmatch(path.name)
    ):
        return f"day_{number}"
    _, value = parse_partition(folder_name) or ("", "")
    value = re.sub(r"[/\x00-\x1f]", "-", value)  # The day's name is used in file names.
    if match := _WHOLE_NUMBER.fullmatch(value):
        return f"day_{int(match[1])}"
    if match := _DATE.fullmatch(value):
        return match[1]
    if re.match(r"[0-9]{4}|day_", value):  # It starts with a year, or already has the prefix.
        return value
    return f"day_{value or 'null'}"
