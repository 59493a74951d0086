"""This module validates a request's input tensors, and turns them into rows to score.

A request has raw lines, or the dense and sparse tensors of prepared rows, or else raw columns,
which raw_columns.py reads. It is validated before it joins a batch, so that a bad request cannot
make the others in that batch fail.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block
from clickmill.backends import host
from clickmill.backends.text import TEXT_PADDING
from clickmill.models.shape import ModelInputs
from clickmill.schema import LABEL_ROLE, MAX_LINE_BYTES, LineRules, Schema
from clickmill.serving import protocol
from clickmill.serving.protocol import (
    DENSE,
    LINES,
    SPARSE,
    HttpError,
    InferenceRequest,
    Tensor,
)
from clickmill.sources.problems import line_problem, quote_value

MIN_UNLABELLED_LINES = 2
"""Lines are taken to have no labels if at least this many start with neither 0 nor 1.

About two in three of Kaggle's rows do so without their label. A labelled line that lost a field
does so only if the label was that field.
"""
MIN_UNLABELLED_FRACTION = 0.25
"""Those lines must also make up at least this fraction of the request."""
MAX_QUOTED_INPUTS = 5
"""An error message names at most this many of a request's tensors."""

_NEWLINE = ord("\n")


@dataclass(slots=True)
class InputMatrices:
    """The two matrices that a model takes. They can be sliced and joined like a `Block`."""

    dense: Array
    """The dense values, as float32 with one row for each sample."""
    sparse: Array
    """The ids, as int32 with one row for each sample."""

    @classmethod
    def joined(cls, parts: Sequence["InputMatrices"]) -> "InputMatrices":
        """Returns the rows of all the parts, in order. A single part is not copied."""
        if len(parts) == 1:
            return parts[0]
        dense = np.concatenate([part.dense for part in parts])
        sparse = np.concatenate([part.sparse for part in parts])
        return cls(dense, sparse)

    def __len__(self) -> int:
        return len(self.sparse)

    def __getitem__(self, rows: slice) -> "InputMatrices":
        return InputMatrices(self.dense[rows], self.sparse[rows])


RequestRows = Block | InputMatrices
"""The rows of a request, which are either raw or already prepared."""


def has_raw_columns(request: InferenceRequest, inputs: ModelInputs) -> bool:
    """Returns whether a request's tensors are meant as raw columns."""
    names = {tensor.name for tensor in request.inputs}
    if log := inputs.schema.log:
        return names.issuperset(log.feature_inputs) or SPARSE not in names
    return names.isdisjoint(protocol.DATATYPES) and not names.isdisjoint(inputs.schema.features)


def read_request_rows(
    request: InferenceRequest, inputs: ModelInputs, max_rows: int, labelled: bool | None = None
) -> RequestRows:
    """Returns a request's rows, or raises an HttpError that says what is wrong with them.

    `labelled` is the server's setting for whether raw lines start with a label. The request's own
    parameter overrides it. If both are None, the number of fields in the first line decides.
    """
    tensors = {tensor.name: tensor for tensor in request.inputs}
    prepared_names = {DENSE, SPARSE} if inputs.dense else {SPARSE}
    has_duplicates = len(tensors) < len(request.inputs)
    if has_duplicates or tensors.keys() not in ({LINES}, prepared_names):
        names = ", ".join(quote_value(tensor.name) for tensor in request.inputs[:MAX_QUOTED_INPUTS])
        raw_form = "the raw columns" if inputs.schema.log else f"the raw columns, or {LINES}"
        raise HttpError(
            400,
            f"The inputs must be either {raw_form}, or {' and '.join(sorted(prepared_names))}. "
            f"They are: {names or 'none'}.",
        )
    if LINES not in tensors:
        return _read_prepared_rows(tensors, inputs, max_rows)
    line_count = protocol.count_rows(tensors[LINES], None, max_rows)
    if request.labelled is not None:
        labelled = request.labelled
    return _parse_lines(tensors[LINES], line_count, labelled, inputs.schema)


def _read_prepared_rows(
    tensors: Mapping[str, Tensor], inputs: ModelInputs, max_rows: int
) -> InputMatrices:
    """Returns the dense and sparse tensors as arrays, after checking their shapes and values."""
    row_count = protocol.count_rows(tensors[SPARSE], len(inputs.slot_columns), max_rows)
    if inputs.dense:
        if protocol.count_rows(tensors[DENSE], len(inputs.dense), max_rows) != row_count:
            raise HttpError(
                400, f"{DENSE} and {SPARSE} differ in shape: they must have as many rows."
            )
        dense = protocol.tensor_to_array(tensors[DENSE])
    else:
        dense = np.empty((row_count, 0), np.float32)
    sparse = protocol.tensor_to_array(tensors[SPARSE])
    # With few rows, `count_nonzero` is several times as fast as `all`.
    if np.count_nonzero(np.isfinite(dense)) < dense.size:
        row, column = np.argwhere(~np.isfinite(dense))[0]
        value = "NaN" if np.isnan(dense[row, column]) else "an infinite value"
        name = inputs.dense[column].name
        raise HttpError(400, f"{DENSE}, row {row + 1}, column {name}: {value} cannot be scored.")
    if invalid_id := inputs.find_invalid_id(sparse):
        row, problem = invalid_id
        raise HttpError(400, f"{SPARSE}, row {row + 1}, {problem}.")
    return InputMatrices(dense, sparse)


