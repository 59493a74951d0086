"""Collects the bad rows of a batch, together with the reason for each."""

from collections.abc import Callable

import numpy as np

from clickmill.arrays import Array
from clickmill.sources.problems import Problem

Explanation = Callable[[int], Problem]
"""A function that explains one bad row. It is called only for rows that are shown or recorded."""


class BadRows:
    """The bad rows among `row_count` rows. A row with several faults keeps its first."""

    def __init__(self, row_count: int) -> None:
        self.is_bad = np.zeros(row_count, np.bool_)
        self._reports: list[tuple[Array, Explanation]] = []

    def report(self, rows: Array, explain: Explanation) -> None:
        """Records the rows with these ascending indices."""
        if len(rows):
            self.is_bad[rows] = True
            self._reports.append((rows, explain))

    def absorb(self, subset: "BadRows", subset_rows: Array) -> None:
        """Adds the bad rows of a subset, whose own rows have these ascending indices here."""

        def explain(row: int) -> Problem:
            return subset.problem(int(subset_rows.searchsorted(row)))

        self.report(subset_rows[subset.is_bad], explain)

    @property
    def rows(self) -> list[int]:
        """Returns the indices of the bad rows in ascending order."""
        return np.flatnonzero(self.is_bad).tolist() if self._reports else []

    def problem(self, row: int) -> Problem:
        """Returns what is wrong with a bad row."""
        for rows, explain in self._reports:
            if rows.take(rows.searchsorted(row), mode="clip") == row:
                return explain(row)
        raise AssertionError(f"Row {row} is not bad.")
