"""Parses a schema file, and checks all that can be checked without seeing the log."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

import msgspec
import pyarrow as pa

from clickmill.log_schema import (
    CATEGORY,
    ID,
    LABEL,
    MAX_COLUMNS,
    NUMERIC,
    TIME,
    WEIGHT,
    FileSettings,
    Join,
    LogColumn,
    LogSchema,
    RawType,
    SqlType,
)
from clickmill.sources.logs import times
from clickmill.sources.logs.sql import SqlError
from clickmill.storage import toml
from clickmill.storage.arrow import text_array

FORMAT = 1

_COMMON_KEYS = "role", "sql", "missing"
_KEYS_BY_ROLE = {
    LABEL: ("positive", "negative", "above"),
    ID: ("type",),
    WEIGHT: (),
    NUMERIC: (),
    CATEGORY: ("list", "max_length", "vocabulary", "cross", "whole_numbers"),
    TIME: ("format", "parts"),
}
_JOIN_KEYS = "path", "on", "right_on", "file"
_LIST_KEYS = "positive", "negative", "missing", "names", "on", "right_on", "parts"
"""These take a list of texts, but one item may stand alone, and a number counts as its text."""


class _SchemaFile(msgspec.Struct):
    """The top level of a schema file."""

    format: Literal[1] = 1
    where: str = ""
    file: dict[str, Any] = {}
    join: tuple[dict[str, Any], ...] = ()
    types: dict[str, Any] = {}
    columns: dict[str, Any] = {}


class _TypeEntry(msgspec.Struct):
    type: SqlType


@cache
def built_in_schemas() -> dict[str, str]:
    """Returns the TOML text of each built-in schema but Criteo's, by name."""
    return toml.read_built_in_files("clickmill.sources.logs", "schemas")


def parse_schema(text: str, source: str) -> LogSchema:
    """Returns the schema, which is not bound yet, or raises a UsageError that lists its faults."""
    parser = toml.SettingsParser(text, source)
    version = parser.content.get("format")
    if isinstance(version, int) and version > FORMAT:
        parser.add_problem(
            "",
            f"it has format version {version}, and this clickmill reads up to version {FORMAT}. "
            "Upgrade clickmill.",
        )
        parser.raise_problems()
    if isinstance(parser.content.get("join"), dict):
        parser.content["join"] = [parser.content["join"]]
    top = toml.build_struct(_SchemaFile, parser.parse_table(parser.content, "", _SchemaFile))
    if not 0 < len(top.columns) <= MAX_COLUMNS:
        problem = f"it lists {len(top.columns):,} columns, and must list from 1 to {MAX_COLUMNS:,}."
        parser.add_problem("[columns]", problem)
        parser.raise_problems()

    columns = [_parse_column(parser, name, table) for name, table in top.columns.items()]
    types = [
        RawType(name, entry["type"])
        for name, value in top.types.items()
        if (entry := parser.parse_table({"type": value}, f"[types] {name}", _TypeEntry))
    ]
    schema = LogSchema(
        columns=tuple(column for column in columns if column),
        file=_parse_settings(parser, top.file, "[file]"),
        joins=tuple(_parse_join(parser, table, number) for number, table in enumerate(top.join, 1)),
        where=top.where.strip(),
        types=tuple(types),
    )
    parser.raise_problems()
    for problem in _schema_problems(schema):
        parser.add_problem("[columns]", problem)
    parser.raise_problems()
    return schema


def _parse_entries(
    parser: toml.SettingsParser,
    table: Any,
    section: str,
    struct: type[msgspec.Struct],
    keys: tuple[str, ...],
) -> dict[str, Any]:
    """Returns the valid entries of a table that may have only these of the struct's fields."""
    if not isinstance(table, dict):
        return parser.parse_table(table, section, struct)
    entries = {}
    for key, value in table.items():
        if key not in keys:
            parser.add_problem(
                section, f'there is no key "{key}". The keys are: {", ".join(keys)}.'
            )
        elif key in _LIST_KEYS:
            entries[key] = [
                _as_text(item) for item in (value if isinstance(value, list) else [value])
            ]
        else:
            entries[key] = value
    return parser.parse_table(entries, section, struct)


def _as_text(item: Any) -> Any:
    return str(item).lower() if isinstance(item, bool | int | float) else item


