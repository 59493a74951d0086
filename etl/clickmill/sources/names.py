"""What days are called, their order, and how users pick them."""

import datetime
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath

from clickmill.errors import DataError, UsageError
from clickmill.remote.urls import Url

FIRST_PUBLISHED_DATE = datetime.date(2015, 2, 15)
DIGITS = 6
MOST_DAYS_IN_A_RANGE = 100_000

_EXTENSIONS = re.compile(r"(?<=.)(\.[A-Za-z][A-Za-z0-9]*)+$")
_HUB_FOLDER = re.compile(r"day(?:=|%3D)(\d{4}-\d\d-\d\d)", re.IGNORECASE)
_NUMBERS = re.compile(r"([0-9]+)")
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?")


def is_part(path: PurePath | Url) -> bool:
    return path.name.startswith("part-")


def day_name(path: PurePath | Url) -> str:
    """The day that a file belongs to."""
    if not is_part(path):
        return _EXTENSIONS.sub("", path.name)
    if match := _HUB_FOLDER.fullmatch(path.parent.name):
        try:
            number = (datetime.date.fromisoformat(match[1]) - FIRST_PUBLISHED_DATE).days
        except ValueError:
            number = -1
        if number >= 0:
            return f"day_{number}"
    return path.parent.name


def hub_folder(number: int) -> str:
    return f"day={FIRST_PUBLISHED_DATE + datetime.timedelta(days=number)}"


def natural_key(name: str) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(_NUMBERS.split(name))]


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
    if not 0 <= last - first < MOST_DAYS_IN_A_RANGE:
        raise UsageError(f'"{item}" is not a range of days. Write the lower number first: 0-3.')
    return range(first, last + 1)
