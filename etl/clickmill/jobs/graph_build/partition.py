"""Divides a graph's nodes into parts with METIS, and counts the edges between the parts.

METIS holds its whole input in memory many times over. If that would not fit, it gets a sample of
the edges.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import ResourceError
from clickmill.graphs import stored
from clickmill.graphs.edge_draws import edge_draws
from clickmill.graphs.lists import Entries, NodeLists, map_array, write_lists
from clickmill.jobs.graph_build.copies import task_result
from clickmill.runtime.process import ChildProcess, module_command
from clickmill.runtime.tasks import report_progress
from clickmill.storage import documents
from clickmill.storage.files import write_file
from clickmill.workspace.journal import TaskResult

METIS_MODULE = "clickmill.jobs.graph_build.metis"
METIS_BYTES_PER_NODE = 200
METIS_BYTES_PER_EDGE = 300
"""METIS needs about this much on a power-law graph, whose edges its coarsening hardly merges."""
MIN_EDGES_PER_NODE = 2
"""A sample with fewer edges than this would say too little about the graph."""
POLL_SECONDS = 0.05
SEED = 0


def metis_bytes(node_count: int, edge_count: int) -> int:
    """Returns the least memory in which METIS can work on a graph, or on a sample of it."""
    sampled_edges = min(edge_count, MIN_EDGES_PER_NODE * node_count)
    return METIS_BYTES_PER_NODE * node_count + METIS_BYTES_PER_EDGE * sampled_edges


def write_partition(
    edges_folder: Path, part_count: int, memory: int, scratch: Path, folder: Path
) -> TaskResult:
    """Writes each node's part and partition.json to `folder`. METIS may use `memory` bytes."""
    edges = seen = NodeLists.open(edges_folder)
    max_edges = (memory - METIS_BYTES_PER_NODE * edges.node_count) // METIS_BYTES_PER_EDGE
    if len(edges.items) // 2 > max_edges:
        edges_folder = scratch / "sample"
        write_lists(edges_folder, edges.node_count, _sample(edges, max_edges))
        seen = NodeLists.open(edges_folder)
    parts_file, metadata_file = folder / stored.PARTS_FILE, folder / stored.PARTITION_FILE
    _run_metis(edges_folder, part_count, parts_file, scratch / "metis.log")
    parts = map_array(parts_file)
    random_parts = np.random.default_rng(SEED).permutation(edges.node_count) % part_count
    partition = stored.Partition(
        parts=part_count,
        edge_cut=_edge_cut(edges, parts),
        random_edge_cut=_edge_cut(edges, random_parts.astype(parts.dtype)),
        edges_seen=len(seen.items) // 2,
        sizes=np.bincount(parts, minlength=part_count).tolist(),
    )
    write_file(metadata_file, [documents.encode_indented(partition)])
    return task_result([parts_file, metadata_file])


def _sample(edges: NodeLists, max_edges: int) -> Iterator[Entries]:
    """Yields about `max_edges` edges at most. Those of nodes that have few are the likeliest."""
    degrees = np.diff(edges.offsets).astype(np.float32)

    def chances(chunk: Entries) -> Array:
        return np.asarray(1 / np.minimum(degrees[chunk.nodes], degrees[chunk.items]))

    scale = 2 * max_edges / sum(chances(chunk).sum(dtype=np.float64) for chunk in edges.chunks())
    for chunk in edges.chunks():
        is_kept = edge_draws(chunk.nodes, chunk.items, SEED) < scale * chances(chunk)
        report_progress(0, 0)
        yield Entries(*(each[is_kept] for each in chunk))


def _run_metis(edges_folder: Path, part_count: int, output: Path, log: Path) -> None:
    for path in output, log:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
    command = module_command(METIS_MODULE, str(edges_folder), str(part_count), str(output))
    child = ChildProcess(command, log=log)
    try:
        while (status := child.wait(POLL_SECONDS)) is None:
            report_progress(0, 0)
    finally:
        child.kill()
    if status:
        raise ResourceError(
            f"METIS ended with status {status}, and the graph is stored without parts. See {log}.\n"
            "If it ran out of memory, lower --memory-limit, which gives it fewer edges."
        )


def _edge_cut(edges: NodeLists, parts: Array) -> int:
    counts = (np.count_nonzero(parts[each.nodes] != parts[each.items]) for each in edges.chunks())
    return int(sum(counts)) // 2
