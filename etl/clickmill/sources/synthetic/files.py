"""Writes synthetic days, and marks them as such where they lie."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from isal import isal_zlib

from clickmill.backends import host
from clickmill.errors import DataError
from clickmill.remote.urls import Place
from clickmill.schema import CRITEO, Block, dense_values
from clickmill.sources.days import Day
from clickmill.sources.forms import RawFile, read_head
from clickmill.sources.names import hub_folder
from clickmill.sources.synthetic.rows import BLOCK_ROWS, draw_rows
from clickmill.storage import documents
from clickmill.storage.arrow import hashes_array, numbers_array
from clickmill.storage.files import UNREAD, Stamp, replacing, stamp_of, write_file

FORMAT = 1
FORMS = "text", "gzip", "parquet"
HUB_PART_ROWS = 22 * BLOCK_ROWS
"""About what the published parts hold."""
SPARK_DEFAULTS = {"compression": "snappy", "data_page_version": "1.0", "write_page_checksum": True}
HEAD_BYTES = 4096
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


@dataclass(frozen=True)
class Marker:
    format: int
    key: str
    """Of the settings that made the day."""
    files: dict[str, Stamp]
    heads: list[int]
    """The checksum of each file's first bytes, by which it is known even after an edit."""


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


def write_synthetic(file: SyntheticFile, path: Path, report: Callable[[int, float], None]) -> Stamp:
    def blocks() -> Iterator[Block]:
        rows = 0
        for block in draw_rows(file.seed, file.day, file.start, file.stop):
            yield block
            rows += len(block)
            report(rows, rows / (file.stop - file.start))

    if file.form == "parquet":
        table = pa.concat_tables(map(_published_table, blocks()))
        with replacing(path) as temporary:
            pq.write_table(table, temporary, **SPARK_DEFAULTS)
        return stamp_of(path)
    text = (host().format_lines(block).data for block in blocks())
    return write_file(path, _gzipped(text) if file.form == "gzip" else text)


def marker_path(location: Place, day: str) -> Any:
    """A hidden file beside the day, so that every workspace that reads the day finds it."""
    return location.with_name(f".{day}.synthetic.json")


def read_marker(day: Day) -> Marker | None:
    """The day's marker, unless other files have taken the place of those that it describes."""
    path = marker_path(day.location, day.name)
    if str(path).startswith("http") or not path.is_file():  # Web servers answer all sorts.
        return None
    remedy = f"Delete it and {day.location}, and run `clickmill synth` again."
    with path.open("rb") as file:
        marker = documents.decode(file.read(), Marker, newest=FORMAT, path=path, remedy=remedy)
    return marker if any(head_checksum(file) in marker.heads for file in day.files) else None


def head_checksum(path: Place) -> int:
    """Of the unpacked bytes, so that a day stays synthetic when it is decompressed."""
    with suppress(DataError):
        return zlib.crc32(read_head(RawFile(path), HEAD_BYTES).content[:HEAD_BYTES])
    return UNREAD


def _gzipped(buffers: Iterable[Any]) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(isal_zlib.ISAL_DEFAULT_COMPRESSION, wbits=GZIP_WRAPPER)
    yield from map(compressor.compress, buffers)
    yield compressor.flush()


def _published_table(block: Block) -> pa.Table:
    columns = {CRITEO.label: numbers_array(block.labels.astype("int32"))}
    for index, name in enumerate(CRITEO.published_names):
        keys, missing = block.keys[index], block.missing[index]
        if index < len(CRITEO.dense):
            columns[name] = numbers_array(dense_values(keys), missing)
        else:
            columns[name] = hashes_array(keys, missing)
    return pa.Table.from_arrays(list(columns.values()), list(columns))
