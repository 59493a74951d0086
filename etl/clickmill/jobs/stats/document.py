"""Defines the parts of stats.json that clickmill reads back. The field names are its keys."""

import msgspec

FORMAT = 1
"""The format version of stats.json. It is also part of the cache keys."""


class DayTotals(msgspec.Struct, frozen=True):
    """The size of one day, or of several together."""

    rows: int
    clicks: int | None
    """This is None if there are no labels."""


class DailyColumn(msgspec.Struct, frozen=True, kw_only=True):
    """One column in one day, compared with all earlier days. The first day has only `nulls`."""

    nulls: int
    """The number of missing cells."""
    unseen: float | None = None
    """The fraction of the non-missing cells whose value no earlier day has."""
    unseen_values: float | None = None
    """The fraction of the distinct values that no earlier day has."""
    psi: float | None = None
    """The population stability index, which measures drift."""
    jensen_shannon: float | None = None
    """The Jensen-Shannon divergence, in bits."""


class DailyStats(msgspec.Struct, frozen=True, kw_only=True):
    """The metrics of one day."""

    click_rate: float | None
    columns: dict[str, DailyColumn]


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """Something that stands out in the statistics."""

    kind: str
    day: str | None
    """The day that crossed a limit, or None if the finding is about all days."""
    columns: list[str]
    text: str
    """The finding as a sentence."""
