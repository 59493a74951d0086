"""This module draws the neighbourhoods from which GraphSAGE computes some nodes' vectors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.graphs.edge_draws import edge_keys
from clickmill.graphs.lists import NodeLists


class Neighbourhood(NamedTuple):
    """Some first nodes, and the nodes within a few hops of them that were drawn."""

    nodes: Array
    """The distinct nodes, in the order of the hops at which they were found."""
    first_indices: Array
    """The index in `nodes` of each node that was asked for."""
    hop_ends: list[int]
    """The number of nodes that had been found before each hop."""
    offsets: Array
    """The position in `neighbours` at which each node's start. Those of the last hop have none."""
    neighbours: Array
    """The drawn neighbours, as indices in `nodes`."""
    weights: Array
    """The weights of those edges, which add up to 1 for each node."""


class NeighbourSampler:
    """A sampler of neighbourhoods, for one thread at a time."""

    def __init__(self, edges: NodeLists, fan_out: Sequence[int]) -> None:
        self._edges = edges
        self._fan_out = fan_out
        self._numbers = np.zeros(edges.node_count, np.int32)
        """Each node's index in the current sample plus one. It is all zeros between samples."""

    def sample(
        self, first_nodes: Array, random: np.random.Generator, hidden: Array | None = None
    ) -> Neighbourhood:
        """Returns a neighbourhood in which each node has drawn once, at the hop that found it.

        `hidden` has the `edge_keys` of edges between first nodes that must not be drawn.
        """
        frontier, first_indices = host().number_nodes(first_nodes, self._numbers, 0)
        found, hop_ends = [frontier], []
        hops: list[tuple[Array, Array, Array]] = []
        for fan_out in self._fan_out:
            hop_ends.append(sum(map(len, found)))
            seed = int(random.integers(2**63))
            counts, positions = host().sample_entries(self._edges.offsets, frontier, fan_out, seed)
            drawn, weights = self._edges.items.take(positions), self._edges.weights.take(positions)
            owners = np.arange(len(frontier)).repeat(counts)
            if hidden is not None and not hops:
                is_kept = ~_is_among(edge_keys(frontier[owners], drawn), hidden)
                owners, drawn, weights = owners[is_kept], drawn[is_kept], weights[is_kept]
                counts = np.bincount(owners, minlength=len(frontier))
            shares = weights / np.bincount(owners, weights)[owners]
            frontier, indices = host().number_nodes(drawn, self._numbers, hop_ends[-1])
            found.append(frontier)
            hops.append((counts, indices, shares.astype(np.float32)))
        nodes = np.concatenate(found)
        self._numbers[nodes] = 0
        counts, neighbours, weights = map(np.concatenate, zip(*hops, strict=True))
        offsets = np.append(0, np.cumsum(counts)).astype(np.int32)
        return Neighbourhood(nodes, first_indices, hop_ends, offsets, neighbours, weights)


def _is_among(keys: Array, others: Array) -> Array:
    """Returns what `np.isin` does, which would sort the many keys too."""
    ascending = np.sort(others)
    return np.asarray(ascending.take(ascending.searchsorted(keys), mode="clip") == keys)
