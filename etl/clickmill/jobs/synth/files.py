"""Writes synthetic rows as text, gzip or Parquet files, laid out as Criteo publishes its days."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from isal import isal_zlib

from clickmill.arrays import Block, dense_values
from clickmill.backends import host
from clickmill.criteo import CRITEO
from clickmill.jobs.synth.rows import BLOCK_ROWS, draw_rows
from clickmill.runtime.tasks import Listener
from clickmill.sources.discovery.names import hub_folder
from clickmill.storage.arrow import keys_to_arrow_hex, numbers_to_arrow
from clickmill.storage.files import FileFingerprint, atomic_write_path, fingerprint_file, write_file

HUB_FILE_ROWS = 22 * BLOCK_ROWS
"""The number of rows in a Parquet file, which is about what the files on the Hub have."""
SPARK_DEFAULTS = {"compression": "snappy", "data_page_version": "1.0", "write_page_checksum": True}
"""The Parquet settings of Spark, which wrote the files on the Hub."""
GZIP_WBITS = 16 + zlib.MAX_WBITS
"""This makes zlib write a gzip header and trailer."""


@dataclass(frozen=True)
class SyntheticFile:
    """A file that holds the rows of a synthetic day from `start` up to `stop`."""

    name: str
    """The path relative to crit_orig/."""
    file_format: str
    """The value of --format: text, gzip or parquet."""
    seed: int
    day: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        """The number of rows in the file."""
        return self.stop - self.start


def files_of_day(day: int, rows: int, file_format: str, seed: int) -> list[SyntheticFile]:
    """Returns the files of a day, which are one text or gzip file, or a folder of Parquet files."""
    if file_format != "parquet":
        name = f"day_{day}.gz" if file_format == "gzip" else f"day_{day}"
        return [SyntheticFile(name, file_format, seed, day, 0, rows)]

    files = []
    for index, start in enumerate(range(0, rows, HUB_FILE_ROWS)):
        name = f"{hub_folder(day)}/part-{index:05}-synthetic.c000.snappy.parquet"
        stop = min(rows, start + HUB_FILE_ROWS)
        files.append(SyntheticFile(name, file_format, seed, day, start, stop))
    return files


def write_synthetic(file: SyntheticFile, path: Path, on_progress: Listener) -> FileFingerprint:
    """Draws the file's rows and writes them to `path`. It calls `on_progress` after each block."""

    def blocks() -> Iterator[Block]:
        rows_done = 0
        for block in draw_rows(file.seed, file.day, file.start, file.stop):
            yield block
            rows_done += len(block)
            on_progress(rows_done, rows_done / file.rows)

    if file.file_format == "parquet":
        table = pa.concat_tables(_hub_table(block) for block in blocks())
        with atomic_write_path(path) as temporary:
            pq.write_table(table, temporary, **SPARK_DEFAULTS)
        return fingerprint_file(path)

    text = (host().format_lines(block, CRITEO).data for block in blocks())
    if file.file_format == "gzip":
        return write_file(path, _gzip(text))
    return write_file(path, text)


def _gzip(buffers: Iterable[Any]) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(isal_zlib.ISAL_DEFAULT_COMPRESSION, wbits=GZIP_WBITS)
    for buffer in buffers:
        yield compressor.compress(buffer)
    yield compressor.flush()


def _hub_table(block: Block) -> pa.Table:
    """Returns the block with the column names and types that the files on the Hub have."""
    columns = {CRITEO.label: numbers_to_arrow(block.labels.astype("int32"))}
    for index, name in enumerate(CRITEO.published_names):
        keys = block.keys[index]
        missing = block.missing[index]
        if index < len(CRITEO.dense):
            columns[name] = numbers_to_arrow(dense_values(keys), missing)
        else:
            columns[name] = keys_to_arrow_hex(keys, missing)
    return pa.Table.from_arrays(list(columns.values()), list(columns))
