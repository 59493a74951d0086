"""Reads JSON lines with DuckDB. Every value is read as text, so a key may change its type."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.backends.text import RecordRules
from clickmill.sources.logs import sql
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.categories import parse_lists
from clickmill.sources.logs.cells import Cells, as_mask
from clickmill.sources.logs.formats.base import Batches, fold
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
        with closing(self.chunks(split, state)) as chunks:
            for chunk in chunks:
                lines = _lines_of(chunk)
                bad_rows = BadRows(len(lines))
                texts = Cells.one_for_each_row("1", lines, bad_rows).decoded()
                values = self._values(texts, set(names.values()), bad_rows)
                columns = {name: self._typed(values[key], key) for name, key in names.items()}
                yield self.batch(split, chunk, pa.table(columns), bad_rows)

    def _values(self, lines: pa.Array, columns: set[str], bad_rows: BadRows) -> dict[str, pa.Array]:
        """Returns each column's texts. The lines that lack one are searched for other spellings."""
        usual = {column: [self.paths.get(column, (column,))] for column in columns}
        values, is_bad = _extract(lines, usual)
        bad_rows.report(np.flatnonzero(is_bad), lambda _: _NOT_AN_OBJECT)
        gaps = {column: texts for column, texts in values.items() if texts.null_count}
        if not gaps:
            return values
        has_gap = np.any([arrow_null_mask(texts) for texts in gaps.values()], axis=0)
        spellings = _find_spellings(lines.filter(has_gap & ~is_bad), set(map(fold, gaps)))
        known = set(self.paths.values())
        others = {
            column: paths
            for column in gaps
            if (paths := sorted(spellings[fold(column)] - known - set(usual[column])))
        }
        if others:
            for column, texts in _extract(lines, others)[0].items():
                values[column] = pc.coalesce(values[column], texts)
        return values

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
    """Returns the keys of each column in the first lines, and the columns that hold arrays.

    Keys that differ only in letter case are one column, unless some object has both.
    """
    paths: dict[str, KeyPath] = {}
    with_arrays = set()
    distinct: set[str] = set()
    text = head.text[head.mark_bytes :]
    for line in text[: max(SAMPLE_BYTES, text.find(b"\n"))].splitlines():
        with suppress(ValueError, RecursionError):  # Reading the file reports a bad line.
            in_line: dict[str, str] = {}
            for path, value in _leaves(json.loads(line), ()):
                name = ".".join(path)
                paths.setdefault(name, path)
                if (twin := in_line.setdefault(fold(name), name)) != name:
                    distinct |= {name, twin}
                if isinstance(value, list):
                    with_arrays.add(name)
    first: dict[str, str] = {}
    column_of = {
        name: name if name in distinct else first.setdefault(fold(name), name) for name in paths
    }
    columns = {name: path for name, path in paths.items() if column_of[name] == name}
    return columns, frozenset(column_of[name] for name in with_arrays)


def _extract(
    lines: pa.Array, paths: Mapping[str, Sequence[KeyPath]]
) -> tuple[dict[str, pa.Array], Array]:
    """Returns each column's first value among its paths, and whether each line is no object."""
    all_paths = list(dict.fromkeys(chain.from_iterable(paths.values())))
    indices = {path: index for index, path in enumerate(all_paths)}
    expression = (
        "CASE WHEN starts_with(ltrim(line, ' \t'), '{') THEN "
        f"TRY(json_extract_string(line, [{', '.join(map(_pointer, all_paths))}])) END"
    )
    rows = sql.select(expression, pa.table({"line": lines}))
    values = {
        column: pc.coalesce(*(pc.list_element(rows, indices[path]) for path in column_paths))
        for column, column_paths in paths.items()
    }
    return values, arrow_null_mask(rows)


def _find_spellings(lines: pa.Array, names: Collection[str]) -> dict[str, set[KeyPath]]:
    """Returns the paths under which the objects have each of these folded names.

    A dot in a name may be part of a key, or lead into a nested object.
    """
    spellings: dict[str, set[KeyPath]] = {name: set() for name in names}
    prefixes = {name[:index] for name in names for index, mark in enumerate(name) if mark == "."}
    parents: list[KeyPath] = [()]
    while parents:
        parent = parents.pop()
        keys = sql.select(f"json_keys(line, {_pointer(parent)})", pa.table({"line": lines}))
        for key in pc.unique(pc.list_flatten(keys)).to_pylist():
            path = (*parent, key)
            name = fold(".".join(path))
            if name in spellings:
                spellings[name].add(path)
            if name in prefixes:
                parents.append(path)
    return spellings


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            key.encode()  # This raises a ValueError for half of a surrogate pair.
            yield from _leaves(child, (*path, key))
    elif path:
        yield path, value


def _pointer(path: KeyPath) -> str:
    """Returns a JSON Pointer (RFC 6901) as SQL. No character of a key has a meaning in one."""
    keys = (key.replace("~", "~0").replace("/", "~1") for key in path)
    return sql.quote_text("".join(f"/{key}" for key in keys) or "$")


def _lines_of(chunk: TextChunk) -> pa.Array:
    offsets = np.append(np.int32(0), chunk.records.ends)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(chunk.data)]
    lines = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
    return lines if chunk.records.is_row.all() else lines.filter(chunk.records.is_row)
