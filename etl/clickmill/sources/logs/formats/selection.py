"""Recognizes the format of one file of a user's log from its first bytes."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from clickmill.backends.parquet_chunks import PARQUET_MAGIC
from clickmill.errors import DataError
from clickmill.log_schema import FileSettings
from clickmill.sources import compression
from clickmill.sources.file_format import FileProbe, nested_format_error
from clickmill.sources.logs.formats import json_lines
from clickmill.sources.logs.formats.base import LogFile
from clickmill.sources.logs.formats.delimited import DelimitedFile
from clickmill.sources.logs.formats.dialects import find_dialect, guess_dialect
from clickmill.sources.logs.formats.parquet import ParquetLogFile
from clickmill.sources.logs.formats.records import UTF8, TextHead
from clickmill.sources.problems import separator_name
from clickmill.sources.text.decoding import check_no_wide_characters

BINARY_CHECK_BYTES = 1 << 10


def recognize(
    probe: FileProbe,
    settings: FileSettings,
    wanted: Collection[str] | None,
    labels: Collection[str] = (),
) -> LogFile:
    """Returns the file's format and columns.

    `wanted` are the columns that a schema reads, or None if there is no schema yet. `labels` are
    the columns that the labels come from.
    """
    file = probe.file
    if probe.first_bytes.startswith(PARQUET_MAGIC):
        if probe.is_wrapped:  # Reading Parquet takes random access.
            raise nested_format_error(file, "Parquet")
        return ParquetLogFile.inspect(file)
    if inner_format := compression.detect_format(probe.head.content):
        raise nested_format_error(file, inner_format)

    head = TextHead.of(file, probe.head, settings.encoding)
    _refuse_other_formats(head, str(file))
    # A remote file is not cut, because finding the cuts would download it a second time.
    is_plain = isinstance(file.path, Path) and not probe.is_wrapped and head.encoding == UTF8
    common: dict[str, Any] = {
        "file": file,
        "codecs": probe.head.codecs,
        "is_sequential": not is_plain,
        "encoding": head.encoding,
    }
    if json_lines.is_json_lines(head):
        paths, list_columns = json_lines.find_keys(head)
        return json_lines.JsonLinesFile(
            **common,
            columns=tuple(paths),
            description="JSON lines",
            expected_rows=head.expected_rows(json_lines.RULES, head.mark_bytes),
            may_omit_columns=True,
            rules=json_lines.RULES,
            head_bytes=head.mark_bytes,
            paths=paths,
            list_columns=list_columns,
        )

    if wanted is None:
        dialect = guess_dialect(head, settings, labels)
    else:
        dialect = find_dialect(head, settings, wanted, labels, str(file))
    header = "a header" if dialect.has_header else "no header"
    return DelimitedFile(
        **common,
        columns=dialect.columns,
        description=f"text with {separator_name(dialect.rules.separator)} separators, {header}",
        expected_rows=head.expected_rows(dialect.rules, dialect.head_bytes),
        rules=dialect.rules,
        head_bytes=dialect.head_bytes,
        head_lines=dialect.head_lines,
        has_header=dialect.has_header,
        decimal_commas=frozenset(
            name for index, name in enumerate(dialect.columns) if index in dialect.decimal_commas
        ),
    )


def _refuse_other_formats(head: TextHead, source: str) -> None:
    check_no_wide_characters(head.text, source)
    start = head.text[head.mark_bytes : BINARY_CHECK_BYTES]
    if b"\0" in start:
        raise DataError(f"{source} is not text or Parquet.\nSave it as CSV, JSON lines or Parquet.")
    if b"".join(start.split()).startswith(b'[{"'):
        raise DataError(
            f"{source} is one JSON array.\nWrite one object in each line instead, as "
            "`jq -c '.[]'` does."
        )
