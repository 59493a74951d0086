"""Reads delimited text, such as TSV and CSV, in bounded memory."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from clickmill.backends.steps import Backend, Position, RejectedLine
from clickmill.backends.text import CHUNK_BYTES
from clickmill.errors import DataError
from clickmill.schema import LABEL_ROLE, MAX_LINE_BYTES, LineRules, Schema
from clickmill.sources.file_format import FileProbe, RawFile, TextFormat, text_format_from_head
from clickmill.sources.parquet.partition_columns import parse_constants
from clickmill.sources.problems import (
    Problem,
    Rejection,
    as_text,
    line_problem,
    long_line_error,
    truncation_problem,
)
from clickmill.sources.readers.base import FileInfo, InputSplit, Items, Reader, ReadState, Span
from clickmill.sources.readers.streams import open_content
from clickmill.sources.text.cells import BLANKS
from clickmill.sources.text.decoding import Utf8Stream
from clickmill.sources.text.dialects import Dialect
from clickmill.sources.text.read_ahead import ReadAhead
from clickmill.sources.text.row_numbers import refuse_guessed_labels

SHORT_CELL_BYTES = 5.75
"""Real cells average 6.1 to 6.4 bytes, so a range with this many for each cell fits one part."""
SHORTEST_LINE_BYTES = 2
READ_AHEAD_CELL_BYTES = 4
"""About this many bytes are decompressed in the time that it takes to count one cell."""


class TextReader(Reader):
    """The reader for delimited text. Its input splits are ranges of bytes."""

    def recognizes(self, first_bytes: bytes) -> bool:
        """Accepts any file, since text has no signature. `inspect` explains what is wrong."""
        return True

    def inspect(self, probe: FileProbe, schema: Schema) -> FileInfo:
        file = probe.file
        text = text_format_from_head(file, probe.head, schema)
        dialect = text.dialect
        if dialect is None:
            return FileInfo(
                description="empty",
                labelled=False,
                expected_rows=0,
                codecs=text.codecs,
                details=text,
            )
        constants = parse_constants(
            dialect.partition_values, str(file), schema, short_hashes=dialect.rules.short_hashes
        )
        return FileInfo(
            description=dialect.description,
            labelled=LABEL_ROLE in (*dialect.rules.roles, *dialect.partition_values),
            expected_rows=text.expected_rows,
            codecs=text.codecs,
            is_sequential=bool(text.codecs or dialect.encoding or not _can_seek(file)),
            constants=constants,
            details=text,
        )

    def split(self, info: FileInfo, file_size: int, part_rows: int, schema: Schema) -> list[Span]:
        """Cuts the file into equal ranges. `read` moves their ends to the starts of lines."""
        if info.is_sequential:
            return super().split(info, file_size, part_rows, schema)
        head_bytes = info.details.dialect.head_bytes
        body_bytes = file_size - head_bytes
        part_bytes = part_rows * schema.row_bytes(SHORT_CELL_BYTES)
        split_count = max(1, -(-body_bytes // part_bytes))
        stops = [head_bytes + body_bytes * n // split_count for n in range(1, split_count + 1)]
        rows_per_split = -(-info.expected_rows // split_count)
        return [Span(start, stop, rows_per_split) for start, stop in pairwise([0, *stops])]

    def read(self, split: InputSplit, state: ReadState) -> Items:
        with split.file.opened() as source:
            if split.is_sequential:
                with open_content(source, split, state) as content:
                    yield from _parse_split(content, split, state, split.part_rows, 0)
                return
            start = _line_start(source, split.start)
            size = _line_start(source, split.stop) - start
            source.seek(start)
            # A small range must not allocate a block of the full size.
            block_rows = min(split.part_rows, size // _shortest_row_bytes(split, state) + 1)
            with open_content(source, split, state, size) as content:
                yield from _parse_split(content, split, state, block_rows, start)

    def check_day(self, splits: Sequence[InputSplit], schema: Schema) -> None:
        dialects = dialects_of(splits)
        if len({split.labelled for split in splits}) > 1:
            # If only some files seem to have labels, those may really be row numbers.
            refuse_guessed_labels(dialects, schema)
        else:
            _check_no_header_is_missing(dialects)


def dialects_of(splits: Iterable[InputSplit]) -> dict[str, Dialect]:
    """Returns the dialect of each text file that has rows, by the file's name."""
    return {
        str(split.file): split.text.dialect for split in splits if split.text and split.text.dialect
    }


