"""Recognises how a text file is written, once, from its first megabyte."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import Any

from clickmill.errors import DataError
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, MAX_LINE_BYTES, LineRules, Schema
from clickmill.sources.column_names import feature_role, names_for_numbers, only_count_fields
from clickmill.sources.discovery.partitions import Partitions
from clickmill.sources.parquet.partition_columns import match_with_partitions, values_by_role
from clickmill.sources.problems import (
    MAX_TITLE_CELLS,
    as_text,
    is_title,
    line_problem,
    long_line,
    separator_name,
    shown,
)
from clickmill.sources.text import cells

SAMPLE_LINES = 32
MAX_TITLE_LINES = 200
MAX_FIELDS = 1 << 14
"""A spreadsheet has no more columns than this."""
MIN_RISING_IDS = 3
MIN_LABELS = 8
"""Of real I1 values, so many in a row are all 0 or 1 about once in 5,000 times."""
MAX_NAMED_FIELDS = 8

_SEPARATOR = re.compile(rb"[,;|\x00-\x09\x0b\x0c\x0e-\x1f\x7f]")
_WORD = re.compile(rb"[A-Za-z_].*")
# Where NUL is the separator, a row never has so many cells of one character in a run.
_WIDE_CHARACTERS = re.compile(rb"(?:[\t -~]\0{1,3}){32}")

Cells = list[bytes]
Roles = tuple[int, ...]


@dataclass(frozen=True)
class Dialect:
    rules: LineRules
    encoding: str | None
    """Set where the text has to pass through a `Utf8Reader` first."""
    may_be_numbered: bool
    """Whether the rows are so few that what is read as their labels could be their numbers."""
    is_as_published: bool
    """Whether the rows are written as Criteo's own are, with tabs and plain integers."""
    head_bytes: int
    head_lines: int
    """What stands above the first row."""
    description: str
    partition_values: Mapping[int, str]
    """For each role that the rows lack, its value in the partitions above the file."""


class Utf8Reader:
    """Reads text in another encoding as UTF-8, with each kind of line end as a newline."""

    def __init__(self, stream: Any, encoding: str) -> None:
        self._stream, self._decoder = stream, _decoder(encoding)

    def readinto(self, buffer: memoryview) -> int:
        while True:
            raw = self._stream.read(len(buffer) // 4)  # A byte may become three.
            text = self._decoder.decode(raw, final=not raw).encode()
            if text or not raw:
                buffer[: len(text)] = text
                return len(text)


def _decoder(encoding: str) -> io.IncrementalNewlineDecoder:
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), True)


def recognise(
    head: bytes, where: str, schema: Schema, *, is_whole: bool, partitions: Partitions = ()
) -> Dialect | None:
    """None for a file without rows."""
    encoding = _encoding(head)
    text = _decoder(encoding).decode(head, final=is_whole).encode() if encoding else head
    _refuse_wide_characters(text, where)
    mark = len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)
    *lines, rest = text[mark:].split(b"\n")
    is_cut = not is_whole and len(rest) < MAX_LINE_BYTES
    all_lines = lines if is_cut else [*lines, rest]
    filled = (pair for pair in enumerate(all_lines) if pair[1].strip(b" \r"))
    sample = dict(islice(filled, MAX_TITLE_LINES + SAMPLE_LINES))
    if not sample and is_whole:
        return None
    separator = _separator(sample, where, schema)
    first, names = _find_header(sample, separator, schema)
    _refuse_many_fields(sample, separator, where, schema)
    numbers = [n for n in sample if n >= first and sample[n].strip(cells.BLANKS + separator)]
    numbers = numbers or [n for n in sample if n >= first]
    # A title is refused when the rows are read, but it must not sway how they are read.
    numbers = [n for n in numbers if not is_title(_split(sample[n], separator))] or numbers
    rows = [_split(sample[number], separator) for number in numbers[:SAMPLE_LINES]]
    named, supplied = None, values_by_role(partitions, schema)
    if names:
        named, supplied = match_with_partitions(
            names, partitions, f"{where}, line {first:,},", schema
        )
    if not rows and is_whole:
        return None
    rules = LineRules(separator, _best_layout(rows, named, supplied, schema))
    supplied = {role: value for role, value in supplied.items() if role not in rules.roles}
    if 2 * _wrong_cells(rows, rules.roles, schema) > sum(
        bool(cell) for row in rows for cell in row
    ):
        _refuse({number: sample[number] for number in numbers}, rules, where, schema)
    if not named:
        _refuse_shifted_index(rows, rules.roles, supplied, where, schema)
    if not named and LABEL_ROLE not in supplied:
        _refuse_hidden_label(all_lines[first:], rules, where, schema)
    # Only a line with its newline is sure not to end in half a hash.
    rules = replace(rules, short_hashes=_has_short_hashes(lines[first:], rules, where, schema))
    facts = [
        f"{separator_name(separator)}-separated text",
        *["UTF-16"] * ("16" in (encoding or "")),
        *_layout_facts(rules.roles, names, supplied),
        *["hashes without leading zeros"] * rules.short_hashes,
    ]
    head_bytes = min(len(text), mark + sum(len(line) + 1 for line in all_lines[:first]))
    may_be_numbered = not named and _may_be_numbered(rows, rules.roles)
    # pandas writes 5.0 in a column with gaps, and adds an index unless it is told not to.
    as_published = separator == b"\t" and not any(b"." in cell for row in rows for cell in row)
    description = ", ".join(facts)
    return Dialect(
        rules, encoding, may_be_numbered, as_published, head_bytes, first, description, supplied
    )


