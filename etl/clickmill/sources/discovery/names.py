"""Recognizes, sorts and selects the names of days and of their files."""

import datetime
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePath

from clickmill.errors import DataError, UsageError
from clickmill.storage.remote.base import Url

FIRST_PUBLISHED_DATE = datetime.date(2015, 2, 15)
"""The date of day_0 in the folder names of Criteo's data set on the Hugging Face Hub."""
PUBLISHED_DAYS = 24
PADDED_DIGITS = 6
"""Numbers in Parquet file names are padded to this width, so that the names sort as text."""
MAX_STEM_BYTES = 239
"""A file name can have 255 bytes, and up to 16 are added to a day's name to form one."""
MAX_DAYS_IN_A_RANGE = 100_000

_EXTENSIONS = re.compile(r"(?<=.)(\.[A-Za-z][A-Za-z0-9]*)+$")
_HELD_OUT_WORDS = "test", "valid", "validation", "val", "dev"
_HUB_FOLDER = re.compile(r"day(?:=|%3D)(\d{4}-\d\d-\d\d)", re.IGNORECASE)
_UUID = r"(?:[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
_PART_FILE_PATTERNS = (
    r"part-.*",  # Spark, pyarrow and Delta Lake
    r"part[._]\d+(\..*)?",  # Dask and NVTabular
    r"\d+\.part(\..*)?",  # Dask's text files
    r"data_\d+\.(parquet|csv)(\..*)?",  # DuckDB
    r"00\d{4}_\d+(_copy_\d+)?(\..*)?",  # Hive
    r"\d{8}_\d{6}_\d{5}_[a-z0-9]{5}_.*",  # Trino and Athena
    r"000[0-9a-f]{5}(\..*)?",  # Polars, which counts in hex. No date starts with three zeros.
    rf"(data_|[\d._-]*){_UUID}([._-].*)?",  # pandas, DuckDB and NVTabular
)
_PART_FILE = re.compile("|".join(_PART_FILE_PATTERNS), re.DOTALL)
_HEX_PREFIX = re.compile(r"([^=]*=)?([0-9a-f]{32}|[0-9a-f]{8})(?![0-9a-f])")
"""Matches 8 or 32 hex digits at the start of a name, or of a partition's value."""
_NUMBERS = re.compile(r"([0-9]+)")
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?")


def is_part_file(path: PurePath | Url) -> bool:
    """Returns whether the file is named the way dataframe tools name the files of one table."""
    return _PART_FILE.fullmatch(path.name) is not None


def without_extensions(name: str) -> str:
    """Removes all extensions that start with a letter, so "day_0.tsv.gz" becomes "day_0"."""
    return _EXTENSIONS.sub("", name)


def held_out_split(path: PurePath | Url) -> str | None:
    """Returns the extension that marks a file as held out, such as "test" in "adult.test.gz"."""
    extensions = path.name.removeprefix(without_extensions(path.name)).split(".")
    return next((word for word in extensions if word.lower() in _HELD_OUT_WORDS), None)


def hub_folder(number: int) -> str:
    """Returns the name of a day's folder on the Hub, such as "day=2015-02-15" for day 0."""
    return f"day={FIRST_PUBLISHED_DATE + datetime.timedelta(days=number)}"


def hub_day_number(folder: str) -> int | None:
    """Returns the day number for a name that `hub_folder` could return, and None for any other."""
    if match := _HUB_FOLDER.fullmatch(folder):
        with suppress(ValueError):
            number = (datetime.date.fromisoformat(match[1]) - FIRST_PUBLISHED_DATE).days
            return number if number >= 0 else None
    return None


