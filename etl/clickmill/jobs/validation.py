"""The value types that the options of several commands share.

A type that only one command uses is in that command's options.py.
"""

import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from clickmill.jobs.declaration import InvalidValueError, ValueType
from clickmill.units import parse_bytes

MAX_INT64 = 2**63 - 1


def is_utf8(path: str) -> bool:
    """Returns whether the locale encodes the path as UTF-8 does.

    pyarrow encodes every path in UTF-8, so it cannot find a file for which this is false.
    """
    return path.encode(errors="replace") == path.encode(sys.getfilesystemencoding(), "namereplace")


def comma_separated(value: Any) -> str:
    """Returns a list as text with commas between its items, and any other value as text."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)


def whole_number(minimum: int, maximum: int = MAX_INT64) -> ValueType:
    """Returns the type of integers from `minimum` to `maximum`, both included."""

    def parse(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
            raise InvalidValueError(f"a whole number of at least {minimum}")
        if int(value) > maximum:
            raise InvalidValueError(f"at most {maximum:,}")
        return int(value)

    return ValueType(parse, "int", "N", int)


def real_number(is_valid: Callable[[float], bool], description: str) -> ValueType:
    """Returns the type of floats that pass a test. Errors quote the description."""

    def parse(value: Any) -> float:
        if not isinstance(value, numbers.Real) or not is_valid(float(value)):
            raise InvalidValueError(description)
        return float(value)

    return ValueType(parse, "float", "X", float)


def one_of(*choices: str) -> ValueType:
    """Returns the type whose only values are these words."""
    return one_of_loaded(lambda: choices)


def one_of_loaded(load_choices: Callable[[], Iterable[str]]) -> ValueType:
    """Returns a type like `one_of`, whose choices are not loaded until they are needed."""

    def parse(value: Any) -> str:
        choices = tuple(load_choices())
        if not isinstance(value, str) or value not in choices:
            raise InvalidValueError(" or ".join(choices))
        return str(value)

    return ValueType(parse, "str", lambda: "|".join(load_choices()))


def _parse_switch(value: Any) -> bool:
    if isinstance(value, Iterable) or value not in (True, False):
        raise InvalidValueError("true or false")
    return bool(value)


def _parse_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InvalidValueError("a path or address")
    if not is_utf8(os.fsdecode(value)):
        raise InvalidValueError("UTF-8 text (in another locale, set PYTHONUTF8=1)")
    return str(os.fspath(value))


def _parse_path(value: Any) -> str:
    absolute = os.path.abspath(os.path.expanduser(_parse_text(value)))
    return _parse_text(absolute)  # The current folder's name must be UTF-8 too.


def _parse_output_path(value: Any) -> str:
    if "://" in _parse_text(value) or not _parse_path(value).isprintable():
        raise InvalidValueError("a local path of printable UTF-8")
    return _parse_path(value)


def _parse_size(value: Any) -> int:
    size = parse_bytes(str(value))
    if not size:
        raise InvalidValueError("a size such as 2GB or 1.5GiB")
    return size


def _parse_names(value: Any) -> tuple[str, ...]:
    """Only splits a text at its commas. The names are checked later, against the columns."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(str(name).strip() for name in (value if is_list else str(value).split(",")))


SWITCH = ValueType(_parse_switch, "bool", "", is_flag=True)
TEXT = ValueType(_parse_text, "str", "TEXT")
LOCATION = ValueType(_parse_text, "PathLike", "PATH")
"""A name, an address or a path, which is kept as it was written."""
PATH = ValueType(_parse_path, "PathLike", "PATH")
"""A local path, which is made absolute."""
OUTPUT_PATH = ValueType(_parse_output_path, "PathLike", "PATH")
"""A local path to write to, which is made absolute."""
SIZE = ValueType(_parse_size, "int | str", "SIZE")
"""A number of bytes above 0, with or without a unit."""
DAY_NUMBERS = ValueType(comma_separated, "str | int | Iterable[int]", "DAYS")
"""Numbers and ranges of days, such as 0-3,7. The job parses the text."""
DAY_SELECTION = ValueType(comma_separated, "str | int | Iterable[str | int]", "DAYS")
"""Names, numbers and ranges of days. Only the job knows which days there are."""
NAMES = ValueType(_parse_names, "str | Sequence[str]", "LIST")
"""The names of columns, as a list or with commas between them."""
SEED = whole_number(0)
NON_NEGATIVE = real_number(lambda number: 0 <= number < math.inf, "a number of at least 0")
