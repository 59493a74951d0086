"""Knows the usual names of the columns, in a header line or a Parquet schema."""

import re
from collections.abc import Sequence
from functools import lru_cache

from clickmill.errors import DataError
from clickmill.schema import IGNORED_ROLE, LABEL_ROLE, Schema

_LABEL = re.compile(r"labels?|clicks?|clicked|isclick|target|y")
_ROW_NAME = re.compile(r"|id|rowid|row|index|unnamed\d+|indexlevel\d+|level0|day|date")
_FEATURE = r"(?:{})(?:feature|feat|col|column)?(\d{{1,3}})"
_NUMBERED_DENSE = re.compile(_FEATURE.format("i|int|integer|dense|num|numeric|numerical"))
_NUMBERED_CATEGORICAL = re.compile(_FEATURE.format("c|cat|category|categorical|sparse"))


def match_names(names: Sequence[str], where: str, schema: Schema) -> tuple[int, ...]:
    """Returns the role of each name. Only the label may be absent, and unknown names are ignored.

    Case and punctuation do not matter. Columns that the schema merely numbers, as I1, I2 and so
    on, also go by the other usual spellings of their kind, such as dense_0 or int_1.
    """
    plain = list(map(_plain, names))
    roles = [LABEL_ROLE if is_label_name(name, schema) else IGNORED_ROLE for name in names]
    for pattern, columns in (
        (_NUMBERED_DENSE, schema.dense),
        (_NUMBERED_CATEGORICAL, schema.categorical),
    ):
        if not _are_numbered(columns, pattern):
            for field, name in enumerate(plain):
                role = _roles_by_plain_name(schema).get(name)
                if role is not None and schema.features[role] in columns:
                    roles[field] = role
            continue
        matches = enumerate(map(pattern.fullmatch, plain))
        numbers = {field: int(match[1]) for field, match in matches if match}
        first = _first_number(set(numbers.values()), len(columns))
        for field, number in numbers.items():
            if not 0 <= number - first < len(columns):
                raise _error(
                    where, f"a column {names[field]}, but only {len(columns)} of its kind", schema
                )
            roles[field] = schema.features.index(columns[number - first])
    for role in range(LABEL_ROLE, len(schema.features)):
        found = [name for name, each in zip(names, roles, strict=True) if each == role]
        if len(found) > 1:
            raise _error(
                where, f"both {found[0]} and {found[1]} for {schema.role_name(role)}", schema
            )
        if not found and role != LABEL_ROLE:
            spellings = schema.features[role]
            if schema.published_names:
                spellings += f" or {schema.published_names[role]}"
            raise _error(where, f"no column {spellings}", schema)
    return tuple(roles)


def match_file_names(names: Sequence[str], where: str, schema: Schema) -> tuple[int, ...]:
    """The same, but a label under an unknown name must not be lost without a word."""
    roles = match_names(names, where, schema)
    if LABEL_ROLE in roles:
        return roles
    for name, role in zip(names, roles, strict=True):
        if role == IGNORED_ROLE and not _is_row_name(name):
            raise DataError(
                f"{where} has no label, but a column {name!r} that might be one.\n"
                f"Rename that column to {schema.label}, or to id if it is none."
            )
    return roles


def only_count_fields(names: Sequence[str], schema: Schema) -> bool:
    """Whether the names just number the fields, as those that pandas and Spark make up do."""
    plain = [_plain(name) for name in names if not _is_row_name(name)]
    if plain and is_label_name(plain[0], schema):
        del plain[0]
    start = re.fullmatch(r"([a-z]*)(\d{1,3})", plain[0]) if plain else None
    if not start or len(plain) < len(schema.features):
        return False
    return plain == [f"{start[1]}{int(start[2]) + step}" for step in range(len(plain))]


def names_for_numbers(names: Sequence[str], schema: Schema) -> list[str]:
    """Returns the usual names for a header that numbers the features, or none if it is unclear.

    It is clear where all the fields before the numbered ones are named as an index or a label.
    """
    before, numbered = names[: -len(schema.features)], names[-len(schema.features) :]
    is_named = all(_is_row_name(name) or is_label_name(name, schema) for name in before)
    if not before or not is_named or any(map(_is_row_name, numbered)):
        return []
    return [*before, *schema.features]


def is_label_name(name: str, schema: Schema) -> bool:
    """Returns whether the name stands for the label.

    If the schema's label has one of the usual names, such as "click", then all of those match.
    """
    plain, label = _plain(name), _plain(schema.label)
    if _LABEL.fullmatch(plain) and _LABEL.fullmatch(label):
        return plain not in _roles_by_plain_name(schema)
    return plain == label


def feature_role(name: str, schema: Schema) -> int | None:
    """Returns the role of the feature with exactly this name or published name, in any case."""
    return _roles_by_lower_name(schema).get(name.lower())


@lru_cache(maxsize=8)
def _roles_by_lower_name(schema: Schema) -> dict[str, int]:
    names = (*enumerate(schema.features), *enumerate(schema.published_names))
    return {name.lower(): role for role, name in names}


@lru_cache(maxsize=8)
def _roles_by_plain_name(schema: Schema) -> dict[str, int]:
    return {_plain(name): role for name, role in _roles_by_lower_name(schema).items()}


@lru_cache(maxsize=8)
def _are_numbered(columns: tuple[str, ...], pattern: re.Pattern[str]) -> bool:
    """Returns whether the names fit the pattern, with the numbers 1, 2 and so on."""
    matches = (pattern.fullmatch(_plain(name)) for name in columns)
    return all(match and int(match[1]) == number for number, match in enumerate(matches, 1))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_row_name(name: str) -> bool:
    return _ROW_NAME.fullmatch(_plain(name)) is not None


def _first_number(numbers: set[int], count: int) -> int:
    """Numbers start at 0, at 1, or where those of the other kind end."""
    if len(numbers) == count == max(numbers) - min(numbers) + 1:
        return min(numbers)
    return 0 if 0 in numbers else 1


def _error(where: str, problem: str, schema: Schema) -> DataError:
    return DataError(
        f"{where} has {problem}.\nGive raw click logs, with the columns "
        f"{schema.describe_features()} once each."
    )
