"""Parses and formats sizes, counts and lists for people. GB is 10^9 bytes and GiB is 2^30."""

import re
from collections.abc import Sequence

MAX_NAMES_SHOWN = 6
"""A message lists up to this many names in full."""

_PREFIXES = "", "k", "m", "g", "t"
"""The prefix at index `n` stands for 1000**n, or with an "i" for 1024**n."""
_SIZE = re.compile(r"(?P<number>[0-9]+\.?[0-9]*|\.[0-9]+) *(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")


def parse_bytes(text: str) -> int | None:
    """Returns the number of bytes in a size such as "1.5GB" or "512 MiB", or None if invalid."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        return None
    base: int = 1024 if match["binary"] else 1000
    power = _PREFIXES.index(match["prefix"] or "")
    return int(float(match["number"]) * base**power)


def format_bytes(size: float) -> str:
    """Formats a number of bytes in decimal units, such as "1.5 GB" or "250 MB"."""
    digit_count = len(f"{size:.0f}")
    power = min(len(_PREFIXES) - 1, (digit_count - 1) // 3)
    scaled = size / 1000**power
    decimals = 1 if power > 0 and scaled < 100 else 0
    return f"{scaled:.{decimals}f} {_PREFIXES[power].upper()}B"


def format_count(count: int, noun: str) -> str:
    """Formats a count with its noun, such as "1 row" or "1,200 rows"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_columns(names: Sequence[str]) -> str:
    """Joins the names of some columns with commas, or gives the first few of a long list."""
    if len(names) <= MAX_NAMES_SHOWN:
        return ", ".join(names)
    shown = names[: MAX_NAMES_SHOWN // 2]
    return f"{', '.join(shown)} and {len(names) - len(shown):,} more"


def format_names(names: Sequence[str]) -> str:
    """Joins the names with commas, or shows only the first and the last of a long list."""
    if len(names) <= MAX_NAMES_SHOWN:
        return ", ".join(names)
    return f"{names[0]} ... {names[-1]}"
