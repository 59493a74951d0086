"""Writes synthetic days, and marks them as such where they lie."""

import zlib
from collections.abc import Callable, Iterable, Iterator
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
from clickmill.sources.discovery.names import hub_folder
from clickmill.storage.arrow import keys_to_arrow_hex, numbers_to_arrow
from clickmill.storage.files import FileFingerprint, atomic_write_path, fingerprint_file, write_file

FORMS = "text", "gzip", "parquet"
HUB_PART_ROWS = 22 * BLOCK_ROWS
"""About what the published parts hold."""
SPARK_DEFAULTS = {"compression": "snappy", "data_page_version": "1.0", "write_page_checksum": True}
GZIP_WRAPPER = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class SyntheticFile:
    name: str
    """Relative to the folder of raw days."""
    form: str
    seed: int
    day: int
    start: int
    stop: int


def files_of_day(day: int, rows: int, form: str, seed: int) -> list[SyntheticFile]:
    if form != "parquet":
        name = f"day_{day}.gz" if form == "gzip" else f"day_{day}"
        return [SyntheticFile(name, form, seed, day, 0, rows)]
    return [
        SyntheticFile(
            f"{hub_folder(day)}/part-{index:05}-synthetic.c000.snappy.parquet",
            *(form, seed, day, start, min(rows, start + HUB_PART_ROWS)),
        )
        for index, start in enumerate(range(0, rows, HUB_PART_ROWS))
    ]


def write_synthetic(
    file: SyntheticFile, path: Path, report: Callable[[int, float], None]
) -> FileFingerprint:
    def blocks() -> Iterator[Block]:
        rows = 0
        for block in draw_rows(file.seed, file.day, file.start, file.stop):
            yield block
            rows += len(block)
            report(rows, rows / (file.stop - file.start))

    if file.form == "parquet":
        table = pa.concat_tables(map(_published_table, blocks()))
        with atomic_write_path(path) as temporary:
            pq.write_table(table, temporary, **SPARK_DEFAULTS)
        return fingerprint_file(path)
    text = (host().format_lines(block, CRITEO).data for block in blocks())
    return write_file(path, _gzipped(text) if file.form == "gzip" else text)


def _gzipped(buffers: Iterable[Any]) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(isal_zlib.ISAL_DEFAULT_COMPRESSION, wbits=GZIP_WRAPPER)
    yield from map(compressor.compress, buffers)
    yield compressor.flush()


def _published_table(block: Block) -> pa.Table:
    columns = {CRITEO.label: numbers_to_arrow(block.labels.astype("int32"))}
    for index, name in enumerate(CRITEO.published_names):
        keys, missing = block.keys[index], block.missing[index]
        if index < len(CRITEO.dense):
            columns[name] = numbers_to_arrow(dense_values(keys), missing)
        else:
            columns[name] = keys_to_arrow_hex(keys, missing)
    return pa.Table.from_arrays(list(columns.values()), list(columns))
