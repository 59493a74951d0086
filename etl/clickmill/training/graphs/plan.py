"""This module defines the plan of a run on a graph, and which examples each batch gets.

An example is a row of uint32 values: a node and its class, or the two ends of an edge. A held-out
edge also has a third node, which has no edge to the first. The examples are files beside the plan.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from clickmill.arrays import Array
from clickmill.graphs.settings import GraphShape
from clickmill.prepared.permutation import Permutation

GRAPH_PLAN_FILE = "graph-plan.json"
"""The file that holds the `GraphPlan`. The job writes it anew whenever it starts or resumes."""
TRAINING = "training.npy"
"""The file of the examples to learn from, in the order of their nodes' parts."""
HOLDOUT = "holdout.npy"
"""The file of the examples that decide when to stop."""
VALIDATION = "validation.npy"
"""The file of the examples on which the final metrics are measured."""
VECTORS_FOLDER = "vectors"
NODES_PER_FILE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class GraphPlan:
    """A plan, which tells the trainers what model to train and on which graph."""

    stops_early: ClassVar[bool] = True
    min_evaluations_per_epoch: ClassVar[int] = 1

    shape: GraphShape
    graph: str
    """The folder of the built graph."""
    edges: str
    """The folder of the edges along which messages pass. It lacks any held-out edge."""
    example_counts: dict[str, int]
    """The number of examples in each of the three files."""
    part_count: int
    first_target: int
    """The first node of the second column if edges join two columns, and otherwise 0."""
    checkpoint_seconds: float | None

    @property
    def vector_ranges(self) -> list[tuple[int, int]]:
        """Returns the range of nodes in each of the files to which trainers write the vectors."""
        count = self.shape.node_count
        starts = range(0, count, NODES_PER_FILE)
        return [(start, min(start + NODES_PER_FILE, count)) for start in starts]

    def step_count(self, batch_rows: int, world_size: int) -> int:
        """Returns the number of steps in an epoch, if this many trainers share each."""
        return math.ceil(self.example_counts[TRAINING] / (batch_rows * world_size))

    def batch_examples(self, epoch: int, batch: int, batch_count: int, part_count: int) -> Array:
        """Returns the indices of the training examples in one of an epoch's batches.

        The examples are cut into `part_count` ranges, from which the batches draw in turn. The
        ranges are equal, so each is nearly one of the graph's parts if there are as many.
        """
        example_count = self.example_counts[TRAINING]
        turn, part = divmod(batch, part_count)
        full_turns, remainder = divmod(batch_count, part_count)
        batches_before = part * full_turns + min(part, remainder)
        own_batches = full_turns + (part < remainder)
        start, stop, first, last = (
            example_count * (batches_before + count) // batch_count
            for count in (0, own_batches, turn, turn + 1)
        )
        order = Permutation(stop - start, (self.shape.settings.seed, epoch, part))
        return start + order.positions(first - start, last - first)


def vectors_file(folder: Path, first_node: int) -> Path:
    """Returns the file in a run's folder that has the vectors from this node on."""
    return folder / VECTORS_FOLDER / f"{first_node:010}.safetensors"
