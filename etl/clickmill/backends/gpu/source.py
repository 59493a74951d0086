"""This module assembles the C++ source that NVRTC or a host compiler builds."""

from functools import cache
from importlib.resources import files

from clickmill import arrays, schema
from clickmill.backends.tiles import TILE_ROWS

SPAN_BYTES = 16
"""One thread searches this many bytes of text for newlines, with a single vector load."""
COMPLETE_LINE, SHORT_LINE, BLANK_LINE, BAD_LINE = range(4)
"""A line has one of these statuses. Lines with the first two become rows."""
THREADS_PER_PAIR = 256
"""This many threads share the rows of one pair of columns."""

_CONSTANTS = {
    "SPAN_BYTES": SPAN_BYTES,
    "COMPLETE_LINE": COMPLETE_LINE,
    "SHORT_LINE": SHORT_LINE,
    "BLANK_LINE": BLANK_LINE,
    "BAD_LINE": BAD_LINE,
    "THREADS_PER_PAIR": THREADS_PER_PAIR,
    "LABEL_ROLE": schema.LABEL_ROLE,
    "IGNORED_ROLE": schema.IGNORED_ROLE,
    "BLANK_ROLE": schema.BLANK_ROLE,
    "DENSE_ZERO_KEY": arrays.DENSE_ZERO_KEY,
    "KEY_SPACE": arrays.KEY_SPACE,
    "MAX_LINE_BYTES": schema.MAX_LINE_BYTES,
    "TILE_ROWS": TILE_ROWS,
}
"""These become macros in the source, so that Python and C++ share one definition."""


def kernel_file(name: str) -> str:
    """Returns a file from kernels/, with a #line directive so that compiler errors name it."""
    text = files(__package__).joinpath("kernels", name).read_text(encoding="ascii")
    return f'#line 1 "{name}"\n{text}'


@cache
def prepare_source() -> str:
    """Returns the source of the kernels that parse, count and pack. It suits any schema."""
    # Each word is packed into one integer, as `is_missing_word` in cells.cuh packs a cell.
    codes = ", ".join(f"{int.from_bytes(bytes([1]) + word)}ull" for word in schema.MISSING_WORDS)
    file_names = "cells.cuh", "text.cu", "counting.cu", "packing.cu", "cross_products.cu"
    return _assemble(f"#define MISSING_WORD_CODES {codes}\n", file_names)


@cache
def kmeans_source(columns: int) -> str:
    """Returns the source of the KMeans kernels, specialized for this number of columns."""
    return _assemble(f"#define COLUMNS {columns}\n", ("kmeans.cu", "mixed_kmeans.cu"))


def _assemble(definitions: str, file_names: tuple[str, ...]) -> str:
    """Returns the shared constants, the extra definitions, common.cuh and the files, in order."""
    constants = "".join(f"#define {name} ({value}ll)\n" for name, value in _CONSTANTS.items())
    return "".join([constants, definitions, *map(kernel_file, ("common.cuh", *file_names))])
