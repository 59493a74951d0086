"""Turns the `KEY=VALUE` folders above a file into columns that the file itself lacks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, KEY_SPACE
from clickmill.backends.steps import Rows
from clickmill.errors import DataError
from clickmill.schema import LABEL_ROLE, Schema
from clickmill.sources.column_names import (
    feature_role,
    is_label_name,
    match_file_names,
    match_names,
)
from clickmill.sources.discovery.partitions import DAY_KEYS, Partitions
from clickmill.sources.problems import cell_problem
from clickmill.sources.text import cells

_LABEL_BY_BOOLEAN = {"false": "0", "true": "1"}
_DECIMAL_HASH = re.compile(r"(-?[0-9]{1,10})(?:\.0)?")
_NON_LABEL_KEYS = {
    *DAY_KEYS,
    *("year", "month", "week", "hour", "hr", "h", "minute"),
    *("id", "batch", "bucket", "chunk", "fold", "part", "partition", "shard"),
}
"""The partition keys that are not suspected of being the label, even with the values 0 and 1."""


class Constant(NamedTuple):
    """A column that has one value in all rows of a file. Its JSON goes into a fingerprint."""

    role: int
    key: int | None
    """The value as a block stores it, or None for a missing value."""


Constants = tuple[Constant, ...]


def match_with_partitions(
    names: Sequence[str], partitions: Partitions, location: str, schema: Schema
) -> tuple[tuple[int, ...], dict[int, str]]:
    """Returns the role of each of a file's columns, and the partitions' values of other roles.

    Some writers keep a partition's column in the files too. It is then read from there.
    """
    # The column of an unrelated partition is renamed, so that it is not suspected to be the label.
    unrelated_keys = {key for key, value in partitions if _is_unrelated(key, value, schema)}
    names = ["id" if name in unrelated_keys else name for name in names]
    if not any(may_be_column(key, schema) for key, _ in partitions):
        roles = _cached_roles(tuple(names), schema)
        if roles is None:  # Matching again raises the error, with this file's name in it.
            roles = match_file_names(names, location, schema)
        return roles, {}
    names_in_file = {name.lower() for name in names}
    values = {key: value for key, value in partitions if key.lower() not in names_in_file}
    label_keys = [key for key in values if is_label_name(key, schema)]
    other_keys = [key for key in values if key not in label_keys]
    if other_keys and _has_all_features(names, schema):
        other_keys = []
    # The first match finds the keys that are features. The second includes only the keys in use.
    roles = match_names([*names, *other_keys], location, schema)
    key_roles = zip(other_keys, roles[len(names) :], strict=True)
    used_keys = [key for key, role in key_roles if role > LABEL_ROLE]
    if LABEL_ROLE not in roles:
        used_keys += [key for key in label_keys if not _is_year(key, values[key])]
    roles = match_file_names([*names, *used_keys], location, schema)
    key_roles = zip(used_keys, roles[len(names) :], strict=True)
    return roles[: len(names)], {role: values[key] for key, role in key_roles}


def values_by_role(partitions: Partitions, schema: Schema) -> dict[int, str]:
    """Returns the values of the partitions whose key is the name of the label or a feature."""
    values = {}
    for key, value in partitions:
        if is_label_name(key, schema) and not _is_year(key, value):
            values[LABEL_ROLE] = value
        elif (role := feature_role(key, schema)) is not None:
            values[role] = value
    return values


def may_be_column(key: str, schema: Schema) -> bool:
    """Returns whether a key can name the label or a feature, perhaps by the feature's number."""
    if schema.log:
        return key.strip().casefold() in (name.strip().casefold() for name in schema.log.inputs)
    ends_in_number = key.rstrip("_ ")[-1:].isdigit()
    return ends_in_number or is_label_name(key, schema) or feature_role(key, schema) is not None


