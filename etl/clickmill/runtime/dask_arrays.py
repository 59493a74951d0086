"""Dask's collections, for libraries that take no futures."""

from collections.abc import Sequence
from typing import Any


def stacked(chunks: Sequence[Any], rows: Sequence[int], columns: int, blank: Any) -> Any:
    """One Dask array of these futures of tables, which are of the type of `blank`."""
    import dask.array as da

    pairs = zip(chunks, rows, strict=True)
    return da.concatenate([da.from_delayed(c, (size, columns), meta=blank) for c, size in pairs])
