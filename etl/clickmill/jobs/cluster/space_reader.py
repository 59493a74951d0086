"""Reads prepared files as the rows of a clustering's space."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.jobs.cluster.parquet import CHUNK_ROWS, read_rows, take_cells
from clickmill.jobs.cluster.source import RowSource
from clickmill.prepared.columns import ColumnReader, open_columns
from clickmill.prepared.table import TableFile
from clickmill.transform.residuals import NumberDecoder
from clickmill.transform.segments.space import (
    FLAG_VALUE,
    ClusterSpace,
    NumberAxis,
    find_positions,
)

NO_ID = -1
"""This stands for the id of a value that the vocabulary lacks. No row has it."""


@dataclass(frozen=True)
class SpaceReader:
    """A reader for one space and one table. It is small enough to send with every task."""

    space: ClusterSpace
    decoders: dict[str, NumberDecoder]
    """The decoders of the numeric columns whose prepared values are not enough for the space."""
    level_ids: dict[str, list[int]]
    """For each category, the id that each of its levels but the last has in the prepared rows."""

    @classmethod
    def of(cls, space: ClusterSpace, source: RowSource) -> "SpaceReader":
        """Returns the reader. The space may come from another transform than the source's."""
        decoders = {}
        for axis in space.numbers:
            decode = source.decoder(axis.name)
            if decode and axis.rules and (axis.present or not _has_same_steps(axis, decode)):
                decoders[axis.name] = decode
        level_ids = {}
        for category in space.categories:
            ids = source.category_ids(category.name)
            by_value = ids.ids_of(category.values)
            level_ids[category.name] = [by_value.get(value, NO_ID) for value in category.values]
            level_ids[category.name].append(NO_ID if ids.missing_id is None else ids.missing_id)
        return cls(space, decoders, level_ids)

    @property
    def is_plain(self) -> bool:
        """Returns whether the rows of the space are simply the prepared numeric columns."""
        return not (self.decoders or self.level_ids or any(a.present for a in self.space.numbers))

    def chunks(self, file: TableFile) -> Iterator[tuple[int, Array]]:
        """Yields each chunk's first row in the table, and its rows as a row-major float32 array."""
        if self.is_plain:
            yield from read_rows(file, self.space.columns)
            return
        rows = self._read(file, None)
        for start in range(0, len(rows), CHUNK_ROWS):
            yield file.first_row + start, rows[start : start + CHUNK_ROWS]

    def take(self, file: TableFile, indices: Array) -> Array:
        """Returns the file's rows at these ascending indices of the table."""
        if self.is_plain:
            return take_cells(file, self.space.columns, indices, np.float32)
        return self._read(file, indices - file.first_row)

    def _read(self, file: TableFile, positions: Array | None) -> Array:
        row_count = file.rows if positions is None else len(positions)
        width = len(self.space.coordinate_names)
        if not row_count:
            return np.empty((0, width), np.float32)
        tables = [np.empty(0, np.float32)] * width
        all_codes = host().scratch_codes(len(self.space.columns), row_count)
        sources = np.empty(width, np.int64)
        with open_columns(file) as reader:
            for index, (codes, by_coordinate) in enumerate(self._columns(reader)):
                all_codes[index] = codes if positions is None else codes[positions]
                for coordinate, table in by_coordinate.items():
                    tables[coordinate], sources[coordinate] = table, index
        return host().look_up_rows(all_codes, sources, tables)

    def _columns(self, reader: ColumnReader) -> Iterator[tuple[Array, dict[int, Array]]]:
        """Yields each column's codes, and for each coordinate that it gives, a value by code."""
        coordinate = len(self.space.numbers)
        for index, axis in enumerate(self.space.numbers):
            decode = self.decoders.get(axis.name)
            prepared, (numbers, codes) = reader.prepared_and_raw(axis.name, decode)
            is_missing = np.isnan(numbers)
            if decode is None or _has_same_steps(axis, decode):
                # The prepared values are exact, whereas decoded ones have rounding errors.
                known = axis.from_prepared(prepared, is_missing[: len(prepared)])
                values = np.concatenate([known, axis.from_raw(numbers[len(prepared) :])])
            else:
                values = axis.from_raw(numbers)
            if axis.has_flag:
                yield codes, {index: values, coordinate: FLAG_VALUE * is_missing}
                coordinate += 1
            else:
                yield codes, {index: values}
        first_level = 0
        for index, category in enumerate(self.space.categories, coordinate):
            ids, codes = reader.prepared(category.name)
            listed = np.array(self.level_ids[category.name])
            yield codes, {index: first_level + find_positions(listed, ids, category.other_level)}
            first_level += category.other_level + 1


def _has_same_steps(axis: NumberAxis, decode: NumberDecoder) -> bool:
    return (axis.rules, axis.learned) == (decode.rules, decode.learned)
