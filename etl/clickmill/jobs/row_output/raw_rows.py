"""Computes a result for every raw row of an input split, and keeps a place for each bad row."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa

from clickmill.arrays import Block, dense_values
from clickmill.errors import DataError
from clickmill.jobs.row_output.computation import RowFunction
from clickmill.runtime.tasks import report_progress
from clickmill.schema import Schema
from clickmill.sources.problems import Rejection
from clickmill.sources.readers.base import InputSplit
from clickmill.sources.reading import SplitReader
from clickmill.storage.arrow import keys_to_arrow_hex, numbers_to_arrow

SMALL_ID_LIMIT = 1000
"""Prepared rows have an id below this in every column, since frequent values get small ids."""
LARGE_HASH_MIN = 1 << 31
"""Half of all hashes are at least this large, and no id is."""
MIN_TEXT_ROWS_FOR_ID_CHECK = 100
"""A block of text with fewer rows is never taken for prepared rows."""


def raw_results(
    split: InputSplit, reader: SplitReader, function: RowFunction, keep: Sequence[str] = ()
) -> Iterator[pa.Table]:
    """Yields tables with the ids, the columns of `keep` and the result of every row, in order.

    A bad row that the reader skips has a null result.
    """
    if split.schema.log:
        from clickmill.jobs.row_output.log_rows import log_results

        return reader.read_with(partial(log_results, function, keep))
    return _block_results(split, reader, function, keep)


def _block_results(
    split: InputSplit, reader: SplitReader, function: RowFunction, keep: Sequence[str]
) -> Iterator[pa.Table]:
    def results(block: Block, null_positions: list[int]) -> pa.Table:
        columns = {name: raw_column(block, split.schema, name) for name in keep}
        numbers = function.of_block(block) if len(block) else np.empty(0, function.dtype)
        columns[function.column] = numbers_to_arrow(numbers)
        table = pa.Table.from_arrays(list(columns.values()), list(columns))
        if not null_positions:
            return table
        indices = np.insert(np.arange(len(block)), null_positions, -1)
        return table.take(numbers_to_arrow(indices, indices < 0))

    good_count = 0
    rejected_count = 0
    # The reader yields a bad row before the block that it belongs in. This list holds, for each
    # such row, the number of that block's rows that come before it.
    null_positions: list[int] = []
    with closing(reader.read()) as items:
        for item in items:
            if isinstance(item, Rejection):
                if split.text:  # Here a line number also counts the header and blank lines.
                    good_rows_before = reader.position.parsed
                else:
                    good_rows_before = item.line - 1 - rejected_count
                assert good_rows_before >= good_count, "A reader yielded a bad row too late."
                null_positions.append(good_rows_before - good_count)
                rejected_count += 1
                continue
            assert isinstance(item, Block)
            refuse_prepared_rows(item, split)
            yield results(item, null_positions)
            good_count += len(item)
            null_positions = []
            report_progress(reader.position.lines, reader.fraction_done)
    if null_positions:
        yield results(Block.empty(split.schema, 0, labelled=False), null_positions)


def raw_column(block: Block, schema: Schema, name: str) -> pa.Array:
    """Returns the label or a feature as the raw file has it. Rows without labels get nulls."""
    if name == schema.label:
        is_unknown = np.full(len(block), not block.labelled)
        return numbers_to_arrow(block.labels.astype(np.int32), is_unknown)
    index = schema.features.index(name)
    keys, missing = block.keys[index].copy(), block.missing[index]
    if schema.is_dense(index):
        return numbers_to_arrow(dense_values(keys), missing)
    return keys_to_arrow_hex(keys, missing)


def refuse_prepared_rows(block: Block, split: InputSplit) -> None:
    """Raises a DataError if rows that were read as raw seem to be prepared already."""
    if _looks_prepared(block, split):
        raise DataError(
            f"{split.file} seems to be prepared already: its categories are small numbers, not "
            "hashes.\nGive the raw logs."
        )


def _looks_prepared(block: Block, split: InputSplit) -> bool:
    """Returns whether rows that were read as raw seem to hold ids, and not hashes.

    A tool that copies prepared rows drops the metadata that marks them. The Parquet reader catches
    ids in numeric columns, with `sources.parquet.prepared_ids`. This check runs on parsed keys, so
    it also catches ids that were written as text. Their decimal digits are then read as hex, which
    can take them beyond that module's bounds. It relies instead on prepared rows having no missing
    cell, a small id in every column, and no value in the upper half of the hashes' range.
    """
    if split.text and len(block) < MIN_TEXT_ROWS_FOR_ID_CHECK:
        return False
    if block.missing.any():
        return False
    categories = block.keys[len(split.schema.dense) :]
    has_small_id_in_every_column = (categories.min(axis=1) < SMALL_ID_LIMIT).all()
    return bool(has_small_id_in_every_column and categories.max() < LARGE_HASH_MIN)
