"""Checks a request's inputs, before they can meet another's in a batch."""

from collections.abc import Sequence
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
    LENGTH_BYTES,
    LINES,
    SPARSE,
    HttpError,
    InferenceRequest,
    Tensor,
)
from clickmill.sources.problems import line_problem, shown

MIN_UNLABELLED_LINES, MIN_UNLABELLED_SHARE = 2, 0.25
"""A request shows that it has no labels if this many lines start with neither 0 nor 1.

About two in three of Kaggle's rows do so without their label. A labelled line that lost a field
does so only if the label was that field.
"""

_NEWLINE = ord("\n")


@dataclass(slots=True)
class Prepared:
    dense: Array
    sparse: Array

    @classmethod
    def joined(cls, parts: Sequence["Prepared"]) -> "Prepared":
        if len(parts) == 1:
            return parts[0]
        dense, sparse = [each.dense for each in parts], [each.sparse for each in parts]
        return cls(np.concatenate(dense), np.concatenate(sparse))

    def __len__(self) -> int:
        return len(self.sparse)

    def __getitem__(self, rows: slice) -> "Prepared":
        return Prepared(self.dense[rows], self.sparse[rows])


Rows = Block | Prepared


def rows_of(
    request: InferenceRequest, inputs: ModelInputs, most: int, labelled: bool | None = None
) -> Rows:
    """`labelled` is the server's setting, which the request's own parameter overrides."""
    tensors = {tensor.name: tensor for tensor in request.inputs}
    names = {DENSE, SPARSE} if inputs.dense else {SPARSE}
    if len(tensors) < len(request.inputs) or tensors.keys() not in ({LINES}, names):
        given = ", ".join(shown(tensor.name) for tensor in request.inputs[:5]) or "none"
        raise HttpError(
            400,
            f"The inputs must be either {LINES}, or {' and '.join(sorted(names))}. "
            f"They are: {given}.",
        )
    if LINES in tensors:
        count = protocol.count_rows(tensors[LINES], None, most)
        if request.labelled is not None:
            labelled = request.labelled
        return _parsed(tensors[LINES], count, labelled, inputs.schema)
    rows = protocol.count_rows(tensors[SPARSE], len(inputs.sparse), most)
    if inputs.dense and protocol.count_rows(tensors[DENSE], len(inputs.dense), most) != rows:
        raise HttpError(400, f"{DENSE} and {SPARSE} differ in shape: they must have as many rows.")
    dense = (
        protocol.tensor_to_array(tensors[DENSE])
        if inputs.dense
        else np.empty((rows, 0), np.float32)
    )
    sparse = protocol.tensor_to_array(tensors[SPARSE])
    # Counting is several times as quick as `all`, for few rows.
    if np.count_nonzero(np.isfinite(dense)) < dense.size:
        row, at = np.argwhere(~np.isfinite(dense))[0]
        what = "NaN" if np.isnan(dense[row, at]) else "an infinite value"
        raise HttpError(
            400, f"{DENSE}, row {row + 1}, column {inputs.dense[at].name}: {what} cannot be scored."
        )
    if problem := inputs.find_invalid_id(sparse):
        raise HttpError(400, f"{SPARSE}, row {problem[0] + 1}, {problem[1]}.")
    return Prepared(dense, sparse)


def _parsed(tensor: Tensor, count: int, labelled: bool | None, schema: Schema) -> Block:
    """Each line may have its own separator, but either all have a label or none has."""
    text, ends = _joined(tensor, count)
    block, row, is_inferred = Block.empty(schema, count, labelled=False), 0, labelled is None
    if labelled is None:
        first_line = text[: ends[0] if count else 0].tobytes()
        labelled = first_line.count(_separator_of(first_line)) >= len(schema.features)
    if np.count_nonzero(text == _NEWLINE) != count:
        raise _first_fault(text, ends, 0, labelled, is_inferred, schema)
    while row < count:
        start = int(ends[row - 1]) if row else 0
        rules = _rules(schema, _separator_of(text[start : ends[row] - 1].tobytes()), labelled)
        _, after, passed, _ = host().parse_lines(
            text, start, int(ends[-1]), schema, rules, block, row
        )
        if after == row or passed > after - row:
            raise _first_fault(text, ends, row, labelled, is_inferred, schema)
        row = after
    if is_inferred and not labelled:
        _refuse_possible_labels(block, schema)
    return block


def _refuse_possible_labels(block: Block, schema: Schema) -> None:
    """A labelled line that lost a field looks just like an unlabelled one starting with 0 or 1."""
    may_be_label = (block.keys[0] >> 1 == DENSE_ZERO_KEY >> 1) & ~block.missing[0]
    doubtful = np.count_nonzero(may_be_label)
    needed = max(MIN_UNLABELLED_LINES, MIN_UNLABELLED_SHARE * len(block))
    if doubtful and len(block) - doubtful < needed:
        raise HttpError(
            400,
            f"{LINES}, line {may_be_label.argmax() + 1}: it has {len(schema.features)} fields and "
            "starts with 0 or 1, so it may be a labelled line that lost a field. If these lines "
            'have no labels, give the request "parameters": {"labelled": false}, or start the '
            "server with --unlabelled.",
        )


def _joined(tensor: Tensor, count: int) -> tuple[Array, Array]:
    """The lines as one text, and where each ends."""
    framed = tensor.data
    if not isinstance(framed, memoryview):
        lines = (line.encode(errors="replace") for line in protocol.json_values(tensor))
        framed = b"".join(len(line).to_bytes(LENGTH_BYTES, "little") + line for line in lines)
    text, ends = np.zeros(len(framed) + TEXT_PADDING, np.uint8), np.empty(count, np.int64)
    if not host().join_lines(np.frombuffer(framed, np.uint8), text, ends):
        raise HttpError(400, f"{LINES}: its binary data does not fit the shape [{count}].")
    return text, ends


@lru_cache(maxsize=64)
def _rules(schema: Schema, separator: bytes, labelled: bool) -> LineRules:
    """Returns the rules for lines that have the schema's fields in their usual order."""
    features = tuple(range(len(schema.features)))
    return LineRules(separator, (LABEL_ROLE, *features) if labelled else features)


def _separator_of(line: bytes) -> bytes:
    return b"," if b"\t" not in line and b"," in line else b"\t"


def _first_fault(
    text: Array, ends: Array, first: int, labelled: bool, is_inferred: bool, schema: Schema
) -> HttpError:
    for row in range(first, len(ends)):
        line = text[ends[row - 1] if row else 0 : ends[row] - 1].tobytes()
        place, rules = f"{LINES}, line {row + 1}", _rules(schema, _separator_of(line), labelled)
        if _NEWLINE in line or len(line) >= MAX_LINE_BYTES:
            return HttpError(
                400, f"{place}: it holds a line break or is over 64 KB long. Send one row in each."
            )
        if problem := line_problem(line, rules, schema):
            message = f"{place}, column {problem.column}: {problem.reason}."
            if is_inferred and not labelled:
                message += (
                    " It was read without a label, because line 1 has fewer than "
                    f"{len(schema.features) + 1} fields."
                )
            return HttpError(400, message)
    return HttpError(400, f"{LINES}, from line {first + 1} on: a line is blank.")
