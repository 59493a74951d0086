"""Finds the role of each column of a Parquet file, even if its names only number the columns."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources.discovery.partitions import Partitions
from clickmill.sources.parquet.partition_columns import match_with_partitions

DASK_INDEX = "__null_dask_index__"
"""The name under which Dask stores an unnamed index."""

_NUMBERED = re.compile(r"_*([a-z]*)[_ ]?([0-9]{1,3})", re.IGNORECASE)


class ColumnMatch(NamedTuple):
    """The result of matching a file's columns to the schema."""

    roles: tuple[int, ...]
    """The role of each column of the file."""
    partition_values: dict[int, str]
    """For each role that the file lacks, its value in the partition folders above the file."""
    is_numbered: bool
    """Whether the columns were matched by their numbers, because their names are unknown."""


def match_parquet_names(
    arrow_schema: pa.Schema, partitions: Partitions, file_name: str, schema: Schema
) -> ColumnMatch:
    """Matches the columns by name, or else by number. It raises a DataError if both fail."""
    try:
        return ColumnMatch(
            *_match(arrow_schema, partitions, {}, file_name, schema), is_numbered=False
        )
    except DataError:
        numbered = _names_by_number(
            [*arrow_schema.names, *(key for key, _ in partitions)], file_name, schema
        )
        if not numbered:
            raise
    return ColumnMatch(
        *_match(arrow_schema, partitions, numbered, file_name, schema), is_numbered=True
    )


def _match(
    arrow_schema: pa.Schema,
    partitions: Partitions,
    renamed: Mapping[str, str],
    file_name: str,
    schema: Schema,
) -> tuple[tuple[int, ...], dict[int, str]]:
    """Matches by name, after renaming the columns and partition keys that are in `renamed`."""
    partitions = tuple((renamed.get(key, key), value) for key, value in partitions)
    names = [renamed.get(name, name) for name in arrow_schema.names]
    try:
        return match_with_partitions(names, partitions, file_name, schema)
    except DataError:
        # A dataframe's index may have any name, and must not be suspected of being the label.
        index_names = {DASK_INDEX, *_pandas_index(arrow_schema)}
        if index_names.isdisjoint(names):
            raise
    names = ["index" if name in index_names else name for name in names]
    return match_with_partitions(names, partitions, file_name, schema)


def _pandas_index(arrow_schema: pa.Schema) -> list[str]:
    """Returns the columns that pandas or Dask stored for a frame's index."""
    with suppress(ValueError, LookupError, TypeError):
        levels = json.loads((arrow_schema.metadata or {})[b"pandas"])["index_columns"]
        return [level for level in levels if isinstance(level, str)]
    return []


def _names_by_number(names: Iterable[str], file_name: str, schema: Schema) -> dict[str, str]:
    """Maps numbered names, such as Spark's `_c0` and `_c1`, to the schema's, if there are any."""
    groups_by_prefix: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        groups_by_prefix[match[1].lower()][int(match[2])] = match[0]
    # The largest group of names with one prefix is taken for the label and the features.
    group = max(groups_by_prefix.values(), key=len, default={})
    # A group this small may be only the dense or the categorical columns, with one to spare.
    if len(group) <= max(len(schema.dense), len(schema.categorical)) + 1:
        return {}
    fields = schema.fields(labelled=len(group) > len(schema.features))
    if len(group) != len(fields) or max(group) - min(group) >= len(group):
        raise DataError(
            f"{file_name} has {len(group)} numbered columns from {group[min(group)]} to "
            f"{group[max(group)]}, and it is not clear which is which.\n"
            "Number the label and the "
            f"{len(schema.features)} features without a gap, or give the columns their names."
        )
    return {group[number]: name for number, name in zip(sorted(group), fields, strict=True)}
