"""Chooses the type in which SQL sees each raw column, from a sample of the log.

Text files have no types, and a type that changed from one file to the next would change what an
expression means. So the types are chosen once, and are stored with the schema.
"""

import itertools
import re
from collections.abc import Mapping

import msgspec
import numpy as np
import pyarrow as pa

from clickmill.errors import UsageError
from clickmill.log_schema import (
    CATEGORY,
    ID,
    NUMERIC,
    TIME,
    WEIGHT,
    LogColumn,
    LogSchema,
    RawType,
    SqlType,
)
from clickmill.sources.logs import sql, times
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.categories import is_list
from clickmill.sources.logs.rows import RowSource
from clickmill.sources.logs.value_kinds import INTEGER, PADDED_NUMBER, SampledValues

MIN_SHARE = 0.9
"""A column takes a type that this share of its cells fit. The other cells are then bad."""
MAX_CHANGED_TYPES = 3
"""If an expression does not accept the likeliest types, up to this many of them are changed."""
MAX_FLOAT_DIGITS = 12
TRIAL_ROWS = 2000

_NUMBER_TYPES = "integer", "big-integer", "float"
_ORDERING = re.compile(r"<(?!>)|(?<!<)>|between|least|greatest|sort|list_m", re.IGNORECASE)
"""An expression that matches this may compare sizes, which would go wrong for text."""

Types = Mapping[str, SqlType]


def choose_sql_types(sample: RowSource, source: str) -> tuple[RawType, ...]:
    """Returns the types of all raw columns that SQL reads, including those that the schema sets.

    It raises a UsageError if an expression cannot be run with any likely types.
    """
    schema = sample.schema
    reads = [*schema.where_reads, *(name for column in schema.columns for name in column.reads)]
    given = dict(schema.types)
    definitions = {column.name: column for column in schema.columns if not column.sql}
    types: dict[str, SqlType] = {
        name: given.get(name) or _likeliest_type(sample, name, definitions.get(name))
        for name in dict.fromkeys(reads)
        if name in sample.columns
    }
    free = [name for name in types if name not in given]
    trial = sample.take(np.arange(min(sample.row_count, TRIAL_ROWS)))
    for count, (name, _, reads_of_one) in enumerate(_expressions(schema), 1):
        changeable = [column for column in reads_of_one if column in free]
        types = _accepted_types(trial, types, changeable, count, f"{source}, {name}")

    for name in free:
        definition = definitions.get(name)
        may_be_measured = not definition or definition.role not in (CATEGORY, ID)
        as_text: dict[str, SqlType] = {**types, name: "text"}
        # A code may have only digits in its first rows, and letters or leading zeros later.
        if _is_code(sample, name, types[name], definition) and _results(trial, as_text):
            types = as_text
        # A measurement may have only whole numbers in its first rows, and fractions later.
        elif types[name] == "integer" and may_be_measured and _has_short_numbers(sample, name):
            as_float: dict[str, SqlType] = {**types, name: "float"}
            if _results(trial, as_float) == _results(trial, types):
                types = as_float
    return tuple(itertools.starmap(RawType, types.items()))


def with_types(source: RowSource, types: Types) -> RowSource:
    """Returns the same rows under a schema that has these types."""
    raw_types = tuple(itertools.starmap(RawType, types.items()))
    schema = msgspec.structs.replace(source.schema, types=raw_types)
    return RowSource(source.columns, source.row_count, schema, BadRows(source.row_count))


def _expressions(schema: LogSchema) -> list[tuple[str, str, tuple[str, ...]]]:
    """Returns the name, the SQL and the columns of each expression, in the order of their use."""
    derived = [(column.name, column.sql, column.reads) for column in schema.columns if column.sql]
    return [("where", schema.where, schema.where_reads), *derived] if schema.where else derived


