"""Runs METIS in a process of its own, because it cannot be interrupted and keeps Python's lock.

The arguments are a folder of lists of neighbours, the number of parts, and the file to write.
"""

import sys
from pathlib import Path

import numpy as np
import pymetis

from clickmill.graphs.lists import NodeLists
from clickmill.runtime.process import end_with_parent

SEED = 0


def main(folder: str, part_count: str, output: str) -> None:
    """Writes the part of each node. The parts have about equal numbers of nodes."""
    edges = NodeLists.open(Path(folder))
    dtype = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(edges.offsets.astype(dtype), edges.items.astype(dtype))
    options = pymetis.Options(seed=SEED)
    partition = pymetis.part_graph(int(part_count), adjacency, options=options, recursive=False)
    np.save(output, np.asarray(partition.vertex_part, np.uint16))


if __name__ == "__main__":
    end_with_parent()
    main(*sys.argv[1:])
