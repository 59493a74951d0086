"""Finds what sets a cluster apart from the other rows, and says it in one sentence."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from clickmill.jobs.cluster.profile_columns import CategorySummary, NumberSummary
from clickmill.jobs.cluster.wording import number, percent, quoted
from clickmill.units import format_count

MAX_TYPICAL_VALUES = 5
"""A profile lists at most this many values, each from another column."""
MIN_Z = 4
"""A value must be over-represented by more than this many standard errors."""
MAX_TRAITS = 3
"""A sentence names at most this many columns."""
MIN_STRENGTH = 0.1
"""A sentence leaves out a difference that is weaker than this."""
MIN_PRESENT_SHARE = 0.5
"""A median describes a cluster only if at least this share of its cells is present."""
MIN_RATE_ROWS = 30
"""For fewer rows, a sentence gives the number of clicks, since a rate would be mostly chance."""
PATTERN_SHARE = 0.7
PATTERN_STRENGTH = 0.3
"""A pattern of missing cells covers at least that share of a cluster, and is at least so strong."""
PATTERN_LEAD = 0.8
"""It also has at least this fraction of the strength of the cluster's strongest difference."""


class TypicalValue(msgspec.Struct, frozen=True, kw_only=True):
    """A value that is over-represented in a cluster. The field names are keys in the JSON."""

    column: str
    value: str | None
    """The raw value, or None for a missing cell."""
    share: float
    """The fraction of the cluster's rows that have the value."""
    overall_share: float
    lift: float
    """The first share divided by the second."""


@dataclass(frozen=True)
class _Trait:
    """A way in which a cluster differs from the other rows."""

    column: str
    text: str
    strength: float
    """The size of the difference, from 0 to 1. For a share, it is the difference of the shares."""
    missing_share: float = 0
    """If the trait is that cells are more often missing, this is the share of them."""


@dataclass(frozen=True)
class GroupComparison:
    """One group of rows beside all the others."""

    group: int
    size: int
    row_count: int
    """The number of rows in all groups together."""
    numbers: Mapping[str, NumberSummary]
    categories: Mapping[str, CategorySummary]

    def typical_values(self) -> list[TypicalValue]:
        """Returns the values whose share in the group most exceeds their overall share."""
        found = []
        for column, summary in self.categories.items():
            shares = summary.rows[self.group] / max(self.size, 1)
            overall = summary.rows[-1] / self.row_count
            gains = shares - overall
            gains[gains <= MIN_Z * np.sqrt(overall * (1 - overall) / max(self.size, 1))] = 0
            best = int(gains.argmax())
            if gains[best] > 0:
                share, overall_share = float(shares[best]), float(overall[best])
                value = TypicalValue(
                    column=column,
                    value=summary.values[best],
                    share=share,
                    overall_share=overall_share,
                    lift=share / overall_share,
                )
                found.append(value)
        found.sort(key=lambda value: value.overall_share - value.share)
        return found[:MAX_TYPICAL_VALUES]

    def describe(
        self, clustered: Collection[str], click_rates: tuple[float, float] | None
    ) -> tuple[str, bool]:
        """Returns the sentence, and whether the group is mainly a pattern of missing cells.

        `click_rates` has the group's rate and the overall one. Clustered columns come first.
        """
        if not self.size:
            return "No row is in this cluster.", False
        traits = sorted(self._traits(), key=lambda t: (t.column not in clustered, -t.strength))
        traits = [trait for trait in traits if trait.strength >= MIN_STRENGTH]
        patterns = [
            trait
            for trait in traits
            if trait.column in clustered
            and trait.missing_share >= PATTERN_SHARE
            and trait.strength >= max(PATTERN_STRENGTH, PATTERN_LEAD * traits[0].strength)
        ]
        by_column: dict[str, str] = {}
        for trait in patterns + traits:
            by_column.setdefault(trait.column, trait.text)
        clauses = list(by_column.values())[:MAX_TRAITS]
        if not clauses and self.size < self.row_count and (self.numbers or self.categories):
            clauses = ["no single column stands out"]
        if click_rates:
            rate, overall = map(percent, click_rates)
            text = f"the click rate is {rate}"
            if self.size < MIN_RATE_ROWS:
                text = f"the clicks number {round(click_rates[0] * self.size)}"
                overall = f"a rate of {overall}"
            clauses.append(f"{text} ({overall} overall)")
        rows = f"{format_count(self.size, 'row')} ({percent(self.size / self.row_count)} of all)"
        if not clauses:
            return f"It has {rows}.", False
        if len(clauses) > 1:
            clauses[-1] = f"and {clauses[-1]}"
        return f"In its {rows}, {', '.join(clauses)}.", bool(patterns)

    def _traits(self) -> Iterator[_Trait]:
        if self.size == self.row_count:
            return
        for column, summary in self.numbers.items():
            missing = int(summary.missing[self.group])
            yield self._share_trait(column, None, missing, int(summary.missing[-1]))
            median, overall = map(number, summary.quartiles[[self.group, -1], 1].tolist())
            present_share = 1 - missing / self.size
            if present_share >= MIN_PRESENT_SHARE and median != overall:
                where = " where present" if missing else ""
                text = f"the median of {column} is {median}{where} ({overall} overall)"
                yield _Trait(column, text, abs(float(summary.shift[self.group])) * present_share)
        for column, category in self.categories.items():
            rows, totals = category.rows[self.group], category.rows[-1]
            best = int((rows / self.size - totals / self.row_count).argmax())
            if rows[best] * self.row_count > totals[best] * self.size:
                yield self._share_trait(column, category.values[best], rows[best], totals[best])

    def _share_trait(self, column: str, value: str | None, rows: int, total: int) -> _Trait:
        """Returns the trait of having a value, or with None, of being missing or present."""
        share, overall = rows / self.size, total / self.row_count
        difference = float(share - (total - rows) / (self.row_count - self.size))
        state = "missing" if value is None else quoted(value)
        if difference < 0:
            state, share, overall = "present", 1 - share, 1 - overall
        text = f"{column} is {state} in {percent(share)} ({percent(overall)} overall)"
        return _Trait(column, text, abs(difference), share if state == "missing" else 0)
