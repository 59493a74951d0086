"""Reads JSON lines with DuckDB. Every value is read as text, so a key may change its type."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.backends.text import RecordRules
from clickmill.sources.logs import sql
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.categories import parse_lists
from clickmill.sources.logs.cells import Cells, as_mask
from clickmill.sources.logs.formats.base import Batches
from clickmill.sources.logs.formats.records import TextChunk, TextFile, TextHead
from clickmill.sources.problems import Problem
from clickmill.sources.readers.base import InputSplit, ReadState
from clickmill.storage.arrow import arrow_null_mask

RULES = RecordRules(separator=b" ", quote=b"")
"""JSON escapes the line breaks within its strings, so every line is a record."""
SAMPLE_BYTES = 1 << 20

_NOT_AN_OBJECT = Problem(
    "1", "the line is not a JSON object", "Write one whole object in each line."
)

KeyPath = tuple[str, ...]
"""The keys that lead to a value through nested objects. Its column's name joins them with dots."""


@dataclass(frozen=True, kw_only=True)
class JsonLinesFile(TextFile):
    """A file with one JSON object in each line. A key that an object lacks is a missing cell."""

    paths: Mapping[str, KeyPath]
    """The keys of each of `columns`."""
    list_columns: frozenset[str]
    """The columns that held arrays in the first lines."""

    def read(self, split: InputSplit, state: ReadState, names: Mapping[str, str]) -> Batches:
        paths = {actual: self._possible_paths(actual) for actual in names.values()}
        indices = {path: index for index, path in enumerate(chain.from_iterable(paths.values()))}
        pointers = [_pointer(path) for path in chain.from_iterable(paths.values())]
        expression = (
            "CASE WHEN starts_with(ltrim(line, ' \t'), '{') THEN "
            f"TRY(json_extract_string(line, [{', '.join(map(sql.quote_text, pointers))}])) END"
        )
        with closing(self.chunks(split, state)) as chunks:
            for chunk in chunks:
                lines = _lines_of(chunk)
                bad_rows = BadRows(len(lines))
                texts = Cells("1", lines, np.arange(1, len(lines) + 1), bad_rows).decoded()
                rows = sql.select(expression, pa.table({"line": texts}))
                bad_rows.report(np.flatnonzero(arrow_null_mask(rows)), lambda _: _NOT_AN_OBJECT)
                columns = {}
                for name, actual in names.items():
                    found = [pc.list_element(rows, indices[path]) for path in paths[actual]]
                    columns[name] = self._typed(pc.coalesce(*found), actual)
                yield self.batch(split, chunk, pa.table(columns), bad_rows)

    def _possible_paths(self, column: str) -> list[KeyPath]:
        """Returns where a column may be. If the first lines lack it, its dots may mean nesting."""
        if column in self.paths:
            return [self.paths[column]]
        return list(dict.fromkeys([(column,), tuple(column.split("."))]))

    def _typed(self, texts: pa.Array, column: str) -> pa.Array:
        """Returns a column of arrays as lists. If it has other values too, it stays text."""
        if column in self.list_columns and as_mask(pc.starts_with(texts.drop_null(), "[")).all():
            return parse_lists(texts)
        return texts


def is_json_lines(head: TextHead) -> bool:
    """Returns whether the text starts as a JSON object with a key does."""
    text = head.text[head.mark_bytes : SAMPLE_BYTES].lstrip()
    return text.startswith(b"{") and text[1:].lstrip()[:1] in (b'"', b"}")


def find_keys(head: TextHead) -> tuple[dict[str, KeyPath], frozenset[str]]:
    """Returns the keys of each column in the first lines, and the columns that hold arrays."""
    paths: dict[str, KeyPath] = {}
    list_columns = set()
    text = head.text[head.mark_bytes :]
    for line in text[: max(SAMPLE_BYTES, text.find(b"\n"))].splitlines():
        with suppress(ValueError, RecursionError):  # Reading the file reports a bad line.
            for path, value in _leaves(json.loads(line), ()):
                paths.setdefault(".".join(path), path)
                if isinstance(value, list):
                    list_columns.add(".".join(path))
    return paths, frozenset(list_columns)


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            key.encode()  # This raises a ValueError for half of a surrogate pair.
            yield from _leaves(child, (*path, key))
    elif path:
        yield path, value


def _pointer(path: KeyPath) -> str:
    """Returns a JSON Pointer (RFC 6901), in which no character of a key has a special meaning."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)


def _lines_of(chunk: TextChunk) -> pa.Array:
    offsets = np.append(np.int32(0), chunk.records.ends)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(chunk.data)]
    lines = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
    return lines if chunk.records.is_row.all() else lines.filter(chunk.records.is_row)
