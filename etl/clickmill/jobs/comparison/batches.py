"""Reads labelled rows from any source, and encodes them once for each distinct transform."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array, Block, LogRows
from clickmill.errors import DataError
from clickmill.jobs.comparison.columns import ColumnReader, Kind, as_text
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.jobs.predict.tasks import read_prepared
from clickmill.jobs.row_output.raw_rows import refuse_prepared_rows
from clickmill.log_schema import ID, LABEL, WEIGHT
from clickmill.models.scoring import MATRIX_ROWS
from clickmill.models.shape import ModelInputs
from clickmill.sources.readers.base import InputSplit, ReadState
from clickmill.sources.reading import ReadSettings, SplitReader
from clickmill.storage.arrow import arrow_values
from clickmill.storage.remote.urls import Location
from clickmill.transform.encoder import Encoder


@dataclass(frozen=True)
class PreparedFile:
    """A Parquet file that every model's own transform would have written alike."""

    path: Location


@dataclass(frozen=True)
class RawSplit:
    """An input split of raw rows. Its schema gives the labels, and filters the rows."""

    split: InputSplit
    reading: ReadSettings


Source = PreparedFile | DecodedPart | RawSplit


@dataclass(frozen=True)
class LoadedTransform:
    """A transform's encoder, and the folder with the copies of its side tables."""

    encoder: Encoder
    side_tables: Path


@dataclass(frozen=True)
class Batch:
    """Some consecutive rows of a source."""

    labels: Array
    encoded: Sequence[Mapping[str, Any]]
    """For each transform, its output columns as NumPy or Arrow arrays."""
    texts: Sequence[pa.Array]
    """For each column of --group-by and --slice, its values."""


class BatchReader:
    """One pass over a source."""

    def __init__(self, transforms: Sequence[LoadedTransform], columns: Sequence[ColumnReader]):
        self._transforms = transforms
        self._columns = columns
        self.rejected = 0
        """The number of bad rows that were skipped, once `read` has finished."""

    def read(self, source: Source) -> Iterator[Batch]:
        """Yields the source's rows in order."""
        if isinstance(source, PreparedFile):
            yield from self._read_prepared(source.path)
        elif isinstance(source, DecodedPart):
            block = source.decode()
            for start in range(0, len(block), MATRIX_ROWS):
                yield self._of_block(block[start : start + MATRIX_ROWS])
        else:
            reader = SplitReader(source.split, source.reading)
            if source.split.schema.log:
                yield from reader.read_with(self._read_log)
            else:
                with closing(reader.read()) as items:
                    for item in items:
                        if isinstance(item, Block) and len(item):
                            refuse_prepared_rows(item, source.split)
                            yield self._of_block(item)
            self.rejected = reader.position.rejected

    def _read_prepared(self, path: Location) -> Iterator[Batch]:
        inputs = ModelInputs.from_transform(self._transforms[0].encoder.metadata)
        names = [inputs.schema.label, *(reader.column.name for reader in self._columns)]
        for batch, _ in read_prepared(path, inputs):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            if absent := [name for name in names if name not in columns]:
                raise DataError(f"{path} has no column {absent[0]}.\nGive rows that have it.")
            labels, *others = (columns[name] for name in names)
            encoded = [columns] * len(self._transforms)
            yield Batch(arrow_values(labels, np.int32), encoded, list(map(as_text, others)))

    def _of_block(self, block: Block) -> Batch:
        encoded = [transform.encoder.encode(block) for transform in self._transforms]
        return Batch(block.labels, encoded, [column.of_block(block) for column in self._columns])

    def _read_log(self, split: InputSplit, state: ReadState) -> Generator[Batch, None, None]:
        """Yields the rows that `prepare` would keep. A model may have another schema for them."""
        from clickmill.jobs.row_output.log_rows import kept_column, with_columns
        from clickmill.sources.logs.rows import FEATURE_ROLES, convert_rows, side_tables_in
        from clickmill.sources.readers.logs import read_batches, reject_bad_rows

        assert split.schema.log
        log = split.info.details.schema_for_file(split.schema.log)
        schemas = [transform.encoder.schema for transform in self._transforms]
        raw_names = [each.column.name for each in self._columns if each.column.kind is Kind.RAW]
        needed = [name for schema in schemas if schema.log for name in schema.log.feature_inputs]
        split = with_columns(split, raw_names, "--group-by or --slice names")
        split = with_columns(split, [*needed, *log.where_inputs], "A model needs")
        convert = partial(
            convert_rows,
            schema=log,
            side_tables=side_tables_in(split.side_tables),
            roles=[LABEL, ID, WEIGHT, *FEATURE_ROLES],
        )
        with closing(read_batches(split, state, [*log.inputs, *needed, *raw_names])) as batches:
            for batch in batches:
                rows, kept = convert(batch.table, bad_rows=batch.bad_rows)
                reject_bad_rows(batch, state)
                if not len(rows):
                    continue
                encoded = []
                for transform in self._transforms:
                    own_rows = rows
                    if transform.encoder.schema != split.schema:
                        own_rows = _convert_again(batch.table.take(kept), split, transform)
                    encoded.append(transform.encoder.encode_log_rows(own_rows))
                texts = [
                    as_text(kept_column(batch, each.column.name).take(kept))
                    if each.column.kind is Kind.RAW
                    else each.of_log_rows(rows)
                    for each in self._columns
                ]
                yield Batch(rows.labels, encoded, texts)


def _convert_again(table: pa.Table, split: InputSplit, transform: LoadedTransform) -> LogRows:
    """Returns the features that another schema makes of these raw rows, which must all suit it."""
    from clickmill.sources.logs.bad_rows import BadRows
    from clickmill.sources.logs.rows import FEATURE_ROLES, convert_rows, side_tables_in

    log = split.info.details.schema_for_file(transform.encoder.schema.log)
    bad_rows = BadRows(len(table))
    side_tables = side_tables_in(transform.side_tables)
    rows, _ = convert_rows(table, log, side_tables, bad_rows, roles=FEATURE_ROLES, use_filter=False)
    for row in bad_rows.rows:
        problem = bad_rows.problem(row)
        raise DataError(
            f"{split.file}, column {problem.column}: {problem.reason}.\n"
            "One of the models has another schema, which cannot read these rows. Leave it out."
        )
    return rows
