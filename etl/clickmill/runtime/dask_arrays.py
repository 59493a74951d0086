"""This module builds Dask arrays from futures, for libraries that do not accept futures."""

from collections.abc import Sequence
from typing import Any


def array_from_futures(chunks: Sequence[Any], rows: Sequence[int], columns: int, meta: Any) -> Any:
    """Returns one Dask array whose row chunks are the values of the futures in `chunks`.

    `rows` has the row count of each chunk, and `meta` is an empty array of the chunks' type.
    """
    import dask.array as da

    arrays = [
        da.from_delayed(chunk, (row_count, columns), meta=meta)
        for chunk, row_count in zip(chunks, rows, strict=True)
    ]
    return da.concatenate(arrays)
