"""The result that `graph build` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class GraphBuildResult:
    """The outcome of `graph build`."""

    nodes: int
    """The number of nodes."""
    edges: int
    """The number of distinct pairs of nodes that are joined."""
    features: int
    """The number of distinct features."""
    classes: int
    """The number of distinct classes."""
    self_loops: int
    """The number of input rows that joined a node to itself. They give no edge."""
    skipped_rows: int
    """The number of bad rows that were skipped, or of clicks on rare or missing values."""
    columns: tuple[str, ...]
    """The two columns whose values are the nodes. It is empty if the nodes are of one kind."""
    days: tuple[str, ...]
    """The names of the days whose clicks made the edges."""
    synthetic: bool
    """Whether those days came from `synth`."""
    parts: int
    """The number of parts."""
    edge_cut: int
    """The number of edges whose ends are in different parts."""
    random_edge_cut: int
    """The same for a random partition into equal parts."""
    partitioned_edges: int
    """The number of edges that METIS was given, which is a sample if all would not fit."""
    path: Path
    """The graph's folder."""
    reused: bool
    """Whether the graph and its parts were up to date."""
    seconds: float
    """The wall time of the job."""
