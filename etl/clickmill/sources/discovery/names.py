"""What days are called, their order, and how users pick them."""

import datetime
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePath

from clickmill.errors import DataError, UsageError
from clickmill.storage.remote.urls import Url

FIRST_PUBLISHED_DATE = datetime.date(2015, 2, 15)
PUBLISHED_DAYS = 24
DIGITS = 6
MAX_STEM_BYTES = 239
"""A file's name can have 255 bytes, and up to 16 are added to a day's name."""
MAX_DAYS_IN_A_RANGE = 100_000

_EXTENSIONS = re.compile(r"(?<=.)(\.[A-Za-z][A-Za-z0-9]*)+$")
_HUB_FOLDER = re.compile(r"day(?:=|%3D)(\d{4}-\d\d-\d\d)", re.IGNORECASE)
_UUID = r"(?:[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
_GENERATED_NAMES = (
    r"part-.*",  # Spark, pyarrow and Delta Lake
    r"part[._]\d+(\..*)?",  # Dask and NVTabular
    r"\d+\.part(\..*)?",  # Dask's text files
    r"data_\d+\.(parquet|csv)(\..*)?",  # DuckDB
    r"00\d{4}_\d+(_copy_\d+)?(\..*)?",  # Hive
    r"\d{8}_\d{6}_\d{5}_[a-z0-9]{5}_.*",  # Trino and Athena
    r"000[0-9a-f]{5}(\..*)?",  # Polars, which counts in hex. No date starts with three zeros.
    rf"(data_|[\d._-]*){_UUID}([._-].*)?",  # pandas, DuckDB and NVTabular
)
_GENERATED = re.compile("|".join(_GENERATED_NAMES), re.DOTALL)
_HEX_START = re.compile(r"([^=]*=)?([0-9a-f]{32}|[0-9a-f]{8})(?![0-9a-f])")
_NUMBERS = re.compile(r"([0-9]+)")
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?")


def is_part(path: PurePath | Url) -> bool:
    """Tells whether a file has a name that a dataframe tool generates for its parts."""
    return _GENERATED.fullmatch(path.name) is not None


def without_extensions(name: str) -> str:
    return _EXTENSIONS.sub("", name)


def hub_day(folder: str) -> int | None:
    """Returns the number of the day that `hub_folder` gives this name."""
    if match := _HUB_FOLDER.fullmatch(folder):
        with suppress(ValueError):
            number = (datetime.date.fromisoformat(match[1]) - FIRST_PUBLISHED_DATE).days
            return number if number >= 0 else None
    return None


def hub_folder(number: int) -> str:
    return f"day={FIRST_PUBLISHED_DATE + datetime.timedelta(days=number)}"


def natural_key(name: str) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(_NUMBERS.split(name))]


def part_order(relative_path: str) -> list[list[str | int]]:
    """Returns the key that sorts parts: natural order, but with hex numbers taken as text."""
    keys = []
    for name in relative_path.split("/"):
        digits = match[0] if (match := _HEX_START.match(name)) else ""
        first, *rest = natural_key(name.removeprefix(digits))
        keys.append([f"{digits}{first}", *rest])
    return keys


def _plain(name: str) -> str:
    """Every character that remains sorts after the "-" that ends a day in a file name."""
    plain = re.sub(r"\W", "_", name)
    # Parquet readers pass over names that start with an underscore.
    return f"day{plain}" if plain.startswith("_") else plain


def _stem(name: str) -> str:
    return _NUMBERS.sub(lambda number: number[0].zfill(DIGITS), _plain(name))


def part_file_name(day: str, part: int) -> str:
    return f"{_stem(day)}-{part:0{DIGITS}}.parquet"


def in_day_order(names: Iterable[str]) -> list[str]:
    """Natural order, which is also the order of the days' Parquet files."""
    ordered = sorted(names, key=_stem)
    for name in ordered:
        if max(len(name.encode()), len(_stem(name).encode())) > MAX_STEM_BYTES:
            raise DataError(
                f'The name of the day "{name}" is too long for its Parquet files. It can have '
                f"{MAX_STEM_BYTES} bytes, where each number counts as at least {DIGITS}.\n"
                "Give its file or folder a shorter name."
            )
    for first, second in pairwise(ordered):
        keys = natural_key(_plain(first)), natural_key(_plain(second))
        # Numbers too long to pad sort as text, and so may sort wrongly.
        numbers_swapped = keys[0][::2] == keys[1][::2] and keys[0] > keys[1]
        if _stem(first) == _stem(second) or numbers_swapped:
            raise DataError(
                f'The Parquet files of days "{first}" and "{second}" would not sort apart and in '
                "order.\nRename one of them."
            )
    return ordered


def day_numbers(selection: str) -> list[int]:
    """The numbers in a list such as "0-3,day_7"."""
    numbers: set[int] = set()
    for item in _items(selection):
        span = _span(item.replace("day_", ""))
        if span is None:
            raise UsageError(f'"{item}" is not a day number or range. Write days like 0-3,7.')
        numbers.update(span)
    return sorted(numbers)


def select_days(selection: str, names: Sequence[str]) -> list[str]:
    """The days that a list of names, numbers and ranges picks. Number 3 picks `day_3`."""
    chosen = set()
    for item in _items(selection):
        if item in names:
            chosen.add(item)
            continue
        for wanted in _span(item) or [item]:
            matches = [name for name in names if natural_key(name)[-2:] == [wanted, ""]]
            if f"day_{wanted}" in matches:
                matches = [f"day_{wanted}"]
            if len(matches) != 1:
                problem = "more than one day" if matches else "no day"
                raise UsageError(
                    f'In "{selection}", {wanted} names {problem}. '
                    f"Choose from: {', '.join(matches or names)}."
                )
            chosen.update(matches)
    return [name for name in names if name in chosen]


def _items(selection: str) -> list[str]:
    items = [item.strip() for item in selection.split(",")]
    if not all(items):
        raise UsageError(f'"{selection}" is not a list of days. Write days like 0-3,7.')
    return items


def _span(item: str) -> range | None:
    match = _RANGE.fullmatch(item)
    if not match:
        return None
    first, last = int(match[1]), int(match[2] or match[1])
    if not 0 <= last - first < MAX_DAYS_IN_A_RANGE:
        raise UsageError(f'"{item}" is not a range of days. Write the lower number first: 0-3.')
    return range(first, last + 1)
