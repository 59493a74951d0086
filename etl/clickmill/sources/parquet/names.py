"""Finds the role of each column of a Parquet file, also where the names only number them."""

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

_NUMBERED = re.compile(r"_*([a-z]*)[_ ]?([0-9]{1,3})", re.IGNORECASE)


class Match(NamedTuple):
    roles: tuple[int, ...]
    """The role of each column of the file."""
    partition_values: dict[int, str]
    """For each role that the file lacks, its value in the partitions above the file."""
    is_numbered: bool


def match_parquet_names(
    arrow_schema: pa.Schema, partitions: Partitions, where: str, schema: Schema
) -> Match:
    """Matches by name, and only if that fails by number."""
    try:
        return Match(*_match(arrow_schema, partitions, {}, where, schema), is_numbered=False)
    except DataError:
        numbered = _names_by_number(
            [*arrow_schema.names, *(key for key, _ in partitions)], where, schema
        )
        if not numbered:
            raise
    return Match(*_match(arrow_schema, partitions, numbered, where, schema), is_numbered=True)


def _match(
    arrow_schema: pa.Schema,
    partitions: Partitions,
    renamed: Mapping[str, str],
    where: str,
    schema: Schema,
) -> tuple[tuple[int, ...], dict[int, str]]:
    keys = tuple((renamed.get(key, key), value) for key, value in partitions)
    names = [renamed.get(name, name) for name in arrow_schema.names]
    try:
        return match_with_partitions(names, keys, where, schema)
    except DataError:
        # An index with an unknown name is no reason to suspect that it is the label.
        indices = {DASK_INDEX, *_pandas_index(arrow_schema)}
        if indices.isdisjoint(names):
            raise
    return match_with_partitions(
        ["index" if n in indices else n for n in names], keys, where, schema
    )


def _pandas_index(arrow_schema: pa.Schema) -> list[str]:
    """Returns the columns that pandas or Dask stored for a frame's index."""
    with suppress(ValueError, LookupError, TypeError):
        levels = json.loads((arrow_schema.metadata or {})[b"pandas"])["index_columns"]
        return [level for level in levels if isinstance(level, str)]
    return []


def _names_by_number(names: Iterable[str], where: str, schema: Schema) -> dict[str, str]:
    """Returns the usual names of columns such as Spark's `_c0` and `_c1`, if there are any."""
    families: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        families[match[1].lower()][int(match[2])] = match[0]
    family = max(families.values(), key=len, default={})
    # So few may be just the features of one kind, with one too many.
    if len(family) <= max(len(schema.dense), len(schema.categorical)) + 1:
        return {}
    fields = schema.fields(labelled=len(family) > len(schema.features))
    if len(family) != len(fields) or max(family) - min(family) >= len(family):
        raise DataError(
            f"{where} has {len(family)} numbered columns from {family[min(family)]} to "
            f"{family[max(family)]}, and it is not clear which is which.\nNumber the label and the "
            f"{len(schema.features)} features without a gap, or give the columns their names."
        )
    return {family[number]: name for number, name in zip(sorted(family), fields, strict=True)}
