"""`graph neighbours` compares one node's vector with all others, a batch at a time."""

import heapq
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.errors import UsageError
from clickmill.graphs.vectors import VECTORS_FILE, VectorsFile, vectors_of
from clickmill.jobs.command import Invocation
from clickmill.jobs.graph_neighbours.options import GraphNeighboursOptions
from clickmill.jobs.graph_neighbours.result import GraphNeighboursResult, Neighbour
from clickmill.jobs.lifecycle import open_session
from clickmill.sources.logs.cells import WHOLE_FLOAT, as_mask
from clickmill.sources.logs.formats.base import match_columns
from clickmill.sources.problems import quote_value
from clickmill.workspace.layout import GRAPH

_COLUMNS = "node", "column", "embedding"


def execute(invocation: Invocation[GraphNeighboursOptions]) -> GraphNeighboursResult:
    """Returns the nodes whose vectors have the highest cosine with that of the named one."""
    if len(invocation.inputs) != 1:
        raise UsageError("Name one node.")
    options = invocation.options
    with open_session(invocation) as session:
        file = VectorsFile(session.layout.root / GRAPH / VECTORS_FILE)
        node, column, vector = _find_node(file, invocation.inputs[0].strip())
        listed = _listed_column(file, options.column) if options.column else column
        # One more is kept, since the node itself may be among them.
        candidates = _candidates(file, vector, listed, options.top + 1)
        others = (each for each in candidates if (each.node, each.column) != (node, column))
        nearest = heapq.nlargest(options.top, others, key=lambda each: each.similarity)
    return GraphNeighboursResult(node=node, column=column, neighbours=tuple(nearest))


def _find_node(file: VectorsFile, name: str) -> tuple[str, str | None, Array]:
    """Returns the name, the column and the vector of the node that is VALUE or COLUMN=VALUE."""
    prefix, _, value = name.partition("=")
    named_column = _stored_column(file, prefix)
    name, value = (re.sub(WHOLE_FLOAT, r"\1", each) for each in (name, value))
    as_named, as_value = [], []
    for batch in file.batches(*_COLUMNS):
        for row in np.flatnonzero(as_mask(pc.is_in(batch["node"], pa.array([name, value])))):
            node, column = batch["node"][row].as_py(), batch["column"][row].as_py()
            found = node, column, vectors_of(batch)[row].copy()
            if named_column and (node, column) == (value, named_column):
                as_named.append(found)
            elif node == name:
                as_value.append(found)
    matches = as_named or as_value
    if not matches:
        remedy = "Check its spelling."
        if file.origin.days:
            remedy += " A value is a node only if it is in a vocabulary, and has a click."
        raise UsageError(f"{file.path} has no node {quote_value(name)}.\n{remedy}")
    if len(matches) > 1:
        choices = " or ".join(quote_value(f"{column}={node}") for node, column, _ in matches)
        raise UsageError(f"Both columns have the value {quote_value(name)}.\nWrite {choices}.")
    return matches[0]


def _listed_column(file: VectorsFile, name: str) -> str:
    columns = file.origin.columns
    if not columns:
        raise UsageError("The graph's nodes are all of one kind.\nLeave out --column.")
    if not (column := _stored_column(file, name)):
        raise UsageError(f"The graph has no column {name}.\nUse {' or '.join(columns)}.")
    return column


def _stored_column(file: VectorsFile, name: str) -> str | None:
    """Returns what the file has in `column` for the values of a column, if it has those."""
    columns = file.origin.columns
    match = match_columns([name], columns, "The graph").get(name)
    return columns[0] if match and file.origin.shares_values else match


def _candidates(
    file: VectorsFile, vector: Array, column: str | None, count: int
) -> Iterator[Neighbour]:
    """Yields the nearest `count` nodes of each batch."""
    for batch in file.batches(*_COLUMNS):
        if column:
            batch = batch.filter(pc.equal(batch["column"], column))
        if not len(batch):
            continue
        vectors = vectors_of(batch)
        norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(vector)
        cosines = vectors @ vector / np.maximum(norms, np.finfo(np.float32).tiny)
        for row in np.argsort(-cosines, kind="stable")[:count]:
            node = batch["node"][row].as_py()
            yield Neighbour(node=node, column=column, similarity=float(cosines[row]))
