"""Matches the column names of a header line or a Parquet file to the schema.

The result is a role for each name: the index of a feature, LABEL_ROLE or IGNORED_ROLE.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from clickmill.errors import DataError
from clickmill.schema import IGNORED_ROLE, LABEL_ROLE, Schema

MIN_LABEL_ROWS = 8
"""The number of rows needed before an unnamed first column of 0 and 1 is taken for a label.

Eight real I1 values are all 0 or 1 about once in 5,000 files.
"""

# These patterns match normalized names, which are in lower case and have no punctuation.
_LABEL_NAME = re.compile(r"labels?|clicks?|clicked|isclick|target|y")
_INDEX_NAME = re.compile(r"|id|rowid|row|index|unnamed\d+|indexlevel\d+|level0|day|date")
_NUMBERED_FEATURE = r"(?:{})(?:feature|feat|col|column)?(\d{{1,3}})"
_NUMBERED_DENSE = re.compile(_NUMBERED_FEATURE.format("i|int|integer|dense|num|numeric|numerical"))
_NUMBERED_CATEGORICAL = re.compile(_NUMBERED_FEATURE.format("c|cat|category|categorical|sparse"))


def match_names(names: Sequence[str], location: str, schema: Schema) -> tuple[int, ...]:
    """Returns the role of each name. Only the label may be absent, and unknown names are ignored.

    Case and punctuation do not matter. Columns that the schema merely numbers, as I1, I2 and so
    on, also match the other usual spellings, such as dense_0 or int_1. `location` names the file in
    error messages.
    """
    roles = [LABEL_ROLE if is_label_name(name, schema) else IGNORED_ROLE for name in names]
    for pattern, columns in (
        (_NUMBERED_DENSE, schema.dense),
        (_NUMBERED_CATEGORICAL, schema.categorical),
    ):
        if _are_numbered(columns, pattern):
            roles_by_field = _match_by_number(names, columns, pattern, location, schema)
        else:
            roles_by_field = _match_by_name(names, columns, schema)
        for field, role in roles_by_field.items():
            roles[field] = role
    _check_each_role_once(names, roles, location, schema)
    return tuple(roles)


def match_file_names(names: Sequence[str], location: str, schema: Schema) -> tuple[int, ...]:
    """Returns what `match_names` does, but refuses a file whose label may have an unknown name."""
    roles = match_names(names, location, schema)
    if LABEL_ROLE in roles:
        return roles
    for name, role in zip(names, roles, strict=True):
        if role == IGNORED_ROLE and not _is_index_name(name):
            raise DataError(
                f"{location} has no label, but a column {name!r} that might be one.\n"
                f"Rename that column to {schema.label}, or to id if it is not the label."
            )
    return roles


def are_field_numbers(names: Sequence[str], schema: Schema) -> bool:
    """Returns whether the names only number the fields, like the defaults of pandas and Spark."""
    normalized = [_normalize(name) for name in names if not _is_index_name(name)]
    if normalized and is_label_name(normalized[0], schema):
        del normalized[0]
    if not normalized or len(normalized) < len(schema.features):
        return False
    first = re.fullmatch(r"([a-z]*)(\d{1,3})", normalized[0])
    if not first:
        return False
    prefix = first[1]
    first_number = int(first[2])
    return normalized == [f"{prefix}{first_number + step}" for step in range(len(normalized))]


def names_for_field_numbers(names: Sequence[str], schema: Schema) -> list[str]:
    """Replaces the numbers in a header with the features' names, or returns [] if that is unsafe.

    It is safe if there are fields before the features, and each is named as an index or a label.
    """
    leading = names[: -len(schema.features)]
    numbered = names[-len(schema.features) :]
    are_known = all(_is_index_name(name) or is_label_name(name, schema) for name in leading)
    if not leading or not are_known or any(map(_is_index_name, numbered)):
        return []
    return [*leading, *schema.features]


def is_label_name(name: str, schema: Schema) -> bool:
    """Returns whether the name stands for the label.

    If the schema's label has one of the usual names, such as "click", then all of those match.
    """
    normalized = _normalize(name)
    label = _normalize(schema.label)
    if _LABEL_NAME.fullmatch(normalized) and _LABEL_NAME.fullmatch(label):
        return normalized not in _roles_by_normalized_name(schema)
    return normalized == label


def feature_role(name: str, schema: Schema) -> int | None:
    """Returns the role of the feature with exactly this name or published name, in any case."""
    return _roles_by_lower_name(schema).get(name.lower())


def _match_by_name(
    names: Sequence[str], columns: tuple[str, ...], schema: Schema
) -> dict[int, int]:
    """Returns the role of each field that is named as one of `columns`, by the field's index."""
    roles = {}
    for field, name in enumerate(names):
        role = _roles_by_normalized_name(schema).get(_normalize(name))
        if role is not None and schema.features[role] in columns:
            roles[field] = role
    return roles