def natural_key(name: str) -> list[str | int]:
    """Returns a sort key that compares numbers by value, so that day_2 sorts before day_10.

    The key alternates between text and numbers, and starts and ends with text, which may be empty.
    """
    tokens = _NUMBERS.split(name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def part_file_sort_key(relative_path: str) -> list[list[str | int]]:
    """Returns a key that sorts part files in natural order, but compares hex prefixes as text."""
    keys = []
    for name in relative_path.split("/"):
        match = _HEX_PREFIX.match(name)
        hex_prefix = match[0] if match else ""
        first_text, *rest = natural_key(name.removeprefix(hex_prefix))
        keys.append([f"{hex_prefix}{first_text}", *rest])
    return keys


def part_file_name(day: str, part: int) -> str:
    """Returns the name of a part's prepared Parquet file, such as "day_000003-000012.parquet"."""
    return f"{_file_stem(day)}-{part:0{PADDED_DIGITS}}.parquet"


def sort_day_names(names: Iterable[str]) -> list[str]:
    """Sorts day names in natural order, which is also the order of their Parquet files.

    It raises a DataError for names that would make those files too long, collide or sort wrongly.
    """
    ordered = sorted(names, key=_file_stem)
    for name in ordered:
        if max(len(name.encode()), len(_file_stem(name).encode())) > MAX_STEM_BYTES:
            raise DataError(
                f'The name of the day "{name}" is too long for its Parquet files. The limit is '
                f"{MAX_STEM_BYTES} bytes, and each number counts as at least {PADDED_DIGITS}.\n"
                "Give its file or folder a shorter name."
            )
    for first, second in pairwise(ordered):
        first_key = natural_key(_sanitize(first))
        second_key = natural_key(_sanitize(second))
        # A number with more than PADDED_DIGITS digits sorts as text, and so may sort wrongly.
        differ_only_in_numbers = first_key[::2] == second_key[::2]
        is_misordered = differ_only_in_numbers and first_key > second_key
        if _file_stem(first) == _file_stem(second) or is_misordered:
            raise DataError(
                f'The Parquet files of days "{first}" and "{second}" would have the same names, or '
                "sort in the wrong order.\nRename one of them."
            )
    return ordered


def day_numbers(selection: str) -> list[int]:
    """Returns the day numbers in a list such as "0-3,day_7", sorted and without duplicates."""
    numbers: set[int] = set()
    for item in _split_selection(selection):
        item_numbers = _parse_range(item.replace("day_", ""))
        if item_numbers is None:
            raise UsageError(f'"{item}" is not a day number or range. Write days like 0-3,7.')
        numbers.update(item_numbers)
    return sorted(numbers)


def select_days(selection: str, names: Sequence[str]) -> list[str]:
    """Returns those of `names` that a list of names, numbers and ranges selects, in their order.

    The number 3 selects "day_3", or else the only day whose name ends in that number.
    """
    selected = set()
    for item in _split_selection(selection):
        if item in names:
            selected.add(item)
            continue
        for number in _parse_range(item) or [item]:
            selected.add(_day_with_number(number, names, selection))
    return [name for name in names if name in selected]


def _day_with_number(number: int | str, names: Sequence[str], selection: str) -> str:
    """Returns the one day that a number selects. An unknown name, given as text, selects none."""
    matches = [name for name in names if natural_key(name)[-2:] == [number, ""]]
    if f"day_{number}" in matches:
        return f"day_{number}"
    if len(matches) == 1:
        return matches[0]
    problem = "more than one day" if matches else "no day"
    choices = ", ".join(matches or names)
    raise UsageError(f'In "{selection}", {number} names {problem}. Choose from: {choices}.')


def _split_selection(selection: str) -> list[str]:
    items = [item.strip() for item in selection.split(",")]
    if not all(items):
        raise UsageError(f'"{selection}" is not a list of days. Write days like 0-3,7.')
    return items


def _parse_range(item: str) -> range | None:
    """Parses "3" or "0-3", which includes both ends. It returns None for any other text."""
    match = _RANGE.fullmatch(item)
    if not match:
        return None
    first = int(match[1])
    last = int(match[2]) if match[2] else first
    if not 0 <= last - first < MAX_DAYS_IN_A_RANGE:
        raise UsageError(f'"{item}" is not a range of days. Write the lower number first: 0-3.')
    return range(first, last + 1)


def _sanitize(name: str) -> str:
    """Reduces a day's name to word characters, which all sort after the "-" that follows it."""
    sanitized = re.sub(r"\W", "_", name)
    # Parquet readers skip files whose names start with an underscore.
    return f"day{sanitized}" if sanitized.startswith("_") else sanitized


def _file_stem(day: str) -> str:
    return _NUMBERS.sub(lambda number: number[0].zfill(PADDED_DIGITS), _sanitize(day))
