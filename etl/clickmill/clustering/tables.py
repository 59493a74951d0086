"""Checks the arrays and frames that users give to `KMeans`, and turns them into floats.

Some messages hold a phrase that scikit-learn's `check_estimator` looks for.
"""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from clickmill.errors import DataError

Names = Sequence[Hashable]


class CellTypeError(DataError, TypeError):
    """A cell is of a type that has no number, such as a dict."""


def is_dask(table: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(table, sys.modules["dask.array"].Array)


def column_names(data: Any) -> Names | None:
    """Returns the names in an Arrow table or a frame, and None for an array."""
    names = getattr(
        data, "column_names" if hasattr(type(data), "column_names") else "columns", None
    )
    return None if names is None else list(names)


def are_strings(names: Names) -> bool:
    return all(isinstance(name, str) for name in names)


def as_table(data: Any) -> Any:
    """Returns a NumPy or Dask array of float32 or float64. One that is so already is not copied."""
    table = data if is_dask(data) else _as_array(data)
    if table.dtype.kind == "c":
        raise DataError("Complex data not supported: X must be a table of real numbers.")
    if table.ndim != 2 or table.dtype.kind not in "biuf":
        advice = (
            "\nReshape your data: X.reshape(-1, 1) is one column, and X.reshape(1, -1) one row."
        )
        raise DataError(
            f"X must be a table of numbers, with rows and columns, not {table.dtype} of shape "
            f"{table.shape}.{advice if table.ndim == 1 else ''}"
        )
    if table.shape[1] == 0:
        raise DataError(
            f"X has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required.\n"
            "Give it at least one column."
        )
    dtype = np.float32 if table.dtype == np.float32 else np.float64
    if not is_dask(table):
        return np.require(table, dtype, "A")
    if np.isnan(table.shape).any():
        table = table.copy().compute_chunk_sizes()
    return table.astype(dtype).rechunk({1: -1})


def _as_array(data: Any) -> Any:
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data):
        raise DataError("X is sparse, and KMeans takes only dense rows.\nPass X.toarray().")
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise DataError("X has masked cells.\nFill them, or leave those rows out.")
    try:
        table = np.asarray(data)
    except ValueError:
        raise DataError("X must be a table of numbers, whose rows are equally long.") from None
    try:
        # A frame whose columns differ in type may come as objects.
        return table.astype(np.float64) if table.dtype == object else table
    except (TypeError, ValueError) as error:
        kind = CellTypeError if isinstance(error, TypeError) else DataError
        raise kind(f"X must be a table of numbers, with none missing: {error}.") from None


def in_order(table: Any, names: Names | None, wanted: Names | None, what: str) -> Any:
    """Returns the table, whose columns have these names, with them in the wanted order.

    Without names on both sides, columns go by position. So they do where one side is only
    numbered, as a frame that was made from an array is.
    """
    if names is None or wanted is None or names == wanted:
        return table
    places = {name: place for place, name in enumerate(names)}
    if places.keys() == set(wanted) and len(places) == len(names) == len(wanted):
        return table[:, [places[name] for name in wanted]]
    if any(each == list(range(len(each))) for each in (names, wanted)):
        return table
    if absent := [name for name in wanted if name not in places]:
        problem = f"has no column {absent[0]!r}"
    elif unknown := sorted(places.keys() - wanted, key=places.__getitem__):
        problem = f"has a column {unknown[0]!r} that is not in the fit"
    else:
        problem = "has a column name twice, and its columns are not in the order of the fit"
    raise DataError(f"{what} {problem}.\nGive it the columns that the fit has, once each.")