def parse_text(
    backend: Backend,
    stream: Any,
    rules: LineRules,
    part_rows: int,
    position: Position,
    locate: Callable[[int], str],
    schema: Schema,
    *,
    skip_bad_rows: bool = False,
) -> Items:
    """Parses a stream of UTF-8 into blocks from `position` on, and keeps that up to date.

    `locate` turns a line number in the stream into a file and line for an error message.
    """

    def is_truncated(line: bytes) -> bool:
        return truncation_problem(line, rules, schema) is not None

    items = backend.read_text(stream, schema, rules, part_rows, position, is_truncated)
    with closing(items):
        for item in items:
            if not isinstance(item, RejectedLine):
                yield item
            elif len(item.text) >= MAX_LINE_BYTES:
                raise long_line_error(locate(position.lines), schema)
            elif problem := _explain_refusal(item, rules, schema):
                if not skip_bad_rows:
                    raise problem.to_error(locate(position.lines))
                position.rejected += 1
                yield Rejection(position.lines, problem.column, problem.reason, as_text(item.text))


def _parse_split(
    content: Any, split: InputSplit, state: ReadState, block_rows: int, start_offset: int
) -> Items:
    """Parses a split's decompressed content, which begins at `start_offset` in the file."""
    text: TextFormat = split.info.details
    dialect = text.dialect
    if dialect is None:
        return
    if split.start == 0 and state.position == Position():  # A resumed task is past the header.
        state.position.offset = dialect.head_bytes
        state.position.lines = dialect.head_lines
    rules = replace(dialect.rules, pad_short_rows=state.pad_short_rows)
    with ExitStack() as stack:
        if dialect.encoding:
            content = Utf8Stream(content, dialect.encoding)
        if state.spare_core and split.is_sequential:
            ahead_bytes = block_rows * split.schema.row_bytes(READ_AHEAD_CELL_BYTES)
            content = stack.enter_context(ReadAhead(content, ahead_bytes))
        yield from parse_text(
            state.backend,
            content,
            rules,
            block_rows,
            state.position,
            partial(locate_line, split.file, start_offset),
            split.schema,
            skip_bad_rows=state.skip_bad_rows,
        )


def _shortest_row_bytes(split: InputSplit, state: ReadState) -> int:
    """Returns the fewest bytes that a row can have. A complete row has one for each field."""
    dialect = split.info.details.dialect
    if dialect is None or state.pad_short_rows:
        return SHORTEST_LINE_BYTES
    return len(dialect.rules.roles)


def _can_seek(file: RawFile) -> bool:
    if file.member:
        return False
    # A server that ignores Range would send the whole start of the file again for each range.
    return isinstance(file.path, Path) or file.path.serves_ranges


def _line_start(source: Any, offset: int) -> int:
    """Returns where the first line at or after `offset` starts, so that adjacent ranges agree."""
    if offset == 0:
        return 0
    source.seek(offset - 1)
    return offset - 1 + len(source.readline(MAX_LINE_BYTES + 1))


def locate_line(file: RawFile, start_offset: int, line_in_split: int) -> str:
    """Names the file and its line. That takes a count of all the lines before the split."""
    lines_before = 0
    with file.path.open("rb") as source:
        for offset in range(0, start_offset, CHUNK_BYTES):
            lines_before += source.read(min(CHUNK_BYTES, start_offset - offset)).count(b"\n")
    return f"{file}, line {lines_before + line_in_split:,}"


def _explain_refusal(line: RejectedLine, rules: LineRules, schema: Schema) -> Problem | None:
    """Returns why the kernel refused a line, or None for a spreadsheet's empty row."""
    if not line.text.strip(BLANKS + rules.separator):
        return None
    problem = line_problem(line.text, rules, schema)
    if line.is_unfinished and not problem:
        problem = truncation_problem(line.text, rules, schema)
    assert problem, "the kernel refused a line that the rules allow"
    return problem


def _check_no_header_is_missing(dialects: dict[str, Dialect]) -> None:
    """Raises a DataError if one file has no header while another's header reorders the columns.

    Some writers put the header only in the first part file. The others would then be misread.
    """
    headerless = [file for file, dialect in dialects.items() if not dialect.head_lines]
    if not headerless:
        return
    for file, dialect in dialects.items():
        roles = [role for role in dialect.rules.roles if role >= LABEL_ROLE]
        if roles != sorted(roles):
            raise DataError(
                f"{headerless[0]} has no header, and {file} has its columns in an unusual order.\n"
                "Write the header into every part file."
            )
