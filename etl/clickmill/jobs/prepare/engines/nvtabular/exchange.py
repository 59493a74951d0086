"""The files that pass between clickmill and NVTabular."""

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


def write_raw_part(staged: Path, path: Path, schema: Schema) -> FileFingerprint:
    """The checked rows with their nulls, as float64, which holds every value exactly."""
    arrays = {}
    for name, column in read_part(staged, schema).items():
        values = dense_values(column.keys) if name in schema.dense else column.keys
        places = host().unpack_codes(column.codes)
        cells = np.append(values.astype(np.float64), 0)[places]
        arrays[name] = numbers_to_arrow(cells, places == len(values))
    # The oldest page format, for the pyarrow 10 of Merlin's containers.
    options = {"compression": "zstd", "data_page_version": "1.0", "write_statistics": False}
    with atomic_write_path(path) as temporary:
        pq.write_table(pa.table(arrays), temporary, row_group_size=len(places), **options)
    return fingerprint_file(path)


def categories_file(folder: Path, column: str) -> Path:
    return folder / "categories" / f"unique.{column}.parquet"


def read_categories(path: Path, column: str) -> Iterator[Counts]:
    """The values that Categorify kept."""
    with pq.ParquetFile(path) as file:
        table = file.read()
    if table:
        keys = arrow_values(table[column].cast(pa.uint32()).combine_chunks(), np.uint32)
        rows = arrow_values(table[f"{column}_size"].cast(pa.int64()).combine_chunks(), np.int64)
        yield Counts(keys, rows, np.zeros_like(rows))[np.argsort(keys)]
