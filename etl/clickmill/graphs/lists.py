"""This module stores a list for each node, such as its neighbours, as memory-mappable arrays.

The layout is that of a CSR matrix: all items in one `.npy` file, and each list's start in another.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array

CHUNK_ENTRIES = 1 << 20


class Entries(NamedTuple):
    """The entries of some lists, one list after another."""

    nodes: Array
    """The node whose list has each entry."""
    items: Array
    weights: Array


@dataclass(frozen=True)
class NodeLists:
    """The lists of all nodes. Each is ascending, and has no item twice."""

    offsets: Array
    """The int64 position at which each list starts, and then the number of all items."""
    items: Array
    """The uint32 items."""
    weights: Array
    """The float32 weight of each item."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Maps the files in a folder."""
        return cls(*map(map_array, list_files(folder)))

    @property
    def node_count(self) -> int:
        """Returns the number of lists."""
        return len(self.offsets) - 1

    def lengths(self, nodes: Array) -> Array:
        """Returns the lengths of these nodes' lists."""
        return np.asarray(self.offsets[1:][nodes] - self.offsets[nodes])

    def take(self, nodes: Array) -> Entries:
        """Returns all entries of these nodes' lists."""
        lengths = self.lengths(nodes)
        positions = concatenated_ranges(self.offsets[nodes], lengths)
        return Entries(nodes.repeat(lengths), self.items[positions], self.weights[positions])

    def chunks(self, order: Array | None = None) -> Iterator[Entries]:
        """Yields all entries in pieces of whole lists. `order` is an order of the nodes."""
        nodes = np.arange(self.node_count, dtype=np.uint32) if order is None else order
        ends = np.cumsum(self.lengths(nodes))
        cuts = ends.searchsorted(np.arange(CHUNK_ENTRIES, len(self.items), CHUNK_ENTRIES))
        for start, stop in pairwise([0, *cuts.tolist(), len(nodes)]):
            yield self.take(nodes[start:stop])


def list_files(folder: Path) -> list[Path]:
    """Returns the files of the lists in a folder, in the order of the fields of `NodeLists`."""
    return [folder / f"{name}.npy" for name in ("offsets", "items", "weights")]


def write_lists(folder: Path, node_count: int, chunks: Iterator[Entries]) -> None:
    """Writes the lists that these entries make. They must be sorted by node, and then by item."""
    offsets_file, items_file, weights_file = list_files(folder)
    offsets = np.zeros(node_count + 1, np.int64)
    with ExitStack() as stack:
        add_items = stack.enter_context(array_writer(items_file, np.uint32))
        add_weights = stack.enter_context(array_writer(weights_file, np.float32))
        for chunk in chunks:
            np.add.at(offsets[1:], chunk.nodes, 1)
            add_items(chunk.items)
            add_weights(chunk.weights)
    np.save(offsets_file, np.cumsum(offsets, out=offsets))


@contextmanager
def array_writer(path: Path, dtype: DTypeLike, *row_shape: int) -> Iterator[Callable[[Any], None]]:
    """Yields a function that appends rows to a new `.npy` file."""
    row_count = 0

    def write_header() -> None:
        # NumPy pads the header, so that its size does not depend on the number of rows.
        header = {"descr": np.dtype(dtype).str, "fortran_order": False}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (row_count, *row_shape)})

    def append(rows: Any) -> None:
        nonlocal row_count
        file.write(np.ascontiguousarray(rows, dtype).reshape(-1).data)
        row_count += len(rows)

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        write_header()
        yield append
        write_header()


def map_array(path: Path) -> Array:
    """Maps a `.npy` file as a plain read-only array, which the kernels take."""
    return np.asarray(np.load(path, mmap_mode="r"))


def concatenated_ranges(starts: Array, lengths: Array) -> Array:
    """Returns the integers of all ranges with these starts and lengths, in order."""
    ends = np.cumsum(lengths)
    return np.asarray((starts - ends + lengths).repeat(lengths) + np.arange(lengths.sum()))