def _likeliest_type(sample: RowSource, name: str, definition: LogColumn | None) -> SqlType:
    role = definition.role if definition else None
    if is_list(sample.columns[name].type) or (definition and definition.list):
        return "list"
    if role == TIME:
        return "time"
    values = SampledValues(sample.cells(name), sample.settings(name))
    is_measured = role in (NUMERIC, WEIGHT) or bool(definition and definition.above is not None)
    if not values.row_count:
        return "float" if is_measured else "text"
    if values.is_boolean and not is_measured:
        return "boolean"
    min_share = 1 if role in (CATEGORY, ID) else MIN_SHARE
    is_padded = values.share_matching(PADDED_NUMBER) > 0 and not is_measured
    number_share = values.number_share
    if (number_share >= min_share or is_measured) and not is_padded:
        if values.share_matching(INTEGER) == number_share:
            return "integer"
        return "big-integer" if values.is_whole and not is_measured else "float"
    return "time" if role is None and values.time_share(times.ISO) >= min_share else "text"


def _is_code(sample: RowSource, name: str, sql_type: SqlType, definition: LogColumn | None) -> bool:
    """Returns whether a column of numbers is only a category or an id, and is never ordered."""
    schema = sample.schema
    readers = [column for column in schema.columns if name in column.reads]
    roles = {definition.role} if definition else {column.role for column in readers}
    is_ordered = any(
        _ORDERING.search(text) for _, text, reads in _expressions(schema) if name in reads
    )
    if sql_type not in _NUMBER_TYPES or is_ordered or not roles or roles - {CATEGORY, ID}:
        return False
    if not definition and name in schema.where_reads:
        return False
    values = SampledValues(sample.cells(name), sample.settings(name))
    return not values.share_matching("[.,][0-9]*[1-9]")


def _other_type(trial: RowSource, name: str, sql_type: SqlType) -> SqlType:
    """Returns the type to try if an expression does not accept this one."""
    if sql_type != "text":
        return "text"
    return "float" if _has_short_numbers(trial, name) else "big-integer"


def _has_short_numbers(sample: RowSource, name: str) -> bool:
    values = SampledValues(sample.cells(name), sample.settings(name))
    return not values.share_matching(f"[0-9]{{{MAX_FLOAT_DIGITS + 1}}}")


def _accepted_types(
    trial: RowSource, types: Types, changeable: list[str], count: int, location: str
) -> dict[str, SqlType]:
    """Returns the types nearest to these that the first `count` expressions accept."""
    no_rows = trial.take(pa.array([], pa.int64()).to_numpy())
    reasons = []
    for change_count in range(min(MAX_CHANGED_TYPES, len(changeable)) + 1):
        for names in itertools.combinations(changeable, change_count):
            changed: dict[str, SqlType] = {**types}
            for name in names:
                changed[name] = _other_type(trial, name, types[name])
            if any(_is_text_for_sure(trial, name) for name in names if types[name] == "text"):
                continue
            try:
                _run(with_types(no_rows, changed), count)
                return changed
            except sql.SqlError as error:
                reasons.append(str(error))
    shown = ", ".join(f"{name} is {types[name]}" for name in changeable)
    hint = f" Here, {shown}. The table [types] can set that." if shown else ""
    raise UsageError(f"{location}: the SQL cannot be run: {reasons[0]}.\nCorrect it.{hint}")


def _is_text_for_sure(sample: RowSource, name: str) -> bool:
    values = SampledValues(sample.cells(name), sample.settings(name))
    return values.row_count > 0 and values.number_share < MIN_SHARE


def _run(source: RowSource, count: int | None = None) -> list[pa.Array]:
    """Returns the results of the first `count` expressions, or raises an SqlError."""
    results: list[pa.Array] = []
    for name, expression, reads in _expressions(source.schema)[:count]:
        values = sql.select(expression, source.sql_table(reads))
        if pa.types.is_interval(values.type):
            raise sql.SqlError("it gives an interval, whose seconds epoch(...) would give")
        if source.schema.where and not results:
            if not pa.types.is_boolean(values.type):
                raise sql.SqlError("it must be a condition, such as price > 0")
        else:
            source.add_derived(name, values)
        results.append(values)
    return results


def _results(trial: RowSource, types: Types) -> str | None:
    """Returns a form of all results in which 7 equals 7.0, or None if an expression fails."""
    try:
        results = _run(with_types(trial, types))
    except sql.SqlError:
        return None
    return str(
        [
            values.cast(pa.float64(), safe=False).to_pylist()
            if pa.types.is_integer(values.type) or pa.types.is_decimal(values.type)
            else values.to_pylist()
            for values in results
        ]
    )
