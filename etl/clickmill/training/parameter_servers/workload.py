"""This module defines what servers and trainers need to know about the model that they train."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from clickmill.arrays import Array
from clickmill.training.any_plan import AnyPlan
from clickmill.training.initial_rows import Chunks
from clickmill.training.loader import EpochPartition
from clickmill.training.parameter_servers.messages import Scored, Train

RowReader = Callable[[Array], Tensor]
"""A function that returns some distinct rows as the servers have them, on the trainer's device."""


class Batch(Protocol):
    """The examples of one step."""

    @property
    def rows(self) -> Array:
        """Returns the distinct rows of the embedding matrix that they use."""

    @property
    def size(self) -> int:
        """Returns the number of examples."""


class Workload(Protocol):
    """A model and its examples. `network` is always one that `build_network` has returned."""

    @property
    def plan(self) -> AnyPlan:
        """Returns the run's plan."""

    def build_network(self) -> nn.Module:
        """Returns new dense layers with random weights."""

    def initialize(self, network: Any) -> None:
        """Gives the dense layers the weights that a new run starts from."""

    def initial_rows(self) -> Chunks:
        """Yields the embedding matrix that a new run starts from."""

    def batches(self, lease: Train, partition: EpochPartition) -> Iterator[Batch]:
        """Yields this trainer's batch for each of the lease's steps."""

    def summed_loss(self, network: Any, batch: Any, values: Tensor) -> Tensor:
        """Returns the sum of the examples' losses, given the values of the batch's rows."""

    def score(self, network: Any, lease: Any, read_rows: RowReader) -> Scored:
        """Works through a lease that changes no weight, and returns the answer."""