def header_advice(schema: Schema) -> str:
    """Returns the remedy for a file whose fields cannot be told apart."""
    return (
        f"Add a header that names the fields, such as {schema.label} or id, then "
        f"{schema.describe_features()}."
    )


def _min_fields(schema: Schema) -> int:
    """Returns the number of fields that a line must exceed to pass for a damaged row or header."""
    return max(1, len(schema.features) // 3)


def _encoding(head: bytes) -> str | None:
    """Text is UTF-8 unless a byte-order mark says otherwise. The parsers read that as it is."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # A line that ends in a bare CR needs the decoder too, which turns that into a newline.
    return "utf-8" if re.search(rb"\r[^\r\n]", head) else None


def _refuse_wide_characters(text: bytes, where: str) -> None:
    if b"\0" in text and _WIDE_CHARACTERS.search(text, 0, MAX_LINE_BYTES):
        raise DataError(
            f"{where} has NUL bytes between its characters, as UTF-16 without a byte-order mark "
            "has, and UTF-32.\nSave it as UTF-8. From UTF-16, `iconv -f UTF-16LE -t UTF-8` does "
            "that, or with UTF-16BE if the first byte is a NUL."
        )


def _refuse_many_fields(
    sample: dict[int, bytes], separator: bytes, where: str, schema: Schema
) -> None:
    for number, line in sample.items():
        if line.count(separator) >= MAX_FIELDS:
            place = f"{where}, line {number + 1:,}"
            if len(line) >= MAX_LINE_BYTES:
                raise long_line(place, schema)
            raise DataError(
                f"{place}: the line has {line.count(separator) + 1:,} fields, and the limit is "
                f"{MAX_FIELDS:,} columns.\nRemove the columns that are no part of the click log."
            )


def _split(line: bytes, separator: bytes) -> Cells:
    return list(map(cells.bare, line.split(separator)))


def _separator(sample: dict[int, bytes], where: str, schema: Schema) -> bytes:
    """Spaces may also stand round cells, so they separate only where nothing else does."""
    lines = [line for line in sample.values() if len(line) < MAX_LINE_BYTES]
    # The last lines lie below any titles, but in a short file they may be notes below the rows.
    counts = (
        Counter(_SEPARATOR.findall(b"".join(each))) for each in (lines[-SAMPLE_LINES:], lines)
    )
    commonest = (each for used in counts for each, _ in used.most_common(1))
    for separator in chain(commonest, [b" "]):
        wide = (
            line.split(separator) for line in lines if line.count(separator) >= _min_fields(schema)
        )
        if any(_is_row(line, schema) or _is_header(line, schema) for line in wide):
            return separator
    for number, line in sample.items():
        if len(line) >= MAX_LINE_BYTES:
            raise long_line(f"{where}, line {number + 1:,}", schema)
    if not sample:
        raise DataError(f"{where} starts with over 1 MB of blank lines.\nRemove them.")
    number, line = next(iter(sample.items()))
    cause = "It is a web page, perhaps from a failed download. " * line.lstrip().startswith(b"<")
    if line.startswith(b"#") and len(sample) > MAX_TITLE_LINES:
        cause = f"At most {MAX_TITLE_LINES} lines of comments may stand above the rows. "
    if line.startswith(b"version https://git-lfs"):
        cause = "It is a Git LFS pointer, and `git lfs pull` fetches the data. "
    raise DataError(
        f"{where}, line {number + 1:,}: {shown(line)} is no row of a click log.\n{cause}Give files "
        f"whose rows have {len(schema.dense)} integers and {len(schema.categorical)} hashes, or "
        "move this one out of the input."
    )


def _is_row(line: Cells, schema: Schema) -> bool:
    filled = [cell for cell in map(cells.bare, line) if not cells.is_missing(cell)]
    data = sum(cells.is_hash(cell) or bool(re.fullmatch(rb"[-+.,0-9eE]+", cell)) for cell in filled)
    return len(line) > _min_fields(schema) and 2 * data >= len(filled)


def _is_header(line: Cells, schema: Schema) -> bool:
    """Most names end in a number or are the schema's, which tells a header from a sentence."""
    names = [cell for cell in map(cells.bare, line) if _WORD.fullmatch(cell)]
    known = sum(
        name[-1:].isdigit() or feature_role(as_text(name), schema) is not None for name in names
    )
    return known > _min_fields(schema) and not any(map(cells.is_hash, map(cells.bare, line)))


def _find_header(
    sample: dict[int, bytes], separator: bytes, schema: Schema
) -> tuple[int, list[str] | None]:
    """How many lines stand above the rows, and the header's names if they tell the order."""
    commented, first_other = None, None
    max_title_cells = min(MAX_TITLE_CELLS, _min_fields(schema))
    for number, line in sample.items():
        found = _split(line.removeprefix(b"# ").removeprefix(b"#"), separator)
        names, is_comment = list(map(as_text, found)), line.startswith(b"#")
        is_numbering = only_count_fields(names, schema)
        if is_numbering or _is_header(found, schema):
            header = number + 1, names_for_numbers(names, schema) if is_numbering else names
            if not is_comment:
                return header
            commented = header  # NumPy writes headers so, but a plain one may yet follow.
        # A title that a spreadsheet padded with separators has few cells filled.
        is_row = _is_row(found, schema) and sum(map(bool, found)) > max_title_cells
        if first_other is None and (is_row or not is_comment):
            first_other = number
        if is_row and not is_numbering:
            break
    # Without a header, only a marked comment is sure not to be a damaged row.
    return commented or (first_other or 0, None)


def _layouts(
    rows: Sequence[Cells], named: Roles | None, supplied: Collection[int], schema: Schema
) -> Iterator[Roles]:
    """The ways to read the fields, the plainest first."""
    ids = [cells.integer(row[0]) for row in rows if len(row) > _min_fields(schema)]
    known = [each for each in ids if each is not None]
    has_ids = len(set(known)) == len(ids)
    if named:
        has_row_names = has_ids and not set(known) <= {0, 1}  # R gives them no name in the header.
        layouts = [named, *[(IGNORED_ROLE, *named)] * has_row_names]
    else:
        rising = len(known) >= MIN_RISING_IDS and all(a < b for a, b in pairwise(known))
        starts: list[Roles] = [(LABEL_ROLE,), ()]
        starts += [(IGNORED_ROLE, LABEL_ROLE), (IGNORED_ROLE, IGNORED_ROLE, LABEL_ROLE)] * has_ids
        starts += [(IGNORED_ROLE,)] * (has_ids and (rising or len(known) >= MIN_LABELS))
        layouts = [(*start, *range(len(schema.features))) for start in starts]
        if supplied:  # Most writers leave a partition's column out of its files.
            layouts[:0] = [tuple(r for r in each if r not in supplied) for each in layouts]
    yield from layouts
    # A separator at the end of every line makes one more field.
    yield from ((*each, BLANK_ROLE) for each in layouts if all(len(r) > len(each) for r in rows))


def _best_layout(
    rows: Sequence[Cells], named: Roles | None, supplied: Collection[int], schema: Schema
) -> Roles:
    faults = {}
    for roles in _layouts(rows, named, supplied, schema):
        faults[roles] = (
            _wrong_cells(rows, roles, schema),
            sum(len(row) != len(roles) for row in rows),
        )
        if not any(faults[roles]):
            break
    return min(faults, key=faults.__getitem__)


def _wrong_cells(rows: Sequence[Cells], roles: Roles, schema: Schema) -> int:
    return sum(
        not cells.is_valid(roles[field] if field < len(roles) else BLANK_ROLE, cell, schema)
        for row in rows
        for field, cell in enumerate(row)
        if cell
    )


def _refuse(lines: dict[int, bytes], rules: LineRules, where: str, schema: Schema) -> None:
    """For a file with too little right in it for --bad-rows skip to help."""
    for number, line in lines.items():
        if problem := line_problem(line, replace(rules, pad_short_rows=True), schema):
            raise problem.at(f"{where}, line {number + 1:,}", skippable=False)


def _may_be_index(rows: Sequence[Cells]) -> bool:
    """The index of a part, or of a filtered frame, can have any numbers, but none twice."""
    firsts = [cells.integer(row[0]) for row in rows]
    return bool(rows) and None not in firsts and len(set(firsts)) == len(firsts)


def _may_be_numbered(rows: Sequence[Cells], roles: Roles) -> bool:
    """An index and a label are sure to be both there only in rows that have every field."""
    has_both = roles[0] == IGNORED_ROLE and any(len(row) == len(roles) for row in rows)
    is_falling = [cells.integer(row[0]) for row in rows] == [1, 0]
    return LABEL_ROLE in roles and not has_both and _may_be_index(rows) and not is_falling


def _refuse_shifted_index(
    rows: Sequence[Cells], roles: Roles, supplied: Collection[int], where: str, schema: Schema
) -> None:
    """Refuses to read the features from other fields than an index before them would leave.

    Where the right cells are missing, an index can pass for the first feature, or that feature for
    a label after the index.
    """
    numbered = (
        IGNORED_ROLE,
        *(role for role in range(len(schema.features)) if role not in supplied),
    )
    if roles[1:] == numbered[1:] or not _may_be_index(rows):
        return
    if all(len(row) == len(numbered) for row in rows) and not _wrong_cells(rows, numbered, schema):
        raise DataError(
            f"{where} has too few rows to tell whether its first field is an index, and which "
            f"fields follow.\n{header_advice(schema)}"
        )


def _refuse_hidden_label(
    lines: Sequence[bytes], rules: LineRules, where: str, schema: Schema
) -> None:
    if rules.roles[0] != 0:
        return
    firsts = (
        cells.bare(line.partition(rules.separator)[0]) for line in _wide(lines, rules, schema)
    )
    labels = 0
    for cell in firsts:
        if cells.is_valid(LABEL_ROLE, cell, schema):
            labels += 1
        elif cells.is_valid(0, cell, schema):
            return
    if labels >= MIN_LABELS:
        raise DataError(
            f"{where} has the {len(schema.features)} fields of a log without labels, but its "
            "first field is always 0 or 1, so it may have labels and lack a column.\nRestore the "
            "column, or add a header that names the fields."
        )


def _wide(lines: Sequence[bytes], rules: LineRules, schema: Schema) -> Iterator[bytes]:
    """Yields the lines that have enough fields to be rows, and a filled cell."""
    for line in lines:
        if line.count(rules.separator) >= _min_fields(schema) and line.strip(
            cells.BLANKS + rules.separator
        ):
            yield line


def _has_short_hashes(lines: Sequence[bytes], rules: LineRules, where: str, schema: Schema) -> bool:
    def columns(sample: Sequence[bytes]) -> dict[str, Cells]:
        rows = [_split(line, rules.separator) for line in _wide(sample, rules, schema)]
        rows = [row for row in rows if len(row) <= len(rules.roles)]
        return {
            schema.role_name(role): [row[field] for row in rows if field < len(row)]
            for field, role in enumerate(rules.roles)
            if schema.is_categorical(role)
        }

    first = [cell for column in columns(lines[:SAMPLE_LINES]).values() for cell in column]
    if any(cell.startswith(b"0") for cell in first) and not any(map(cells.is_short_hash, first)):
        return False
    return cells.zeros_were_dropped(columns(lines), where)


def _layout_facts(
    roles: Roles, names: Sequence[str] | None, supplied: Collection[int]
) -> list[str]:
    named = names if names and len(names) == len(roles) else [""] * len(roles)
    ignored = [
        shown(name) if name else f"field {field}"
        for field, (role, name) in enumerate(zip(roles, named, strict=True), 1)
        if role == IGNORED_ROLE
    ]
    if len(ignored) > MAX_NAMED_FIELDS:
        ignored = [f"{len(ignored):,} other columns"]
    return [
        "no header" if names is None else "a header",
        "with labels" if LABEL_ROLE in (*roles, *supplied) else "without labels",
        *[f"ignoring {' and '.join(ignored)}"] * bool(ignored),
    ]
