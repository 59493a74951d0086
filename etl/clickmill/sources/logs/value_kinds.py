"""Tells what kind of values a sampled column holds: whole numbers, other numbers, times or text."""

import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.log_schema import FileSettings
from clickmill.sources.logs import numbers, times
from clickmill.sources.logs.cells import Cells, as_mask
from clickmill.storage.arrow import arrow_null_mask

WHOLE_NUMBER = r"^-?[0-9]+(\.0+)?$"
PADDED_NUMBER = r"^-?0[0-9]"
"""A number with a leading zero, such as a postal code, is text."""
INTEGER = r"^-?(0|[1-9][0-9]{0,17}|[1-8][0-9]{18})(\.0+)?$"
"""This matches a whole number that is sure to fit 64 bits."""
MAX_VALUES_IN_PYTHON = 200

_SIMPLE_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class SampledValues:
    """The distinct values of a sampled column, apart from the missing ones."""

    def __init__(self, cells: Cells, settings: FileSettings) -> None:
        self.cells = cells
        self.settings = settings
        self.texts = numbers.present_texts(cells, settings)
        """Each value of `cells` as text, or null if it is missing."""
        rows = np.bincount(cells.indices, minlength=len(self.texts) + 1)[1:]
        self.rows = np.where(arrow_null_mask(self.texts), 0, rows)
        """The number of rows that have each value, which is 0 for a missing one."""
        self.row_count = int(self.rows.sum())
        self.distinct_count = int(np.count_nonzero(self.rows))

    def share(self, is_marked: Array) -> float:
        """Returns the fraction of the present cells whose value is marked."""
        return float(self.rows[is_marked].sum() / max(1, self.row_count))

    def share_matching(self, pattern: str) -> float:
        """Returns the fraction of the present cells that match a regular expression."""
        return self.share(as_mask(pc.match_substring_regex(self.texts, pattern)))

    @property
    def is_whole(self) -> bool:
        """Returns whether no present value is anything but a whole number."""
        return not self.row_count or self.share_matching(WHOLE_NUMBER) == 1

    @cached_property
    def number_share(self) -> float:
        """Returns the fraction of the present cells that are numbers in some spelling."""
        if self.row_count and self._are_simple_numbers:
            return 1.0
        patterns = numbers.PLAIN_NUMBER, numbers.POINT_NUMBER, numbers.COMMA_NUMBER
        return self.share_matching("|".join(patterns))

    @property
    def is_boolean(self) -> bool:
        """Returns whether all present values are true or false."""
        return not self._are_simple_numbers and self.share_matching("(?i)^(true|false)$") == 1

    @cached_property
    def _are_simple_numbers(self) -> bool:
        """Returns whether a few values are all plain numbers. Arrow compiles a pattern slowly."""
        if len(self.texts) > MAX_VALUES_IN_PYTHON:
            return False
        return all(
            text is None or _SIMPLE_NUMBER.fullmatch(text) for text in self.texts.to_pylist()
        )

    def time_share(self, time_format: str) -> float:
        """Returns the fraction of the present cells that are times in this format."""
        return self.share(~arrow_null_mask(self.times(time_format)))

    def times(self, time_format: str) -> pa.Array:
        """Returns each value as a time in this format, or null if it is not one."""
        return times.parse_times(self.texts, time_format)
