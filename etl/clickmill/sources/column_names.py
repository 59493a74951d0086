"""Knows the usual names of the columns, in a header line or a Parquet schema."""

import re
from collections.abc import Sequence

from clickmill.errors import DataError
from clickmill.schema import CRITEO, IGNORED_ROLE, LABEL_ROLE

_LABEL = re.compile(r"labels?|clicks?|clicked|isclick|target|y")
_ROW_NAME = re.compile(r"|id|rowid|row|index|unnamed\d+|indexlevel\d+|level0|day|date")
_FEATURE = r"(?:{})(?:feature|feat|col|column)?(\d{{1,3}})"
_KINDS = (
    (re.compile(_FEATURE.format("i|int|integer|dense|num|numeric|numerical")), CRITEO.dense),
    (re.compile(_FEATURE.format("c|cat|category|categorical|sparse")), CRITEO.categorical),
)


def match_names(names: Sequence[str], where: str) -> tuple[int, ...]:
    """The role of each name. Only the label may be absent, and unknown names are ignored."""
    plain = list(map(_plain, names))
    roles = [LABEL_ROLE if _LABEL.fullmatch(name) else IGNORED_ROLE for name in plain]
    for pattern, columns in _KINDS:
        matches = enumerate(map(pattern.fullmatch, plain))
        numbers = {field: int(match[1]) for field, match in matches if match}
        first = _first_number(set(numbers.values()), len(columns))
        for field, number in numbers.items():
            if not 0 <= number - first < len(columns):
                raise _error(where, f"a column {names[field]}, but only {len(columns)} of its kind")
            roles[field] = CRITEO.features.index(columns[number - first])
    for role in range(LABEL_ROLE, len(CRITEO.features)):
        found = [name for name, each in zip(names, roles, strict=True) if each == role]
        if len(found) > 1:
            raise _error(where, f"both {found[0]} and {found[1]} for {CRITEO.role_name(role)}")
        if not found and role != LABEL_ROLE:
            spellings = f"{CRITEO.features[role]} or {CRITEO.published_names[role]}"
            raise _error(where, f"no column {spellings}")
    return tuple(roles)


def match_file_names(names: Sequence[str], where: str) -> tuple[int, ...]:
    """The same, but a label under an unknown name must not be lost without a word."""
    roles = match_names(names, where)
    if LABEL_ROLE in roles:
        return roles
    for name, role in zip(names, roles, strict=True):
        if role == IGNORED_ROLE and not _is_row_name(name):
            raise DataError(
                f"{where} has no label, but a column {name!r} that might be one.\n"
                "Rename that column to label, or to id if it is none."
            )
    return roles


def only_count_fields(names: Sequence[str]) -> bool:
    """Whether the names just number the fields, as those that pandas and Spark make up do."""
    plain = [_plain(name) for name in names if not _is_row_name(name)]
    if plain and _LABEL.fullmatch(plain[0]):
        del plain[0]
    start = re.fullmatch(r"([a-z]*)(\d{1,3})", plain[0]) if plain else None
    if not start or len(plain) < len(CRITEO.features):
        return False
    return plain == [f"{start[1]}{int(start[2]) + step}" for step in range(len(plain))]


def names_for_numbers(names: Sequence[str]) -> list[str]:
    """Returns the usual names for a header that numbers the features, or none if it is unclear.

    It is clear where all the fields before the 39 numbered ones are named as an index or a label.
    """
    before, numbered = names[: -len(CRITEO.features)], names[-len(CRITEO.features) :]
    is_named = all(_is_row_name(name) or _LABEL.fullmatch(_plain(name)) for name in before)
    if not before or not is_named or any(map(_is_row_name, numbered)):
        return []
    return [*before, *CRITEO.features]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_row_name(name: str) -> bool:
    return _ROW_NAME.fullmatch(_plain(name)) is not None


def _first_number(numbers: set[int], count: int) -> int:
    """Numbers start at 0, at 1, or where those of the other kind end."""
    if len(numbers) == count == max(numbers) - min(numbers) + 1:
        return min(numbers)
    return 0 if 0 in numbers else 1


def _error(where: str, problem: str) -> DataError:
    dense, categorical = CRITEO.dense, CRITEO.categorical
    return DataError(
        f"{where} has {problem}.\nGive raw click logs, with the columns {dense[0]} to {dense[-1]} "
        f"and {categorical[0]} to {categorical[-1]} once each."
    )
