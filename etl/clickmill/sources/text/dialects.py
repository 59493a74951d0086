"""Detects how a text file is written, from its first megabyte."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from clickmill.schema import IGNORED_ROLE, LABEL_ROLE, MAX_LINE_BYTES, LineRules, Schema
from clickmill.sources.discovery.partitions import Partitions
from clickmill.sources.parquet.partition_columns import match_with_partitions, values_by_role
from clickmill.sources.problems import is_title, line_problem, quote_value, separator_name
from clickmill.sources.text import cells, decoding, field_roles
from clickmill.sources.text.cells import Cells, split_cells
from clickmill.sources.text.headers import Header, find_header
from clickmill.sources.text.lines import (
    MAX_TITLE_LINES,
    SAMPLE_ROWS,
    Sample,
    has_content,
    locate_line,
    possible_rows,
)
from clickmill.sources.text.separators import check_field_counts, detect_separator

MAX_LISTED_FIELDS = 8
"""A description names up to this many ignored fields, and otherwise gives only their number."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The way in which a text file's rows are written."""

    rules: LineRules
    """The separator, the role of each field, and whatever else the parsers need."""
    encoding: str | None
    """The encoding that a `Utf8Stream` must convert from, or None if no conversion is needed."""
    label_may_be_index: bool
    """Whether there are too few rows to rule out that the label field is really a row index."""
    is_as_published: bool
    """Whether the sampled rows look like Criteo's own: tab-separated, without decimal points."""
    head_bytes: int
    """The number of bytes before the first row, after any conversion to UTF-8."""
    head_lines: int
    """The number of lines before the first row."""
    description: str
    """The dialect in words for the user."""
    partition_values: Mapping[int, str]
    """The values that partition folders give to columns that the rows lack, by column role."""


def detect_dialect(
    head: bytes, file_name: str, schema: Schema, *, is_whole: bool, partitions: Partitions = ()
) -> Dialect | None:
    """Returns the dialect of a file that starts with `head`, or None if it has no rows.

    `is_whole` says whether `head` is the entire file. It raises a DataError if the file is not a
    click log, or if it is unclear which field is which.
    """
    encoding = decoding.encoding_to_convert(head)
    text = decoding.to_utf8(head, encoding, is_whole=is_whole) if encoding else head
    decoding.check_no_wide_characters(text, file_name)
    bom_bytes = len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0
    *terminated_lines, last_line = text[bom_bytes:].split(b"\n")
    # The head may end within a line. That line is left out, unless it is already too long.
    should_drop_last_line = not is_whole and len(last_line) < MAX_LINE_BYTES
    lines = terminated_lines if should_drop_last_line else [*terminated_lines, last_line]
    nonblank_lines = ((index, line) for index, line in enumerate(lines) if line.strip(b" \r"))
    sample = dict(islice(nonblank_lines, MAX_TITLE_LINES + SAMPLE_ROWS))
    if not sample and is_whole:
        return None

    separator = detect_separator(sample, file_name, schema)
    header = find_header(sample, separator, schema)
    check_field_counts(sample, separator, file_name, schema)
    header_roles = None
    partition_values = values_by_role(partitions, schema)
    if header.names:
        location = f"{file_name}, line {header.line_count:,},"
        header_roles, partition_values = match_with_partitions(
            header.names, partitions, location, schema
        )
    row_lines = _row_lines(sample, header, separator)
    rows = [split_cells(line, separator) for line in row_lines.values()]
    if not rows and is_whole:
        return None

    roles, invalid_count = field_roles.infer_roles(rows, header_roles, partition_values, schema)
    rules = LineRules(separator, roles)
    partition_values = {
        role: value for role, value in partition_values.items() if role not in roles
    }
    if 2 * invalid_count > sum(1 for row in rows for cell in row if cell):
        _refuse_first_bad_row(row_lines, rules, file_name, schema)
    if not header_roles:
        field_roles.check_no_hidden_index(rows, roles, partition_values, file_name, schema)
        if LABEL_ROLE not in partition_values:
            field_roles.check_no_hidden_label(lines[header.line_count :], rules, file_name, schema)
    # A line without its newline may be cut off within a hash, which would then look short.
    body_lines = terminated_lines[header.line_count :]
    rules = replace(rules, short_hashes=_has_short_hashes(body_lines, rules, file_name, schema))

    head_bytes = bom_bytes + sum(len(line) + 1 for line in lines[: header.line_count])
    # pandas writes 5.0 in a column with missing values, and adds an index by default.
    has_floats = any(b"." in cell for row in rows for cell in row)
    return Dialect(
        rules=rules,
        encoding=encoding,
        label_may_be_index=not header_roles and field_roles.label_may_be_index(rows, roles),
        is_as_published=separator == b"\t" and not has_floats,
        head_bytes=min(len(text), head_bytes),
        head_lines=header.line_count,
        description=_describe(rules, encoding, header, partition_values),
        partition_values=partition_values,
    )


