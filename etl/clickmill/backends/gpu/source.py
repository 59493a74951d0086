"""Puts together the C++ source that NVRTC or a host compiler builds."""

from functools import cache
from importlib.resources import files

from clickmill import arrays, schema
from clickmill.backends.tiles import TILE_ROWS

SPAN_BYTES = 16
"""The bytes of text in which one thread looks for newlines."""
WHOLE_LINE, SHORT_LINE, BLANK_LINE, BAD_LINE = range(4)
"""The status of a line. The first two become rows."""
PAIR_LANES = 256
"""The threads that share the rows of one pair of columns."""

_CONSTANTS = {
    "SPAN_BYTES": SPAN_BYTES,
    "WHOLE_LINE": WHOLE_LINE,
    "SHORT_LINE": SHORT_LINE,
    "BLANK_LINE": BLANK_LINE,
    "BAD_LINE": BAD_LINE,
    "PAIR_LANES": PAIR_LANES,
    "LABEL_ROLE": schema.LABEL_ROLE,
    "IGNORED_ROLE": schema.IGNORED_ROLE,
    "BLANK_ROLE": schema.BLANK_ROLE,
    "DENSE_ZERO_KEY": arrays.DENSE_ZERO_KEY,
    "KEY_SPACE": arrays.KEY_SPACE,
    "MAX_LINE_BYTES": schema.MAX_LINE_BYTES,
    "TILE_ROWS": TILE_ROWS,
}


def kernel_file(name: str) -> str:
    text = files(__package__).joinpath("kernels", name).read_text(encoding="ascii")
    return f'#line 1 "{name}"\n{text}'


@cache
def prepare_source() -> str:
    """Returns the kernels that parse, count and pack. They take a schema's sizes as arguments."""
    codes = ", ".join(f"{int.from_bytes(bytes([1]) + word)}ull" for word in schema.MISSING_WORDS)
    names = "cells.cuh", "text.cu", "counting.cu", "packing.cu", "pairs.cu"
    return _joined(f"#define MISSING_WORD_CODES {codes}\n", names)


@cache
def kmeans_source(columns: int) -> str:
    """Returns the kernels of KMeans, for rows of so many columns."""
    return _joined(f"#define COLUMNS {columns}\n", ("kmeans.cu",))


def _joined(definitions: str, names: tuple[str, ...]) -> str:
    constants = "".join(f"#define {name} ({value}ll)\n" for name, value in _CONSTANTS.items())
    return "".join([constants, definitions, *map(kernel_file, ("common.cuh", *names))])
