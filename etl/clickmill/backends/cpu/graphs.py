"""This module samples the neighbours of a graph's nodes, and searches its adjacency lists."""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import prefetch_range
from clickmill.backends.cpu.jit import INT, kernel, reads, writes
from clickmill.splitmix import INCREMENT, MIX_FIRST, MIX_SECOND

PREFETCH_ENTRIES = 16
"""Nodes and edges are scattered in memory, so the kernels prefetch this many ahead."""


def sample_entries(offsets: Array, nodes: Array, fan_out: int, seed: int) -> tuple[Array, Array]:
    """Returns how many entries it drew from each node's list, and the positions of those entries.

    A list of at most `fan_out` entries is taken whole. A longer one is sampled without replacement.
    """
    counts = np.empty(len(nodes), np.int32)
    positions = np.empty(len(nodes) * fan_out, np.int64)
    return counts, positions[: _sample(offsets, nodes, fan_out, seed, counts, positions)]


@kernel((reads("int64"), reads("uint32"), INT, INT, writes("int32"), writes("int64")))
def _sample(
    offsets: Array, nodes: Array, fan_out: int, seed: int, counts: Array, positions: Array
) -> int:
    """Draws by Floyd's algorithm, whose time does not depend on the length of a list."""
    state = uint64(seed)
    size = 0
    for index in range(len(nodes)):
        prefetch_range(offsets, int(nodes[min(index + PREFETCH_ENTRIES, len(nodes) - 1)]), 2)
        start, stop = offsets[nodes[index]], offsets[int(nodes[index]) + 1]
        first = size
        if stop - start <= fan_out:
            for position in range(start, stop):
                positions[size] = position
                size += 1
        else:
            for last in range(stop - fan_out, stop):
                state += INCREMENT
                bits = (state ^ (state >> uint64(30))) * MIX_FIRST
                bits = (bits ^ (bits >> uint64(27))) * MIX_SECOND
                # Multiplying and shifting scales 32 bits to the range without a division.
                drawn = start + np.int64(((bits >> uint64(32)) * uint64(last - start + 1)) >> 32)
                is_repeat = False
                for earlier in range(first, size):
                    is_repeat |= positions[earlier] == drawn
                positions[size] = last if is_repeat else drawn
                size += 1
        counts[index] = size - first
    return size


def number_nodes(nodes: Array, numbers: Array, known_count: int) -> tuple[Array, Array]:
    """Returns the nodes that are new to a sample, and the index that each given node has in it.

    `numbers` has each node's index plus one, or 0 if it is not among the `known_count` so far.
    """
    new_nodes = np.empty(len(nodes), np.uint32)
    indices = np.empty(len(nodes), np.int32)
    return new_nodes[: _number(nodes, numbers, known_count, new_nodes, indices)], indices


@kernel((reads("uint32"), writes("int32"), INT, writes("uint32"), writes("int32")))
def _number(
    nodes: Array, numbers: Array, known_count: int, new_nodes: Array, indices: Array
) -> int:
    count = 0
    for index in range(len(nodes)):
        prefetch_range(numbers, int(nodes[min(index + PREFETCH_ENTRIES, len(nodes) - 1)]), 1)
        node = nodes[index]
        if not numbers[node]:
            new_nodes[count] = node
            count += 1
            numbers[node] = known_count + count
        indices[index] = numbers[node] - 1
    return count


def has_edges(offsets: Array, neighbours: Array, sources: Array, targets: Array) -> Array:
    """Returns whether each target is in its source's list. The lists must be ascending."""
    found = np.empty(len(sources), np.uint8)
    _search(
        offsets, neighbours, np.ascontiguousarray(sources), np.ascontiguousarray(targets), found
    )
    return found.view(np.bool_)


@kernel((reads("int64"), *[reads("uint32")] * 3, writes("uint8")))
def _search(
    offsets: Array, neighbours: Array, sources: Array, targets: Array, found: Array
) -> None:
    for index in range(len(sources)):
        low, stop = offsets[sources[index]], offsets[int(sources[index]) + 1]
        high = stop
        while low < high:
            middle = (low + high) >> 1
            if neighbours[middle] < targets[index]:
                low = middle + 1
            else:
                high = middle
        found[index] = low < stop and neighbours[low] == targets[index]
