"""This module defines the files of a built graph, and opens them.

Nodes are numbered from 0. Edges have no direction, so each is in the lists of both of its ends.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import WorkspaceError
from clickmill.graphs.lists import NodeLists, map_array
from clickmill.models.stored import SplitDay
from clickmill.storage import documents
from clickmill.workspace.layout import GRAPH
from clickmill.workspace.store import Workspace

FORMAT = 1
MAX_NODES = 2**31 - 2
"""A graph has at most this many nodes, and at most this many distinct features."""
NO_CLASS = -1

# These name the workspace's results.
GRAPH_RESULT = GRAPH
PARTITION_RESULT = f"{GRAPH}/partition"
VECTORS_RESULT = f"{GRAPH}/vectors"

# These paths are relative to the graph's folder.
METADATA_FILE = "graph.json"
NODES_FILE = "arrays/nodes.parquet"
"""The file with each node's name in `node`, and the log's column that it is from in `column`."""
CLASSES_FILE = "arrays/classes.npy"
EDGES_FOLDER = "arrays/edges"
FEATURES_FOLDER = "arrays/features"
PARTITION_FILE = "partition.json"
PARTS_FILE = "arrays/parts.npy"

_REMEDY = "Run `clickmill graph build` with its inputs again."


@dataclass(frozen=True, kw_only=True)
class GraphMetadata:
    """The content of graph.json. The field names are a stored format."""

    format: int = FORMAT
    nodes: int
    edges: int
    """The number of distinct pairs of nodes that are joined."""
    features: int
    """The number of distinct features."""
    self_loops: int
    """The number of input rows that joined a node to itself. They give no edge."""
    skipped_rows: int
    """The number of bad rows that were skipped, or of clicks on rare or missing values."""
    columns: list[str]
    """The two columns whose values are the nodes, or none if the nodes are of one kind."""
    first_target: int
    """The first node of the second column. It is 0 unless the columns have different values."""
    days: list[SplitDay]
    """The days whose clicks made the edges. It is empty for a graph from files."""
    synthetic: bool
    classes: list[str]
    """The names of the classes, in the order of their numbers."""


@dataclass(frozen=True, kw_only=True)
class Partition:
    """The content of partition.json. The field names are a stored format."""

    format: int = FORMAT
    parts: int
    edge_cut: int
    """The number of edges whose ends are in different parts."""
    random_edge_cut: int
    """The same for a random partition into equal parts."""
    edges_seen: int
    """The number of edges that METIS was given, which is a sample if all would not fit."""
    sizes: list[int]
    """The number of nodes in each part."""


class Graph:
    """The graph of a workspace."""

    def __init__(self, workspace: Workspace) -> None:
        """Raises a WorkspaceError if there is no graph, or if one of its files has changed."""
        self.folder = workspace.root / GRAPH
        results = workspace.manifest.results
        if GRAPH_RESULT not in results:
            raise WorkspaceError(
                f"There is no graph in {self.folder}.\nRun `clickmill graph build` first."
            )
        if not workspace.is_intact(GRAPH_RESULT):
            raise WorkspaceError(f"A file in {self.folder} is missing or changed.\n{_REMEDY}")
        self.key = results[GRAPH_RESULT].key
        self.metadata = _read(self.folder / METADATA_FILE, GraphMetadata)
        self.partition: Partition | None = None
        if workspace.is_intact(PARTITION_RESULT):
            self.partition = _read(self.folder / PARTITION_FILE, Partition)

    @property
    def edges(self) -> NodeLists:
        """Returns each node's neighbours."""
        return NodeLists.open(self.folder / EDGES_FOLDER)

    @property
    def features(self) -> NodeLists:
        """Returns each node's features."""
        return NodeLists.open(self.folder / FEATURES_FOLDER)

    @property
    def classes(self) -> Array:
        """Returns the number of each node's class, or `NO_CLASS`."""
        return map_array(self.folder / CLASSES_FILE)

    def nodes_by_part(self) -> Array:
        """Returns all nodes, with those of each part together."""
        if not self.partition:
            return np.arange(self.metadata.nodes, dtype=np.uint32)
        return np.argsort(map_array(self.folder / PARTS_FILE), kind="stable").astype(np.uint32)


def _read(path: Path, document_type: type[documents.Document]) -> documents.Document:
    data = path.read_bytes()
    return documents.decode(data, document_type, newest=FORMAT, path=path, remedy=_REMEDY)
