"""Reads CSV and other delimited text with pyarrow. Every cell is read as bytes."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.text import TEXT_PADDING, RecordRules
from clickmill.errors import DataError
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.formats.base import Batches, RawBatch
from clickmill.sources.logs.formats.dialects import STAND_IN
from clickmill.sources.logs.formats.later_headers import HeaderFinder
from clickmill.sources.logs.formats.records import TextChunk, TextFile
from clickmill.sources.problems import Problem
from clickmill.sources.readers.base import InputSplit, ReadState

BLOCK_BYTES = 1 << 22
"""pyarrow parses this much at a time. It stays in the CPU's last cache until it is converted."""
BLOCK_BYTES_PER_COLUMN = 1 << 12
"""A wide file gets larger blocks, since each costs an array for every column."""

_TO_ASCII = bytes(range(128)) + b"x" * 128


@dataclass(frozen=True, kw_only=True)
class DelimitedFile(TextFile):
    """A file with one row in each record, and a separator between the cells."""

    has_header: bool

    def read(self, split: InputSplit, state: ReadState, names: Mapping[str, str]) -> Batches:
        index_of = {name: str(index) for index, name in enumerate(self.columns)}
        fields = {name: index_of[actual] for name, actual in names.items()}
        with closing(self.chunks(split, state)) as chunks:
            for chunk in chunks:
                batch, padded_count = self._batch(split, chunk, fields, state.pad_short_rows)
                if self._drop_headers(chunk, batch):
                    if not chunk.records.is_row.any():
                        continue
                    batch, padded_count = self._batch(split, chunk, fields, state.pad_short_rows)
                state.position.padded += padded_count
                yield batch
                del batch

    def _batch(
        self, split: InputSplit, chunk: TextChunk, fields: Mapping[str, str], may_pad: bool
    ) -> tuple[RawBatch, int]:
        """Returns the chunk's rows, and the number of those that were padded."""
        table, widths = self._parse(_rows_of(chunk), chunk, fields)
        short_rows = {
            row: width for row, width in widths.items() if may_pad and width < len(self.columns)
        }
        if short_rows:
            table, widths = self._parse(self._padded(chunk, short_rows), chunk, fields)
        bad_rows = BadRows(int(np.count_nonzero(chunk.records.is_row)))
        if widths:
            self._report_widths(bad_rows, widths)
            positions = np.cumsum(~bad_rows.is_bad) - 1
            table = table.take(pa.array(positions, mask=bad_rows.is_bad))
        return self.batch(split, chunk, table, bad_rows), len(short_rows)

    def _drop_headers(self, chunk: TextChunk, batch: RawBatch) -> bool:
        """Marks the batch's headers as no rows of the chunk, and returns whether it had any.

        A header in another order raises a DataError even if bad rows are skipped, since the rows
        below it would be misread, and other tasks may be reading those.
        """
        if len(self.columns) < 2:  # In a single column, the name may well be a value too.
            return False
        finder = HeaderFinder(self.columns)
        rows = np.flatnonzero(finder.suspects(batch.table))
        if not len(rows):
            return False
        records = np.flatnonzero(chunk.records.is_row)[rows]
        is_suspect = np.zeros_like(chunk.records.is_row)
        is_suspect[records] = True
        suspects = replace(chunk, records=chunk.records._replace(is_row=is_suspect))
        fields = {str(index): str(index) for index in range(len(self.columns))}
        table, widths = self._parse(_rows_of(suspects), suspects, fields)
        if widths:
            table, _ = self._parse(self._padded(suspects, widths), suspects, fields)
        headers = finder.headers(table)
        for index, has_same_order in headers.items():
            if not has_same_order:
                raise DataError(
                    f"{batch.locate(batch.line_of(rows[index]))}: this is a second header, with "
                    "other columns or another order, as where exports were concatenated.\nSave "
                    "each export as a file of its own. Their columns are then matched by name."
                )
        chunk.records.is_row[records[list(headers)]] = False
        return bool(headers)

    def _parse(
        self, data: Any, chunk: TextChunk, fields: Mapping[str, str]
    ) -> tuple[pa.Table, dict[int, int]]:
        """Returns the rows that have the right number of cells, and that number for each other."""
        separator = self.rules.separator
        is_replaced = len(separator) > 1
        if is_replaced:
            data = bytes(data)
            if STAND_IN.encode() in data:
                raise DataError(
                    f"{self.file} has the control character 0x1F, which cannot be read together "
                    "with a separator of several bytes.\nSave it with another separator."
                )
            data = data.replace(separator, STAND_IN.encode())
        elif chunk.records.has_spaced_quotes:
            data = host().move_quotes(bytes(data), self.rules)
        widths = {}

        def skip_row(row: Any) -> str:
            widths[row.number - 1] = row.actual_columns
            return "skip"

        records = chunk.records
        longest = int(np.diff(records.ends, prepend=0).max()) + len(self.columns)
        included = list(dict.fromkeys(fields.values())) or ["0"]
        parse_options = csv.ParseOptions(
            delimiter=STAND_IN if is_replaced else separator.decode(),
            quote_char=records.has_quotes and self.rules.quote.decode(),
            newlines_in_values=int(records.lines[-1]) > len(records.lines),
        )
        options = {
            "read_options": csv.ReadOptions(
                use_threads=False,
                block_size=max(BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN * len(included), 2 * longest),
                column_names=[str(index) for index in range(len(self.columns))],
            ),
            "parse_options": parse_options,
            "convert_options": csv.ConvertOptions(
                column_types=dict.fromkeys(included, pa.binary()), include_columns=included
            ),
        }
        try:
            table = csv.read_csv(pa.BufferReader(data), **options)
        except pa.ArrowInvalid:
            # pyarrow can pass a bad row to Python only if it is UTF-8. So the bad rows are found
            # in a copy that is all ASCII, and the others are then parsed without them.
            parse_options.invalid_row_handler = skip_row
            csv.read_csv(pa.BufferReader(bytes(data).translate(_TO_ASCII)), **options)
            parse_options.invalid_row_handler = None
            text = self._without_rows(bytes(data), len(records.ends), list(widths))
            table = csv.read_csv(pa.BufferReader(text + b"\n"), **options)
        assert len(table) + len(widths) == np.count_nonzero(records.is_row)
        columns = {name: table[field] for name, field in fields.items()}
        if is_replaced and self.rules.quote and self.rules.quote in data:
            for name, column in columns.items():
                columns[name] = pc.replace_substring(column, STAND_IN, separator)
        return pa.table(columns), widths

    def _without_rows(self, data: bytes, max_rows: int, rows: list[int]) -> bytes:
        """Returns the text that `_parse` gives to pyarrow, without the rows of these indices."""
        separator = self.rules.separator if len(self.rules.separator) == 1 else STAND_IN.encode()
        text = np.frombuffer(data + bytes(TEXT_PADDING), np.uint8)
        rules = RecordRules(separator, self.rules.quote)
        records = host().find_records(text, len(data), rules, max_rows, is_last=True)
        records.is_row[:] = True
        records.is_row[rows] = False
        return _rows_of(TextChunk(text[: len(data)], records, 0)).tobytes()

    def _padded(self, chunk: TextChunk, widths: Mapping[int, int]) -> bytes:
        """Returns the chunk's rows, with separators added to those that have too few cells."""
        is_row = chunk.records.is_row
        data = chunk.data.tobytes()
        spans = zip(chunk.starts[is_row].tolist(), chunk.records.ends[is_row].tolist(), strict=True)
        rows = [data[start:stop].rstrip(b"\r\n") for start, stop in spans]
        for row, width in widths.items():
            rows[row] += self.rules.separator * (len(self.columns) - width)
        return b"\n".join(rows) + b"\n"

    def _report_widths(self, bad_rows: BadRows, widths: Mapping[int, int]) -> None:
        expected = len(self.columns)

        def explain(row: int) -> Problem:
            reason = f"the row has {widths[row]:,} cells, and should have {expected:,}"
            if widths[row] < expected:
                remedy = "Correct it, or use --pad-short-rows if its last cells are just missing."
                return Problem(self.columns[widths[row]], reason, remedy)
            remedy = "Put quotes around a cell that contains the separator."
            return Problem(self.columns[-1], reason, remedy)

        bad_rows.report(np.array(sorted(widths)), explain)


def _rows_of(chunk: TextChunk) -> Array:
    """Returns the chunk's bytes without its comments, empty rows and repeated headers."""
    records = chunk.records
    if records.is_row.all():
        return chunk.data
    return np.asarray(chunk.data[np.repeat(records.is_row, np.diff(records.ends, prepend=0))])
