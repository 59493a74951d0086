"""Writes the files that NVTabular reads, and reads the files that its fit writes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Counts, dense_values
from clickmill.backends import host
from clickmill.counts.parts import read_part
from clickmill.schema import Schema
from clickmill.storage.arrow import arrow_values, numbers_to_arrow
from clickmill.storage.files import FileFingerprint, atomic_write_path, fingerprint_file


def write_raw_part(staged_path: Path, output_path: Path, schema: Schema) -> FileFingerprint:
    """Writes a staged part's raw values and nulls as float64, which holds every value exactly."""
    arrays = {}
    for name, column in read_part(staged_path, schema).items():
        values = dense_values(column.keys) if name in schema.dense else column.keys
        codes = host().unpack_codes(column.codes)
        # The code after the last value means null, so it gets a placeholder to look up.
        null_code = len(values)
        cells = np.append(values.astype(np.float64), 0)[codes]
        arrays[name] = numbers_to_arrow(cells, codes == null_code)
    table = pa.table(arrays)
    with atomic_write_path(output_path) as temporary_path:
        pq.write_table(
            table,
            temporary_path,
            row_group_size=len(table),
            compression="zstd",
            data_page_version="1.0",  # The oldest, for the pyarrow 10 of Merlin's containers.
            write_statistics=False,
        )
    return fingerprint_file(output_path)


def categories_file(fit_folder: Path, column: str) -> Path:
    """Returns the file in which Categorify lists the values of a column that it kept."""
    return fit_folder / "categories" / f"unique.{column}.parquet"


def read_categories(path: Path, column: str) -> Iterator[Counts]:
    """Yields the values that Categorify kept as one table sorted by key, unless it kept none."""
    with pq.ParquetFile(path) as file:
        table = file.read()
    if table.num_rows:
        keys = arrow_values(table[column].cast(pa.uint32()).combine_chunks(), np.uint32)
        rows = arrow_values(table[f"{column}_size"].cast(pa.int64()).combine_chunks(), np.int64)
        clicks = np.zeros_like(rows)  # Categorify does not count them.
        yield Counts(keys, rows, clicks)[np.argsort(keys)]