def _match_by_number(
    names: Sequence[str],
    columns: tuple[str, ...],
    pattern: re.Pattern[str],
    location: str,
    schema: Schema,
) -> dict[int, int]:
    """Returns the role of each field whose name fits the pattern, by the field's index."""
    matches = [pattern.fullmatch(_normalize(name)) for name in names]
    numbers = {field: int(match[1]) for field, match in enumerate(matches) if match}
    first_number = _first_number(set(numbers.values()), len(columns))
    roles = {}
    for field, number in numbers.items():
        if not 0 <= number - first_number < len(columns):
            problem = f"a column {names[field]}, but only {len(columns)} of that type are expected"
            raise _columns_error(location, problem, schema)
        roles[field] = schema.features.index(columns[number - first_number])
    return roles


def _check_each_role_once(
    names: Sequence[str], roles: Sequence[int], location: str, schema: Schema
) -> None:
    for role in range(LABEL_ROLE, len(schema.features)):
        matches = [name for name, matched in zip(names, roles, strict=True) if matched == role]
        if len(matches) > 1:
            problem = f"both {matches[0]} and {matches[1]} for {schema.role_name(role)}"
            raise _columns_error(location, problem, schema)
        if not matches and role != LABEL_ROLE:
            expected = schema.features[role]
            if schema.published_names:
                expected += f" or {schema.published_names[role]}"
            raise _columns_error(location, f"no column {expected}", schema)


@lru_cache(maxsize=8)
def _roles_by_lower_name(schema: Schema) -> dict[str, int]:
    names = (*enumerate(schema.features), *enumerate(schema.published_names))
    return {name.lower(): role for role, name in names}


@lru_cache(maxsize=8)
def _roles_by_normalized_name(schema: Schema) -> dict[str, int]:
    return {_normalize(name): role for name, role in _roles_by_lower_name(schema).items()}


@lru_cache(maxsize=8)
def _are_numbered(columns: tuple[str, ...], pattern: re.Pattern[str]) -> bool:
    """Returns whether the names fit the pattern, with the numbers 1, 2 and so on."""
    matches = (pattern.fullmatch(_normalize(name)) for name in columns)
    return all(match and int(match[1]) == number for number, match in enumerate(matches, 1))


def _normalize(name: str) -> str:
    """Returns the name in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name.lower())


def _is_index_name(name: str) -> bool:
    """Returns whether the name is empty, or is that of a row index, an id or a date."""
    return _INDEX_NAME.fullmatch(_normalize(name)) is not None


def _first_number(numbers: set[int], column_count: int) -> int:
    """Returns the first column's number: 0, 1, or the one after those of the other column type."""
    if len(numbers) == column_count == max(numbers) - min(numbers) + 1:
        return min(numbers)
    return 0 if 0 in numbers else 1


def _columns_error(location: str, problem: str, schema: Schema) -> DataError:
    return DataError(
        f"{location} has {problem}.\nUse raw click logs that have each of the columns "
        f"{schema.describe_features()} once."
    )
