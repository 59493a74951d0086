"""Turns the cells of a file of nodes into sparse features.

A cell holds any number of words, and a feature is a word together with its column. In a column
that has nothing but flags, it is the position of a true flag in its cell.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.graphs.lists import concatenated_ranges
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.categories import is_list
from clickmill.sources.logs.cells import TEXT, Cells, as_mask, is_empty, is_text, plain_array
from clickmill.sources.logs.formats.base import RawBatch
from clickmill.sources.problems import Problem

WORD_SEPARATORS = r"""[\s|^,;\[\]"']+"""
"""These also divide a list that a text file holds, whether as JSON or as Python prints it."""
TRUE_WORDS = "1", "true"
FALSE_WORDS = "0", "false"


class FeatureCells:
    """The feature cells of one batch. All columns are split together, since there may be many."""

    def __init__(self, batch: RawBatch, names: Sequence[str]) -> None:
        row_count = len(batch.bad_rows.is_bad)
        present = dict(zip(batch.table.column_names, batch.table.columns, strict=True))
        columns = [_as_bytes(name, present.get(name), batch.bad_rows) for name in names]
        bad_cells = BadRows(row_count * len(names))
        cells = Cells.of("", pa.concat_arrays(columns), bad_cells)
        lists = pc.split_pattern_regex(cells.decoded(), WORD_SEPARATORS)
        _report_bad_cells(bad_cells, batch.bad_rows, names)

        words = pc.list_flatten(lists)
        is_word = ~is_empty(words)
        self._words = pc.replace_substring_regex(words.filter(is_word), r"^(-?[0-9]+)\.0+$", r"\1")
        owners = pc.list_parent_indices(lists).to_numpy()[is_word] + 1
        self._cells = cells.indices.reshape(len(names), row_count)
        """For each column and row, the number of its distinct cell. A null is cell 0."""
        self._word_counts = np.bincount(owners, minlength=len(lists) + 1)
        self._is_true = _is_among(self._words, TRUE_WORDS)
        is_flag = self._is_true | _is_among(self._words, FALSE_WORDS)
        self._true_counts = np.bincount(owners[self._is_true], minlength=len(lists) + 1)
        self._has_only_flags = np.bincount(owners[~is_flag], minlength=len(lists) + 1) == 0

    def flag_columns(self, is_good: Array) -> Array:
        """Returns whether each column has nothing but flags in the good rows."""
        return np.asarray(self._has_only_flags[self._cells[:, is_good]].all(axis=1))

    def features(self, has_flags: Array) -> tuple[Array, Array, pa.Array]:
        """Returns the row, the column and the word of each feature in the batch."""
        has_words, has_true = self._word_counts > 0, self._true_counts > 0
        is_used = np.where(has_flags[:, None], has_true[self._cells], has_words[self._cells])
        columns, rows = np.nonzero(is_used)
        cells = self._cells[is_used]
        counts = self._word_counts[cells]
        starts = (np.cumsum(self._word_counts) - self._word_counts)[cells]
        words = concatenated_ranges(starts, counts)
        positions = words - starts.repeat(counts)
        rows, columns = rows.repeat(counts), columns.repeat(counts)
        is_flag = has_flags[columns]
        texts = pc.if_else(is_flag, pa.array(positions).cast(TEXT), self._words.take(words))
        is_kept = ~is_flag | self._is_true[words]
        return rows[is_kept], columns[is_kept], texts.filter(is_kept)


def _as_bytes(name: str, column: pa.ChunkedArray | None, bad_rows: BadRows) -> pa.Array:
    """Returns a column as text that may not be UTF-8, with spaces between the items of a list."""
    if column is None:
        return pa.nulls(len(bad_rows.is_bad), pa.large_binary())
    values = plain_array(column)
    if is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        ends = np.cumsum(lengths, dtype=np.int64)
        items = Cells.of(name, pc.list_flatten(values), bad_rows, ends)
        texts = items.expand(items.trimmed_texts()).fill_null("")
        lists = pa.LargeListArray.from_arrays(np.append(0, ends), texts)
        values = pc.binary_join(lists, pa.scalar(" ", TEXT))
    elif not is_text(values.type):
        cells = Cells.of(name, values, bad_rows)
        values = cells.expand(cells.trimmed_texts())
    return values.cast(pa.large_binary())


def _is_among(words: pa.Array, wanted: Sequence[str]) -> Array:
    return as_mask(pc.is_in(pc.ascii_lower(words), pa.array(wanted, TEXT)))


def _report_bad_cells(bad_cells: BadRows, bad_rows: BadRows, names: Sequence[str]) -> None:
    is_bad = bad_cells.is_bad.reshape(len(names), -1)

    def explain(row: int) -> Problem:
        column = int(is_bad[:, row].argmax())
        problem = bad_cells.problem(column * is_bad.shape[1] + row)
        return Problem(names[column], problem.reason, problem.remedy)

    bad_rows.report(np.flatnonzero(is_bad.any(axis=0)), explain)
