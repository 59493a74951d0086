"""Reads CSV and other delimited text with pyarrow. Every cell is read as bytes."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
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
from clickmill.sources.logs.formats.base import Batches
from clickmill.sources.logs.formats.dialects import STAND_IN
from clickmill.sources.logs.formats.records import TextChunk, TextFile
from clickmill.sources.problems import Problem
from clickmill.sources.readers.base import InputSplit, ReadState

BLOCK_BYTES = 1 << 19
"""pyarrow parses this much at a time, which is still in the CPU's cache when it is converted."""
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
                table, widths = self._parse(_rows_of(chunk), chunk, fields)
                short_rows = {
                    row: width for row, width in widths.items() if width < len(self.columns)
                }
                if state.pad_short_rows and short_rows:
                    state.position.padded += len(short_rows)
                    table, widths = self._parse(self._padded(chunk, short_rows), chunk, fields)
                bad_rows = BadRows(int(np.count_nonzero(chunk.records.is_row)))
                if widths:
                    self._report_widths(bad_rows, widths)
                    positions = np.cumsum(~bad_rows.is_bad) - 1
                    table = table.take(pa.array(positions, mask=bad_rows.is_bad))
                yield self.batch(split, chunk, table, bad_rows)
                del table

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
        widths = {}

        def skip_row(row: Any) -> str:
            widths[row.number - 1] = row.actual_columns
            return "skip"

        records = chunk.records
        longest = int(np.diff(records.ends, prepend=0).max()) + len(self.columns)
        included = list(dict.fromkeys(fields.values())) or ["0"]
        parse_options = csv.ParseOptions(
            delimiter=STAND_IN if is_replaced else separator.decode(),
            quote_char=self.rules.quote.decode() or False,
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
