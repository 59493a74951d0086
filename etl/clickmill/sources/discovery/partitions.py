"""Reads `KEY=VALUE` folders, and tells from a file's path which day it belongs to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from clickmill.sources.discovery.names import PUBLISHED_DAYS, hub_day, is_part, without_extensions
from clickmill.storage.remote.urls import Url

DAY_KEYS = "day", "date", "dt", "ds"
NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"

Partitions = tuple[tuple[str, str], ...]
"""Keys and values, the outermost first. A null is an empty value."""

_PARTITION = re.compile(r"(.+?)(?:=|%3[Dd])(.*)", re.DOTALL)
_WHOLE_NUMBER = re.compile(r"([0-9]{1,7})(?:\.0)?")
_DATE = re.compile(r"([0-9]{4}-?[0-9]{2}-?[0-9]{2})(?:[ T]00:00:00(?:\.0+)?(?:Z|[-+][0-9:]+)?)?")
_SYNTHETIC_PART = re.compile(r"part-[0-9]+-synthetic\..*")


@dataclass(frozen=True)
class Home:
    """The day that a file belongs to."""

    name: str
    folder: Any = None
    """The folder that holds all parts of the day, or None if the file is a day by itself."""


def partition_of(folder_name: str) -> tuple[str, str] | None:
    """Returns the key and the value, without their URL escapes."""
    if not (match := _PARTITION.fullmatch(folder_name)):
        return None
    return unquote(match[1]), "" if match[2] == NULL_VALUE else unquote(match[2])


def is_day_partition(folder: PurePath | Url) -> bool:
    partition = partition_of(folder.name)
    return partition is not None and partition[0].lower() in DAY_KEYS


def table_of(folder: Any) -> Any:
    """Returns the nearest folder that is no partition, starting with this one."""
    while partition_of(folder.name):
        folder = folder.parent
    return folder


def home_of(path: PurePath | Url, depth: int, *, is_table_file: bool = False) -> Home:
    """Returns the file's day. `depth` is the number of folders above it that the user named.

    `is_table_file` says that a table's log lists the file, which makes it a part under any name.
    """
    folders = list(_folders_above(path, depth))
    if day := next(filter(is_day_partition, reversed(folders)), None):
        # Under an outer partition, a day's parts are spread over the whole table.
        folder = table_of(day) if partition_of(day.parent.name) else day
        return Home(_partition_day_name(day.name, path), folder)
    table = table_of(path.parent)
    if is_table_file or is_part(path):
        return Home(without_extensions(table.name), table)
    return Home(without_extensions(path.name), None if table == path.parent else table)


def partitions_above(path: PurePath | Url, day_folder: PurePath | Url | None) -> Partitions:
    """Returns the partitions that a day's file lies in."""
    depth = str(path).removeprefix(str(day_folder)).count("/") if day_folder else 1
    found = (partition_of(folder.name) for folder in _folders_above(path, depth))
    return tuple(filter(None, found))[::-1]


def _folders_above(path: PurePath | Url, depth: int) -> Iterator[Any]:
    """Yields `depth` folders, the innermost first, and then the partitions that adjoin them.

    A `date=...` folder further up has nothing to do with the logs that the user named.
    """
    ancestors = _ancestors(path)
    for _ in range(depth):
        yield (folder := next(ancestors))
    if partition_of(folder.name):
        yield from takewhile(lambda outer: partition_of(outer.name), ancestors)


def _ancestors(path: Any) -> Iterator[Any]:
    while True:
        yield (path := path.parent)


def _partition_day_name(folder_name: str, path: PurePath | Url) -> str:
    number = hub_day(folder_name)
    # `synth` continues the Hub's layout past the published days.
    if number is not None and (number < PUBLISHED_DAYS or _SYNTHETIC_PART.fullmatch(path.name)):
        return f"day_{number}"
    _, value = partition_of(folder_name) or ("", "")
    value = re.sub(r"[/\x00-\x1f]", "-", value)  # The name becomes part of file names.
    if match := _WHOLE_NUMBER.fullmatch(value):
        return f"day_{int(match[1])}"
    if match := _DATE.fullmatch(value):
        return match[1]
    if re.match(r"[0-9]{4}|day_", value):
        return value
    return f"day_{value or 'null'}"