def _row_lines(sample: Sample, header: Header, separator: bytes) -> Sample:
    """Returns the first SAMPLE_ROWS lines below the header, without empty rows and titles.

    Either kind of line is kept if dropping it would leave nothing. A title is a line of words or a
    date. It is refused when the rows are read, but it must not affect which dialect is detected.
    """
    lines = {index: line for index, line in sample.items() if index >= header.line_count}
    if nonempty := {index: line for index, line in lines.items() if has_content(line, separator)}:
        lines = nonempty
    without_titles = (
        (index, line) for index, line in lines.items() if not is_title(split_cells(line, separator))
    )
    return dict(islice(without_titles, SAMPLE_ROWS)) or dict(islice(lines.items(), SAMPLE_ROWS))


def _refuse_first_bad_row(
    row_lines: Sample, rules: LineRules, file_name: str, schema: Schema
) -> None:
    """Raises a DataError for a file of mostly invalid cells, where skipping cannot help."""
    for index, line in row_lines.items():
        if problem := line_problem(line, replace(rules, pad_short_rows=True), schema):
            raise problem.to_error(locate_line(file_name, index), skippable=False)


def _has_short_hashes(
    lines: Sequence[bytes], rules: LineRules, file_name: str, schema: Schema
) -> bool:
    """Returns whether the file's writer has dropped the leading zeros of the hashes."""
    # The first rows settle it for most files, which saves splitting all the lines.
    first_columns = _categorical_columns(lines[:SAMPLE_ROWS], rules, schema)
    first_cells = [cell for column in first_columns.values() for cell in column]
    has_leading_zero = any(cell.startswith(b"0") for cell in first_cells)
    if has_leading_zero and not any(map(cells.is_short_hash, first_cells)):
        return False
    return cells.zeros_were_dropped(_categorical_columns(lines, rules, schema), file_name)


def _categorical_columns(
    lines: Sequence[bytes], rules: LineRules, schema: Schema
) -> dict[str, Cells]:
    """Returns the cells of each categorical column, by the column's name."""
    separator = rules.separator
    rows = [split_cells(line, separator) for line in possible_rows(lines, separator, schema)]
    rows = [row for row in rows if len(row) <= len(rules.roles)]
    return {
        schema.role_name(role): [row[field] for row in rows if field < len(row)]
        for field, role in enumerate(rules.roles)
        if schema.is_categorical(role)
    }


def _describe(
    rules: LineRules, encoding: str | None, header: Header, partition_roles: Collection[int]
) -> str:
    phrases = [f"{separator_name(rules.separator)}-separated text"]
    if encoding == "utf-16":
        phrases.append("UTF-16")
    phrases.append("no header" if header.names is None else "a header")
    is_labelled = LABEL_ROLE in rules.roles or LABEL_ROLE in partition_roles
    phrases.append("with labels" if is_labelled else "without labels")
    ignored = _ignored_fields(rules.roles, header.names)
    if len(ignored) > MAX_LISTED_FIELDS:
        phrases.append(f"ignoring {len(ignored):,} other columns")
    elif ignored:
        phrases.append(f"ignoring {' and '.join(ignored)}")
    if rules.short_hashes:
        phrases.append("hashes without leading zeros")
    return ", ".join(phrases)


def _ignored_fields(roles: Sequence[int], names: Sequence[str] | None) -> list[str]:
    """Returns the quoted name of each ignored field, or its number if it has no name."""
    if not names or len(names) != len(roles):
        names = [""] * len(roles)
    return [
        quote_value(name) if name else f"field {number}"
        for number, (role, name) in enumerate(zip(roles, names, strict=True), 1)
        if role == IGNORED_ROLE
    ]