def _parse_settings(parser: toml.SettingsParser, table: Any, section: str) -> FileSettings:
    keys = FileSettings.__struct_fields__
    settings = FileSettings(**_parse_entries(parser, table, section, FileSettings, keys))
    if len(settings.quote.encode()) > 1 or settings.quote.isspace():
        parser.add_problem(section, 'quote must be one ASCII character, or "" for none.')
    elif set(settings.separator) & {"\r", "\n", "\0", settings.quote}:
        parser.add_problem(section, "separator cannot contain a line break or the quote.")
    if settings.separator == "\\t":
        parser.add_problem(section, 'write a tab in double quotes, as separator = "\\t".')
    try:
        "a".encode(settings.encoding or "utf-8")
    except (LookupError, ValueError):
        parser.add_problem(section, f'there is no encoding "{settings.encoding}". Try "latin-1".')
    return settings


def _parse_join(parser: toml.SettingsParser, table: dict[str, Any], number: int) -> Join:
    section = f"[[join]] {number}"
    others = {key: value for key, value in table.items() if key != "file"}
    entries = _parse_entries(parser, others, section, Join, _JOIN_KEYS)
    join = Join(**entries, file=_parse_settings(parser, table.get("file", {}), f"{section} file"))
    if not (join.path and join.on):
        parser.add_problem(section, "a join needs a path, and its key's columns in `on`.")
    if join.right_on and len(join.right_on) != len(join.on):
        parser.add_problem(section, "right_on must name as many columns as `on` does.")
    return join


def _parse_column(parser: toml.SettingsParser, name: str, table: Any) -> LogColumn | None:
    section = f"[columns] {name}"
    if not isinstance(table, dict) or "role" not in table:
        parser.add_problem(
            section, 'write the column as { role = "category" }, or with another role.'
        )
        return None
    if not parser.parse_table({"role": table["role"]}, section, LogColumn):
        return None
    keys = *_COMMON_KEYS, *_KEYS_BY_ROLE[table["role"]]
    column = LogColumn(name=name, **_parse_entries(parser, table, section, LogColumn, keys))
    for problem in _column_problems(column):
        parser.add_problem(section, problem)
    return column


def _column_problems(column: LogColumn) -> Iterator[str]:
    if not column.name.strip() or "\0" in column.name:
        yield "a column's name must not be blank."
    if column.positive and column.above is not None:
        yield "give either positive or above, and not both."
    if column.negative and not column.positive:
        yield "negative needs positive too."
    if column.max_length and not column.list:
        yield "max_length is for a list, so it needs the key list."
    if column.cross and (column.sql or column.list):
        yield "a cross cannot have sql or list."
    if len(column.cross) == 1:
        yield "a cross needs at least two columns."
    if column.type:
        try:
            pa.type_for_alias(column.type)
        except ValueError:
            yield 'type must be the name of an Arrow type, such as "string" or "int64".'
    if column.format and column.format not in (times.ISO, *times.NUMBER_FORMATS):
        choices = (
            '"iso", "s", "ms", "us", "ns", "spreadsheet", or a pattern such as "%Y-%m-%d %H:%M"'
        )
        try:
            times.parse_times(text_array(("",)), column.format)
            if "%" not in column.format:
                yield f"format must be {choices}."
        except SqlError as error:
            yield f"format must be {choices} ({error})."


def _schema_problems(schema: LogSchema) -> Iterator[str]:
    names = Counter(name for column in schema.columns for name in column.output_names)
    for name, count in names.items():
        if count > 1:
            yield f'two columns would be named "{name}". Leave one out, or rename it with sql.'
    if any(column.name == "score" for column in schema.with_role(ID)):
        yield 'an id cannot be named "score", as the output of `predict` is. Rename it with sql.'
    if len(schema.with_role(WEIGHT)) > 1:
        yield "only one column can be the weight."
    categories = {column.name: column for column in schema.with_role(CATEGORY)}
    if not (categories or schema.with_role(NUMERIC) or any(c.parts for c in schema.columns)):
        yield "there is no feature. List a numeric column, a category, or a time with parts."
    for column in categories.values():
        owner = categories.get(column.vocabulary)
        if column.vocabulary and not owner:
            yield f'the vocabulary of {column.name} must be a category, not "{column.vocabulary}".'
        elif owner and owner.vocabulary not in ("", owner.name):
            yield f'{column.name} must name the vocabulary\'s own column, "{owner.vocabulary}".'
        for name in column.cross:
            if name in categories and categories[name].list:
                yield f"the cross {column.name} cannot take {name}, which is a list."
