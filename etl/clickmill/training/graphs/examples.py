"""This module divides a graph's labels or edges for training, early stopping and validation.

Trainers get labels and edges only from the files that it writes, so they cannot see held-out ones.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.graphs.edge_draws import edge_draws
from clickmill.graphs.lists import Entries, NodeLists, array_writer, write_lists
from clickmill.graphs.stored import NO_CLASS, Graph
from clickmill.training.graphs.plan import HOLDOUT, TRAINING, VALIDATION

NODE_HOLDOUT_SHARE = 0.1
EDGE_HOLDOUT_SHARE = 0.05
"""The holdout takes about this share of the edges that do not validate."""
MAX_HOLDOUT_EXAMPLES = 20_000
MAX_NEGATIVE_DRAWS = 20
"""A held-out edge is not scored if this many draws find no node that is not a neighbour."""


def write_node_examples(graph: Graph, folder: Path, valid_fraction: float, seed: int) -> None:
    """Writes the three files of examples for `classify`. The split ignores the partition."""
    classes = graph.classes
    labelled = np.random.default_rng(seed).permutation(np.flatnonzero(classes != NO_CLASS))
    valid_count = round(valid_fraction * len(labelled))
    holdout_count = round(NODE_HOLDOUT_SHARE * (len(labelled) - valid_count))
    holdout_count = min(max(1, holdout_count), MAX_HOLDOUT_EXAMPLES)
    validation, holdout, training = np.split(labelled, [valid_count, valid_count + holdout_count])
    is_training = np.zeros(len(classes), np.bool_)
    is_training[training] = True
    order = graph.nodes_by_part()
    files = {TRAINING: order[is_training[order]], HOLDOUT: holdout, VALIDATION: validation}
    for name, nodes in files.items():
        with array_writer(folder / name, np.uint32, 2) as append:
            append(np.column_stack([nodes, classes[nodes]]))


def write_edge_examples(
    graph: Graph, folder: Path, edges_folder: Path, valid_fraction: float, seed: int
) -> None:
    """Writes the three files of examples for `link`, and the lists of the training edges alone."""
    holdout_share = EDGE_HOLDOUT_SHARE * (1 - valid_fraction)
    held_out = valid_fraction + min(holdout_share, MAX_HOLDOUT_EXAMPLES / graph.metadata.edges)
    edges = graph.edges
    write_lists(edges_folder, edges.node_count, _training_entries(edges, held_out, seed))

    with array_writer(folder / TRAINING, np.uint32, 2) as append:
        for chunk in NodeLists.open(edges_folder).chunks(graph.nodes_by_part()):
            append(_pairs(chunk))
    random = np.random.default_rng(seed)
    with ExitStack() as stack:
        add_validation = stack.enter_context(array_writer(folder / VALIDATION, np.uint32, 3))
        add_holdout = stack.enter_context(array_writer(folder / HOLDOUT, np.uint32, 3))
        for pairs in map(_pairs, edges.chunks()):
            draws = edge_draws(pairs[:, 0], pairs[:, 1], seed)
            is_valid = draws < valid_fraction
            add_validation(_with_negatives(graph, pairs[is_valid], random))
            add_holdout(_with_negatives(graph, pairs[~is_valid & (draws < held_out)], random))


def turn_edges(pairs: Array, first_target: int, random: np.random.Generator) -> Array:
    """Returns the edges with the end second that a negative is to replace.

    Between two columns, that is the second column's. Otherwise it is either, at random.
    """
    if first_target:
        return pairs
    return np.where(random.random((len(pairs), 1)) < 0.5, pairs, pairs[:, ::-1])


def draw_negatives(
    count: int, first_target: int, node_count: int, random: np.random.Generator
) -> Array:
    """Returns random nodes of the kind that the second end of an edge is."""
    return random.integers(first_target, node_count, count, np.uint32)


def _pairs(chunk: Entries) -> Array:
    """Returns each edge once, with its lower node first."""
    is_first = chunk.nodes < chunk.items
    return np.column_stack([chunk.nodes[is_first], chunk.items[is_first]])


def _training_entries(edges: NodeLists, held_out_share: float, seed: int) -> Iterator[Entries]:
    for chunk in edges.chunks():
        is_kept = edge_draws(chunk.nodes, chunk.items, seed) >= held_out_share
        yield Entries(*(each[is_kept] for each in chunk))


def _with_negatives(graph: Graph, pairs: Array, random: np.random.Generator) -> Array:
    """Adds a node to each edge that has no edge to the first end, in the whole graph."""
    edges, first_target = graph.edges, graph.metadata.first_target
    examples = np.column_stack([turn_edges(pairs, first_target, random), pairs[:, 0]])
    pending = np.arange(len(examples))
    for _ in range(MAX_NEGATIVE_DRAWS):
        sources = examples[pending, 0]
        negatives = draw_negatives(len(pending), first_target, edges.node_count, random)
        examples[pending, 2] = negatives
        is_edge = host().has_edges(edges.offsets, edges.items, sources, negatives)
        pending = pending[is_edge | (sources == negatives)]
    return np.delete(examples, pending, axis=0)
