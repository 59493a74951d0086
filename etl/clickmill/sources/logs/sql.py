"""Runs a schema's SQL expressions with DuckDB, which is given no access to files or the network.

An expression must depend on nothing but its own row. Otherwise its result would change with the
division into parts, and a server could not repeat it.
"""

import json
import threading
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from clickmill.errors import UsageError
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.cells import as_mask, plain_array
from clickmill.sources.problems import Problem

if TYPE_CHECKING:
    import duckdb

_CONFIG: dict[str, Any] = {
    "threads": 1,
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_REFUSED_NODES = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "a * or COLUMNS",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
}
_CLOCKS = {"current_time", "current_timestamp", "localtime", "localtimestamp", "ago"}
"""These read the clock, and DuckDB does not list them among its scalar functions."""

_thread_state = threading.local()


class SqlError(Exception):
    """An expression cannot be run on its columns. The message is DuckDB's reason."""


class _Stream:
    """A table as a plain stream. For the table itself, DuckDB would import pandas to scan it."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__(requested_schema)


def connection() -> "duckdb.DuckDBPyConnection":
    """Returns this thread's database, whose settings cannot be changed."""
    if not hasattr(_thread_state, "connection"):
        import duckdb

        database = duckdb.connect(config=_CONFIG)
        database.execute(
            "SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET enable_progress_bar = false; "
            "SET arrow_large_buffer_size = true; SET enable_external_access = false; "
            "SET lock_configuration = true"
        )
        _thread_state.connection = database
    result: duckdb.DuckDBPyConnection = _thread_state.connection
    return result


def select(expression: str, table: pa.Table) -> pa.Array:
    """Returns the expression's value for each row, or raises an SqlError."""
    import duckdb

    try:
        relation = connection().from_arrow(_Stream(table)).select(duckdb.SQLExpression(expression))
        values = plain_array(relation.to_arrow_table().column(0))
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except duckdb.Error as error:
        raise SqlError(_reason(error)) from None
    if len(values) != len(table):
        raise SqlError("it must give one value for each row")
    return values


def evaluate(name: str, expression: str, table: pa.Table, bad_rows: BadRows) -> pa.Array:
    """Returns the expression's value for each row. A row on which it fails is bad, and null."""
    try:
        return select(expression, table)
    except SqlError:
        pass  # The rows that fail are found below.
    try:
        has_failed = as_mask(select(f"TRY(({expression}\n) IS NULL) IS NULL", table))
        values = select(f"TRY({expression}\n)", table)
    except SqlError as error:
        raise UsageError(f"The SQL of {name} cannot be run: {error}.\nCorrect it.") from None

    def explain(row: int) -> Problem:
        reason = "its SQL fails"
        try:
            select(expression, table.slice(row, 1))
        except SqlError as error:
            reason += f" ({error})"
        return Problem(name, reason, "Correct the row, or use TRY_CAST or TRY in the expression.")

    bad_rows.report(np.flatnonzero(has_failed), explain)
    return values


def referenced_names(expression: str) -> list[str]:
    """Returns the names that an expression may use as columns.

    It raises an SqlError unless the text is one expression whose value depends only on its row.
    """
    query = connection().execute("SELECT json_serialize_sql(?::VARCHAR)", [f"SELECT {expression}"])
    [(serialized,)] = query.fetchall()
    parsed = json.loads(serialized)
    if parsed["error"]:
        raise SqlError(parsed["error_message"].rstrip("."))
    node = parsed["statements"][0]["node"] if len(parsed["statements"]) == 1 else {}
    clauses = "where_clause", "having", "qualify", "modifiers", "group_expressions", "sample"
    is_bare = len(node.get("select_list", ())) == 1 and node["from_table"]["type"] == "EMPTY"
    if not is_bare or any(node.get(clause) for clause in clauses):
        raise SqlError("it must be a single expression, such as price / quantity")

    names = []
    for child in _walk(node["select_list"]):
        kind = child.get("class")
        function = child["function_name"].lower() if kind == "FUNCTION" else None
        if kind == "COLUMN_REF":
            names.append(".".join(child["column_names"]))
            if names[-1].lower().startswith(("current_", "localtime")):  # These need no brackets.
                function = names[-1].lower()
        if kind in _REFUSED_NODES:
            raise SqlError(f"it has {_REFUSED_NODES[kind]}, and may use only its own row")
        arguments = child.get("children") or child.get("arguments") or []
        is_age_today = function == "age" and len(arguments) < 2
        is_refused = function and (function.startswith("pg_") or function in _refused_functions())
        if is_age_today or is_refused:
            raise SqlError(f"the result of {function} does not depend on the row alone")
    return list(dict.fromkeys(names))


def quote_text(text: str) -> str:
    """Returns the text as an SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


@cache
def _refused_functions() -> frozenset[str]:
    """Returns the functions that aggregate rows, or that give different results for one row."""
    query = """SELECT function_name FROM duckdb_functions()
        WHERE function_type IN ('scalar', 'aggregate') GROUP BY function_name
        HAVING NOT bool_or(function_type = 'scalar' AND stability = 'CONSISTENT')"""
    names = {name for (name,) in connection().execute(query).fetchall()}
    return frozenset(names | _CLOCKS | {"unnest"})


def _walk(node: Any) -> Iterator[dict[str, Any]]:
    """Yields every object in a tree of JSON values."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _walk(child)


def _reason(error: Exception) -> str:
    return str(error).strip().splitlines()[0].rstrip(".")
