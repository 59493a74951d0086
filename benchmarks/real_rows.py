"""This module turns a few thousand real Criteo rows into days of any size, for `--real-rows`.

The rows are repeated in shuffled order, with seeded noise. Labels and missing cells never change.
"""

import binascii
import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from benchmarks.measure import emptied
from clickmill.criteo import CRITEO
from clickmill.jobs.synth.files import HUB_FILE_ROWS, SPARK_DEFAULTS
from clickmill.sources.discovery.names import hub_folder

NAMES = [CRITEO.label, *CRITEO.published_names]
DENSE, CATEGORICAL = NAMES[1:14], NAMES[14:]
SEED = 0
JITTER = 0.1
"""A dense value changes by up to this fraction, before it is rounded."""
MAX_GROWTH = 0.95
"""This caps the exponent of a column's growth, which would be 1 if no value occurred twice."""
HEX_DIGITS = 8
GOLDEN_RATIO = np.uint32(0x9E3779B1)
"""Multiplying by this odd number spreads small numbers over all 32 bits."""


def real_days(files: Sequence[Path], data: Path, form: str, days: int, rows: int) -> Path:
    """Returns a folder of days with `rows` rows each, which is made from `files` on first use.

    `form` is text, gzip or parquet. All three hold the same rows.
    """
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]
    folder = data / f"real-{digest}-{form}-{days}x{rows}"
    if not folder.exists():
        sample = read_sample(files)
        unfinished = emptied(folder.with_suffix(".unfinished"))
        unfinished.mkdir(parents=True)
        for day in range(days):
            _write_day(_parts(sample, day, rows), unfinished, form, day)
        unfinished.rename(folder)
    return folder


def read_sample(files: Sequence[Path]) -> pl.DataFrame:
    """Returns the distinct rows of the files, with the categorical values as integers.

    Public extracts overlap, and a repeated row would make its rare values look common.
    """
    return pl.concat(map(_read_file, files)).unique(maintain_order=True)


def _read_file(path: Path) -> pl.DataFrame:
    schema = {name: pl.String if name in CATEGORICAL else pl.Int32 for name in NAMES}
    advice = "--real-rows needs plain text with a label and 39 features a line, and no header."
    with path.open("rb") as file:
        first_line = file.readline()
    separator = "\t" if b"\t" in first_line else ","
    if (fields := first_line.count(separator.encode()) + 1) != len(NAMES):
        sys.exit(f"{path}: line 1 has {fields} fields.\n{advice}")
    try:
        rows = pl.read_csv(path, separator=separator, has_header=False, schema=schema)
        return rows.with_columns(pl.col(CATEGORICAL).str.to_integer(base=16, dtype=pl.UInt32))
    except pl.exceptions.PolarsError as error:
        sys.exit(f"{path}: {str(error).splitlines()[0]}\n{advice}")


def _parts(sample: pl.DataFrame, day: int, rows: int) -> Iterator[pa.Table]:
    """Yields a day's rows, in tables as large as the files on the Hub."""
    for start in range(0, rows, HUB_FILE_ROWS):
        random = np.random.default_rng([SEED, day, start])
        yield tiled(sample, min(HUB_FILE_ROWS, rows - start), random)


def tiled(sample: pl.DataFrame, rows: int, random: np.random.Generator) -> pa.Table:
    """Returns `rows` noisy copies of the sample's rows, with the Hub's column names and types."""
    shuffles = [random.permutation(len(sample)) for _ in range(0, rows, len(sample))]
    order = np.concatenate(shuffles)[:rows]
    columns = {CRITEO.label: pa.array(sample[CRITEO.label].to_numpy()[order])}
    for name in DENSE:
        missing = sample[name].is_null().to_numpy()[order]
        columns[name] = pa.array(_jittered(sample[name], order, random), mask=missing)
    for name in CATEGORICAL:
        missing = sample[name].is_null().to_numpy()[order]
        columns[name] = _hex_strings(_varied(sample[name], order, random), missing)
    return pa.table(columns)


def _jittered(column: pl.Series, order: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Returns the dense values at `order`, each scaled a little. Small counts round back."""
    values = column.fill_null(0).to_numpy()[order]
    scaled = np.rint(values * random.uniform(1 - JITTER, 1 + JITTER, len(order)))
    limits = np.iinfo(np.int32)
    return scaled.clip(limits.min, limits.max).astype(np.int32)


def _varied(column: pl.Series, order: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Returns the categorical values at `order`, with new values in place of some rare ones.

    In real logs, a column's distinct values grow as rows ** growth (Heaps' law), and `growth` is
    about the share of the distinct values that occur once. So each value that occurs once in the
    sample becomes a family of variants, whose frequencies follow the power law that gives this
    growth. The first and most frequent variant is the value itself.
    """
    values = column.fill_null(0).to_numpy()[order]
    is_single = (column.is_unique() & column.is_not_null()).to_numpy()
    if not is_single.any():
        return values
    growth = min(is_single.sum() / column.drop_nulls().n_unique(), MAX_GROWTH)
    rare = np.flatnonzero(is_single[order])
    variants = np.floor(random.pareto(1 / growth - 1, len(rare)))
    # A variant's number may be too large for an integer, so the float's two halves are hashed.
    halves = variants.view(np.uint32).reshape(-1, 2)
    values[rare] ^= (halves[:, 0] ^ halves[:, 1]) * GOLDEN_RATIO
    return values


def _hex_strings(values: np.ndarray, missing: np.ndarray) -> pa.Array:
    digits = binascii.hexlify(values[~missing].astype(">u4"))
    offsets = np.zeros(len(values) + 1, np.int32)
    offsets[1:] = HEX_DIGITS * np.cumsum(~missing)
    present = np.packbits(~missing, bitorder="little")
    return pa.StringArray.from_buffers(len(values), *map(pa.py_buffer, (offsets, digits, present)))


def _write_day(parts: Iterable[pa.Table], folder: Path, form: str, day: int) -> None:
    """Writes a day with the layout and settings of `clickmill synth --format FORM`."""
    if form == "parquet":
        (folder / hub_folder(day)).mkdir()
        for index, part in enumerate(parts):
            name = f"part-{index:05}-tiled.c000.snappy.parquet"
            pq.write_table(part, folder / hub_folder(day) / name, **SPARK_DEFAULTS)
        return
    opener, suffix = (igzip.open, ".gz") if form == "gzip" else (open, "")
    with opener(folder / f"day_{day}{suffix}", "wb") as file:
        for part in parts:
            file.write(pl.DataFrame(part).write_csv(separator="\t", include_header=False).encode())
