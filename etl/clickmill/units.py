"""Sizes as people write them. GB is 10^9 bytes and GiB is 2^30."""

import re
from collections.abc import Sequence

MAX_NAMES_SHOWN = 6
_PREFIXES = "", "k", "m", "g", "t"


def parse_bytes(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        return None
    base: int = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** _PREFIXES.index(match[2] or ""))


def format_bytes(size: float) -> str:
    power = min(len(_PREFIXES) - 1, (len(f"{size:.0f}") - 1) // 3)
    scaled = size / 1000**power
    return f"{scaled:.{1 if power and scaled < 100 else 0}f} {_PREFIXES[power].upper()}B"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_names(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= MAX_NAMES_SHOWN else f"{names[0]} ... {names[-1]}"
