"""This module checks the arrays and frames that users pass to `KMeans`, and converts them.

Some messages contain a phrase that scikit-learn's `check_estimator` looks for.
"""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from clickmill.errors import DataError

ColumnNames = Sequence[Hashable]

REAL_DTYPE_KINDS = "biuf"
"""These are NumPy's codes for booleans, signed and unsigned integers, and floats."""


class CellTypeError(DataError, TypeError):
    """An error for a cell whose type cannot be converted to a number, such as a dict."""


def is_dask(table: Any) -> bool:
    """Returns whether the table is a Dask array, without importing Dask."""
    return "dask.array" in sys.modules and isinstance(table, sys.modules["dask.array"].Array)


def column_names(data: Any) -> ColumnNames | None:
    """Returns the column names of a frame or an Arrow table, or None for an array."""
    # An Arrow table's `columns` are the data. The test is on the type, because a pandas frame has
    # an attribute for each of its columns.
    attribute = "column_names" if hasattr(type(data), "column_names") else "columns"
    names = getattr(data, attribute, None)
    return None if names is None else list(names)


def are_strings(names: ColumnNames) -> bool:
    """Returns whether every name is a string, as `feature_names_in_` requires."""
    return all(isinstance(name, str) for name in names)


def as_table(data: Any) -> Any:
    """Returns the data as a two-dimensional NumPy or Dask array of float32 or float64.

    An aligned array that already has such a dtype is not copied. In a Dask array, each chunk of the
    result has a known size and holds whole rows.
    """
    table = data if is_dask(data) else _as_array(data)
    if table.dtype.kind == "c":
        raise DataError("Complex data not supported: X must be a table of real numbers.")
    if table.ndim != 2 or table.dtype.kind not in REAL_DTYPE_KINDS:
        message = (
            f"X must be a table of numbers, with rows and columns, not {table.dtype} of shape "
            f"{table.shape}."
        )
        if table.ndim == 1:
            message += (
                "\nReshape your data: X.reshape(-1, 1) is one column, and X.reshape(1, -1) one row."
            )
        raise DataError(message)
    if table.shape[1] == 0:
        raise DataError(
            f"X has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required.\n"
            "Pass at least one column."
        )
    dtype = np.float32 if table.dtype == np.float32 else np.float64
    if not is_dask(table):
        return np.require(table, dtype, ["ALIGNED"])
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
        raise DataError(
            "X must be a table of numbers, whose rows all have the same length."
        ) from None
    try:
        # A frame whose columns differ in type may convert to an array of objects.
        return table.astype(np.float64) if table.dtype == object else table
    except (TypeError, ValueError) as error:
        error_class = CellTypeError if isinstance(error, TypeError) else DataError
        raise error_class(f"X must be a table of numbers, with none missing: {error}.") from None


def reorder_columns(
    table: Any, names: ColumnNames | None, fitted_names: ColumnNames | None, argument: str
) -> Any:
    """Returns the table, whose columns are called `names`, with them in the order of the fit.

    Columns are matched by position if either side has no names. That also holds if the names differ
    and one side is only numbered 0, 1, 2 and so on, as in a frame that was made from an array.
    Any other mismatch raises a DataError that names `argument`.
    """
    if names is None or fitted_names is None or names == fitted_names:
        return table
    positions = {name: position for position, name in enumerate(names)}
    if positions.keys() == set(fitted_names) and len(positions) == len(names) == len(fitted_names):
        return table[:, [positions[name] for name in fitted_names]]
    if _are_positions(names) or _are_positions(fitted_names):
        return table
    if missing := [name for name in fitted_names if name not in positions]:
        problem = f"has no column {missing[0]!r}"
    elif unknown := sorted(positions.keys() - fitted_names, key=positions.__getitem__):
        problem = f"has a column {unknown[0]!r} that is not in the fit"
    else:
        problem = "has a column name twice, and its columns are not in the order of the fit"
    raise DataError(f"{argument} {problem}.\nPass the same columns as in the fit, once each.")


def _are_positions(names: ColumnNames) -> bool:
    return names == list(range(len(names)))
