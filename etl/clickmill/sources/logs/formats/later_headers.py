"""Finds the headers among the rows of a delimited file, as where exports were concatenated.

A header with the very bytes of the first one is dropped before the rows are parsed. The ones that
are found here differ from it in their letter case, their quotes or their order.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.cells import BLANKS, Cells, as_mask
from clickmill.sources.logs.formats.base import fold
from clickmill.storage.arrow import text_array

MIN_NAME_SHARE = 0.75
"""A row is a header if this share of its filled cells are different names of the file's columns."""
MAX_SEARCHED_COLUMNS = 2

_PADDING = BLANKS + '"\N{BYTE ORDER MARK}'


class HeaderFinder:
    """Tells the headers from the rows of a file that has these columns."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = [fold(name) for name in columns]
        # A name such as 0 or 1 may well be a value too.
        words = [name.strip() for name in columns if any(map(str.isalpha, name))]
        self._names = pc.utf8_lower(text_array(tuple(words)))

    def suspects(self, table: pa.Table) -> Array:
        """Returns whether each row has a column's name in one of the table's smallest columns."""
        is_suspect = np.zeros(len(table), np.bool_)
        count = min(MAX_SEARCHED_COLUMNS, (table.num_columns + 1) // 2)
        for column in sorted(table.columns, key=pa.ChunkedArray.get_total_buffer_size)[:count]:
            cells = Cells.of("", column, BadRows(len(column)))
            if (is_name := self._is_name(cells)).any():
                is_suspect |= np.append(False, is_name)[cells.indices]
        return is_suspect

    def headers(self, table: pa.Table) -> dict[int, bool]:
        """Returns the headers among rows with all their cells, and whether each has the same order.

        The keys are the indices of those rows.
        """
        name_counts = np.zeros(len(table), np.int32)
        filled_counts = np.zeros(len(table), np.int32)
        for column in table.columns:
            cells = Cells.of("", column, BadRows(len(column)))
            name_counts += np.append(False, self._is_name(cells))[cells.indices]
            filled_counts += np.append(False, as_mask(pc.not_equal(_trimmed(cells), "")))[
                cells.indices
            ]
        needed_counts = np.maximum(2, MIN_NAME_SHARE * filled_counts)
        known = set(self._columns)
        headers = {}
        for row in np.flatnonzero(name_counts >= needed_counts).tolist():
            texts = (column[row].as_py().decode(errors="replace") for column in table.columns)
            names = [fold(text.strip(_PADDING)) for text in texts]
            if len(known.intersection(names)) >= needed_counts[row]:
                pairs = zip(names, self._columns, strict=True)
                headers[row] = all(name == column for name, column in pairs if name)
        return headers

    def _is_name(self, cells: Cells) -> Array:
        return as_mask(pc.is_in(pc.utf8_lower(_trimmed(cells)), self._names))


def _trimmed(cells: Cells) -> pa.Array:
    return pc.utf8_trim(cells.decoded(), _PADDING)