def _parse_lines(tensor: Tensor, line_count: int, labelled: bool | None, schema: Schema) -> Block:
    """Parses raw lines. Each may have its own separator, but all or none must have a label."""
    text, line_ends = _join_lines(tensor, line_count)
    block = Block.empty(schema, line_count, labelled=False)
    is_inferred = labelled is None
    if labelled is None:
        first_line = text[: line_ends[0]].tobytes() if line_count else b""
        labelled = first_line.count(_detect_separator(first_line)) >= len(schema.features)
    if np.count_nonzero(text == _NEWLINE) != line_count:  # Some line contains a line break.
        raise _first_line_error(text, line_ends, 0, labelled, is_inferred, schema)
    # The parser stops at a line that it cannot read, which may only have another separator.
    row = 0
    while row < line_count:
        start = int(line_ends[row - 1]) if row else 0
        separator = _detect_separator(text[start : line_ends[row] - 1].tobytes())
        rules = _line_rules(schema, separator, labelled)
        _, next_row, lines_read, _ = host().parse_lines(
            text, start, int(line_ends[-1]), schema, rules, block, row
        )
        rows_parsed = next_row - row
        if rows_parsed == 0 or lines_read > rows_parsed:  # The parser skips blank lines.
            raise _first_line_error(text, line_ends, row, labelled, is_inferred, schema)
        row = next_row
    if is_inferred and not labelled:
        _check_clearly_unlabelled(block, schema)
    return block


def _check_clearly_unlabelled(block: Block, schema: Schema) -> None:
    """Raises unless enough lines show that the request really has no labels.

    A labelled line that lost a field looks just like an unlabelled one that starts with 0 or 1.
    """
    # The keys of the values 0 and 1 differ only in their lowest bit.
    is_ambiguous = (block.keys[0] >> 1 == DENSE_ZERO_KEY >> 1) & ~block.missing[0]
    ambiguous_count = np.count_nonzero(is_ambiguous)
    min_clear_count = max(MIN_UNLABELLED_LINES, MIN_UNLABELLED_FRACTION * len(block))
    if ambiguous_count and len(block) - ambiguous_count < min_clear_count:
        raise HttpError(
            400,
            f"{LINES}, line {is_ambiguous.argmax() + 1}: it has {len(schema.features)} fields and "
            "starts with 0 or 1, so it may be a labelled line that lost a field. If these lines "
            'have no labels, give the request "parameters": {"labelled": false}, or start the '
            "server with --unlabelled.",
        )


def _join_lines(tensor: Tensor, line_count: int) -> tuple[Array, Array]:
    """Returns the lines as one padded array of bytes, and the offset after each line's newline."""
    prefixed_lines = tensor.data  # In binary data, each line is preceded by its length.
    if not isinstance(prefixed_lines, memoryview):
        lines = (line.encode(errors="replace") for line in protocol.json_values(tensor))
        prefixed_lines = protocol.join_elements(lines)
    text = np.zeros(len(prefixed_lines) + TEXT_PADDING, np.uint8)
    line_ends = np.empty(line_count, np.int64)
    if not host().join_lines(np.frombuffer(prefixed_lines, np.uint8), text, line_ends):
        raise HttpError(400, f"{LINES}: its binary data does not fit the shape [{line_count}].")
    return text, line_ends


@lru_cache(maxsize=64)
def _line_rules(schema: Schema, separator: bytes, labelled: bool) -> LineRules:
    """Returns the rules for lines that have the schema's fields in their usual order."""
    features = tuple(range(len(schema.features)))
    return LineRules(separator, (LABEL_ROLE, *features) if labelled else features)


def _detect_separator(line: bytes) -> bytes:
    """Returns a comma if the line has commas and no tab, and otherwise a tab."""
    return b"," if b"\t" not in line and b"," in line else b"\t"


def _first_line_error(
    text: Array, line_ends: Array, first_row: int, labelled: bool, is_inferred: bool, schema: Schema
) -> HttpError:
    """Returns the error for the first bad line from `first_row` on. There must be such a line."""
    for row in range(first_row, len(line_ends)):
        start = line_ends[row - 1] if row else 0
        line = text[start : line_ends[row] - 1].tobytes()
        location = f"{LINES}, line {row + 1}"
        if _NEWLINE in line or len(line) >= MAX_LINE_BYTES:
            return HttpError(
                400,
                f"{location}: it holds a line break or is over 64 KB long. Send one row in each.",
            )
        rules = _line_rules(schema, _detect_separator(line), labelled)
        if problem := line_problem(line, rules, schema):
            message = f"{location}, column {problem.column}: {problem.reason}."
            if is_inferred and not labelled:
                message += (
                    " It was read without a label, because line 1 has fewer than "
                    f"{len(schema.features) + 1} fields."
                )
            return HttpError(400, message)
    return HttpError(400, f"{LINES}, from line {first_row + 1} on: a line is blank.")