def parse_constants(
    values: Mapping[int, str],
    location: str,
    schema: Schema,
    *,
    has_decimal_hashes: bool = False,
    short_hashes: bool = False,
) -> Constants:
    """Parses each role's partition value, and raises a DataError if one is invalid.

    A hash is expected in the same notation as those in the file. So it may be a decimal number with
    `has_decimal_hashes`, and may lack its leading zeros with `short_hashes`.
    """
    constants = []
    for role, text in sorted(values.items()):
        if role == LABEL_ROLE:
            text = _LABEL_BY_BOOLEAN.get(text.lower(), text)
        cell = text.encode()
        decimal = _DECIMAL_HASH.fullmatch(text) if has_decimal_hashes else None
        key: int | None
        if (
            schema.is_categorical(role)
            and decimal
            and -DENSE_ZERO_KEY <= int(decimal[1]) < KEY_SPACE
        ):
            key = int(decimal[1]) % KEY_SPACE
        elif not cells.is_valid(role, cell, schema, short_hashes=short_hashes):
            problem = cell_problem(role, cell, schema)
            raise DataError(
                f"{location} is in a partition of the column {problem.column}, and "
                f"{problem.reason}.\nCorrect the folder's name, or move it out of the input."
            )
        elif cells.is_missing(cell):
            key = None
        elif schema.is_categorical(role):
            key = int(cell, 16)
        else:
            key = cells.parse_integer(cell)
            assert key is not None
            if role != LABEL_ROLE:
                key += DENSE_ZERO_KEY
        constants.append(Constant(role, key))
    return tuple(constants)


def fill_constants(rows: Rows, constants: Constants) -> Rows:
    """Writes the constants into a block of either backend, since both have the same arrays."""
    for role, key in constants:
        if role == LABEL_ROLE:
            rows.labels[:] = np.uint8(key or 0)
            rows = replace(rows, labelled=True)
        else:
            rows.keys[role] = np.uint32(key or 0)
            rows.missing[role] = key is None
    return rows


def refuse_unknown_label(partitions: Iterable[Partitions], location: str, schema: Schema) -> None:
    """Raises a DataError if a day without labels has a partition key with the values 0 and 1.

    That key may be the label under an unknown name. `partitions` has those of each file.
    """
    values: dict[str, set[str]] = defaultdict(set)
    for file_partitions in partitions:
        for key, value in file_partitions:
            values[key].add(_as_label(value))
    for key in values:
        if values[key] == {"0", "1"} and key.lower() not in _NON_LABEL_KEYS:
            raise DataError(
                f"{location} has no label, but partitions {key}=0 and {key}=1 that might be one.\n"
                f"Rename them to {schema.label}=0 and {schema.label}=1, or to id=0 and id=1 if "
                "they are not labels."
            )


def _as_label(value: str) -> str:
    """Turns other spellings of a label, such as "true" or "1.0", into "0" or "1"."""
    return _LABEL_BY_BOOLEAN.get(value.lower(), value).removesuffix(".0")


def _is_unrelated(key: str, value: str, schema: Schema) -> bool:
    """Returns whether a partition is sure to be neither a feature nor the label."""
    may_be_label = _as_label(value) in ("0", "1") and key.lower() not in _NON_LABEL_KEYS
    return not may_be_label and not may_be_column(key, schema)


@lru_cache(maxsize=8)
def _cached_roles(names: tuple[str, ...], schema: Schema) -> tuple[int, ...] | None:
    """Matches the names once for all part files of a day, and returns None if that fails."""
    try:
        return match_file_names(names, "", schema)
    except DataError:
        return None


def _is_year(key: str, value: str) -> bool:
    """Returns whether the key `y` stands for the year, as in y=2015/m=02, and not for the label."""
    return key.lower() == "y" and re.fullmatch(r"[0-9]{2}|[0-9]{4}", value) is not None


def _has_all_features(names: Sequence[str], schema: Schema) -> bool:
    try:
        match_names(names, "", schema)
    except DataError:
        return False
    return True
