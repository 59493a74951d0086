"""The result that `graph neighbours` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Neighbour:
    """A node whose vector is near that of another."""

    node: str
    """The node's name."""
    column: str | None
    """The column that it is a value of, or None if the nodes are of one kind."""
    similarity: float
    """The cosine of the angle between the two vectors."""


@dataclass(frozen=True, kw_only=True)
class GraphNeighboursResult:
    """The outcome of `graph neighbours`."""

    node: str
    """The name of the node that was asked for."""
    column: str | None
    """The column that it is a value of, or None if the nodes are of one kind."""
    neighbours: tuple[Neighbour, ...]
    """The nearest other nodes, with the nearest first."""
