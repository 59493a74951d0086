"""Turns the `KEY=VALUE` folders above a file into the columns that the file itself lacks."""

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

_FLAGS = {"false": "0", "true": "1"}
_DECIMAL_HASH = re.compile(r"(-?[0-9]{1,10})(?:\.0)?")
_NO_LABEL_KEYS = {
    *DAY_KEYS,
    *("year", "month", "week", "hour", "hr", "h", "minute"),
    *("id", "batch", "bucket", "chunk", "fold", "part", "partition", "shard"),
}


class Constant(NamedTuple):
    """A column that has one value in all rows of a file."""

    role: int
    key: int | None
    """None stands for a missing cell."""


Constants = tuple[Constant, ...]


def match_with_partitions(
    names: Sequence[str], partitions: Partitions, where: str, schema: Schema
) -> tuple[tuple[int, ...], dict[int, str]]:
    """Returns the role of each of a file's columns, and the partitions' values of other roles.

    Some writers keep a partition's column in the files too. It is then read from there.
    """
    # Such a column is no reason to suspect a label under an unknown name.
    others_in_file = {key for key, value in partitions if _is_other_column(key, value, schema)}
    names = ["id" if name in others_in_file else name for name in names]
    if not any(may_be_column(key, schema) for key, _ in partitions):
        return _usual_roles(tuple(names), schema) or match_file_names(names, where, schema), {}
    own = {name.lower() for name in names}
    others = {key: value for key, value in partitions if key.lower() not in own}
    labels = {key: others.pop(key) for key in list(others) if is_label_name(key, schema)}
    if others and _has_all_features(names, schema):
        others = {}
    roles = match_names([*names, *others], where, schema)
    keys = [key for key, role in zip(others, roles[len(names) :], strict=True) if role >= 0]
    if LABEL_ROLE not in roles:
        keys += [key for key, value in labels.items() if not _is_year(key, value)]
    roles, values = match_file_names([*names, *keys], where, schema), others | labels
    supplied = {role: values[key] for key, role in zip(keys, roles[len(names) :], strict=True)}
    return roles[: len(names)], supplied


def values_by_role(partitions: Partitions, schema: Schema) -> dict[int, str]:
    """Returns the values of the partitions whose role is plain from their key alone."""
    values = {}
    for key, value in partitions:
        if is_label_name(key, schema) and not _is_year(key, value):
            values[LABEL_ROLE] = value
        elif (role := feature_role(key, schema)) is not None:
            values[role] = value
    return values


def may_be_column(key: str, schema: Schema) -> bool:
    """Tells whether a key can name the label or a feature, perhaps by the feature's number."""
    ends_in_number = key.rstrip("_ ")[-1:].isdigit()
    return ends_in_number or is_label_name(key, schema) or feature_role(key, schema) is not None


def constants_of(
    values: Mapping[int, str],
    where: str,
    schema: Schema,
    *,
    has_decimal_hashes: bool = False,
    short_hashes: bool = False,
) -> Constants:
    """Parses the values. A category is written as the file's other categories are."""
    constants = []
    for role, text in sorted(values.items()):
        cell = (_FLAGS.get(text.lower(), text) if role == LABEL_ROLE else text).encode()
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
                f"{where} lies in a partition of the column {problem.column}, and "
                f"{problem.reason}.\nCorrect the folder's name, or move it out of the input."
            )
        elif cells.is_missing(cell):
            key = None
        elif schema.is_categorical(role):
            key = int(cell, 16)
        else:
            key = (cells.integer(cell) or 0) + (0 if role == LABEL_ROLE else DENSE_ZERO_KEY)
        constants.append(Constant(role, key))
    return tuple(constants)


def with_constants(rows: Rows, constants: Constants) -> Rows:
    """Fills these columns in. The rows of both backends have the same three arrays."""
    for role, key in constants:
        if role == LABEL_ROLE:
            rows.labels[:] = np.uint8(key or 0)
            rows = replace(rows, labelled=True)
        else:
            rows.keys[role], rows.missing[role] = np.uint32(key or 0), key is None
    return rows


def refuse_unknown_label(partitions: Iterable[Partitions], where: str, schema: Schema) -> None:
    """Refuses a day without labels that is partitioned by what may be its label."""
    values: dict[str, set[str]] = defaultdict(set)
    for key, value in (pair for of_file in partitions for pair in of_file):
        values[key].add(_as_label(value))
    for key in values:
        if values[key] == {"0", "1"} and key.lower() not in _NO_LABEL_KEYS:
            raise DataError(
                f"{where} has no label, but partitions {key}=0 and {key}=1 that might be one.\n"
                f"Rename them to {schema.label}=0 and {schema.label}=1, or to id=0 and id=1 if "
                "they are none."
            )


def _as_label(value: str) -> str:
    return _FLAGS.get(value.lower(), value).removesuffix(".0")


def _is_other_column(key: str, value: str, schema: Schema) -> bool:
    """Tells whether a partition is sure to be neither a feature nor the label."""
    may_be_label = _as_label(value) in ("0", "1") and key.lower() not in _NO_LABEL_KEYS
    return not may_be_label and not may_be_column(key, schema)


@lru_cache(maxsize=8)
def _usual_roles(names: tuple[str, ...], schema: Schema) -> tuple[int, ...]:
    """Matches the names once for all parts of a day. It returns no roles if that fails."""
    try:
        return match_file_names(names, "", schema)
    except DataError:
        return ()


def _is_year(key: str, value: str) -> bool:
    """`y` is a name for the label, but not in y=2015/m=02/d=15."""
    return key.lower() == "y" and re.fullmatch(r"[0-9]{2}|[0-9]{4}", value) is not None


def _has_all_features(names: Sequence[str], schema: Schema) -> bool:
    try:
        match_names(names, "", schema)
    except DataError:
        return False
    return True
