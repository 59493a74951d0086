"""This module declares the hyperparameters of GraphSAGE, and the sizes that follow from them."""

import math
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

CLASSIFY = "classify"
LINK = "link"
FEATURES = "features"
IDS = "ids"

# These bound the auto-tuned values. A user's own values may lie outside them.
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 1024
MAX_EPOCHS = 100
MAX_SAMPLES = 5_000_000

MIN_SCORED_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class GraphSettings:
    """The settings of a run. The field names are stored in metrics.json and in the run's plan."""

    task: str
    embed: str
    """Whether the embedding table has a row for each of the `FEATURES`, or for each node."""
    batch_size: int
    epochs: int
    dropout: float = 0.5
    embedding_dim: int = 64
    """The length of a row of the table, and of each layer's vectors."""
    fan_out: tuple[int, ...] = 10, 10
    """The most neighbours that a node draws at each hop. Each hop has a layer."""
    patience: int = 10
    learning_rate: float = 0.003
    embedding_learning_rate: float = 0.05
    seed: int = 0
    optimizer: str = "adam"
    embedding_optimizer: str = "adagrad"
    embedding_epsilon: float = 1e-4
    embedding_std: float = 0.1
    precision: str = "float32"


def tuned_batch_size(example_count: int) -> int:
    """Returns the power of two nearest to the square root of the examples, within the bounds."""
    return min(max(MIN_BATCH_SIZE, 1 << round(math.log2(example_count) / 2)), MAX_BATCH_SIZE)


def tuned_epochs(example_count: int) -> int:
    """Returns the most epochs to run on this many examples."""
    return min(max(1, MAX_SAMPLES // example_count), MAX_EPOCHS)


@dataclass(frozen=True, kw_only=True)
class GraphShape:
    """The dimensions of a model on a graph."""

    settings: GraphSettings
    node_count: int
    class_count: int
    table_rows: int
    max_rows_per_node: int

    @property
    def width(self) -> int:
        """Returns the number of columns in the embedding matrix."""
        return self.settings.embedding_dim

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """Returns the numbers of rows and columns in the embedding matrix."""
        return self.table_rows, self.width

    @property
    def scored_rows(self) -> int:
        """Returns the number of examples or nodes that are scored at a time."""
        return max(MIN_SCORED_ROWS, self.settings.batch_size)

    def max_nodes(self, batch_rows: int) -> int:
        """Returns the most nodes in the sample of a batch. A link has two ends and a negative."""
        first_nodes = (batch_rows + 1) * (3 if self.settings.task == LINK else 1)
        hops = accumulate(self.settings.fan_out, mul, initial=first_nodes)
        return min(self.node_count, sum(hops))

    def max_distinct_rows(self, batch_rows: int) -> int:
        """Returns the most embedding rows that one batch can use."""
        return min(self.table_rows, self.max_nodes(batch_rows) * self.max_rows_per_node)
