"""`graph build` reads a graph's nodes and edges, stores them as arrays, and partitions them."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from clickmill.errors import DataError, ResourceError, UsageError, require_extra
from clickmill.graphs import stored
from clickmill.graphs.stored import Graph, GraphMetadata
from clickmill.jobs.command import Invocation
from clickmill.jobs.graph_build.copies import task_result
from clickmill.jobs.graph_build.from_columns import ColumnSource
from clickmill.jobs.graph_build.from_files import FileSource
from clickmill.jobs.graph_build.numbering import Numbering
from clickmill.jobs.graph_build.options import GraphBuildOptions
from clickmill.jobs.graph_build.partition import metis_bytes, write_partition
from clickmill.jobs.graph_build.result import GraphBuildResult
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.session import Session, Step
from clickmill.runtime.allocation import allocated_cores, allocated_memory
from clickmill.runtime.tasks import Task
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.units import format_bytes, format_count
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import GRAPH
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

JOB = "graph-build"
DEFAULT_MEMORY = 2_000_000_000
MIN_MEMORY = 750_000_000
PROCESS_BYTES = 400_000_000
"""The memory for the libraries, and for the batches that pass to and from DuckDB and METIS."""
DUCKDB_SHARE = 0.75
"""DuckDB gets this share of the remaining memory, since its limit does not cover all it uses."""
BYTES_PER_NODE = 40
"""The arrays that are held whole take this much for each node."""

BuildSession = Session[GraphBuildOptions]


def execute(invocation: Invocation[GraphBuildOptions]) -> GraphBuildResult:
    """Builds the graph and its partition, unless they are up to date."""
    options = invocation.options
    if (options.parts or 1) > 1:
        require_extra("train", "pymetis")
    if (options.memory_limit or MIN_MEMORY) < MIN_MEMORY:
        raise ResourceError(
            f"`graph build` needs {format_bytes(MIN_MEMORY)} of memory.\nRaise --memory-limit."
        )
    with open_session(invocation) as session:
        workspace = session.workspace
        workspace.check_folders([GRAPH])
        earlier = workspace.manifest.results.get(stored.PARTITION_RESULT)
        earlier_parts = earlier.details["parts"] if earlier else 1
        with session.job(JOB) as work_dir:
            is_built = bool(options.edges or options.from_columns) and _build(session, work_dir)
            graph = Graph(workspace)
            part_count = options.parts or min(earlier_parts, graph.metadata.nodes)
            is_divided = _partition(session, work_dir, graph, part_count)
        return _result(session, Graph(workspace), reused=not (is_built or is_divided))


def _build(session: BuildSession, work_dir: WorkDirectory) -> bool:
    """Stores the graph, and returns False if it was up to date."""
    source = ColumnSource(session) if session.options.from_columns else FileSource(session)
    key = documents.digest(stored.FORMAT, source.key)
    if session.workspace.current_result(stored.GRAPH_RESULT, key):
        return False
    copies = source.copy(work_dir, key)
    folder = work_dir.staging_dir / GRAPH
    memory = int(DUCKDB_SHARE * (_memory_limit(session) - PROCESS_BYTES))
    numbering = Numbering(copies, source, work_dir.scratch, folder, memory, allocated_cores())
    nodes = _perform(session, work_dir, "nodes", key, numbering.write_nodes)
    node_count = nodes.details["nodes"]
    _memory_limit(session, node_count, memory + BYTES_PER_NODE * node_count)
    edges = _perform(session, work_dir, "edges", key, partial(numbering.write_edges, node_count))
    skipped = copies.skipped_rows + nodes.details["skipped_rows"] + edges.details["skipped_rows"]
    metadata = GraphMetadata(
        **nodes.details | edges.details | {"skipped_rows": skipped},
        columns=list(source.columns),
        days=list(source.days),
        synthetic=source.synthetic,
    )
    _check_edges(session, metadata)
    write_file(folder / stored.METADATA_FILE, [documents.encode_indented(metadata)])
    results = nodes, edges, task_result([folder / stored.METADATA_FILE])
    graph = StagedOutput(key, new_files=_staged_files(folder, results))
    session.workspace.commit({stored.GRAPH_RESULT: graph, stored.PARTITION_RESULT: None})
    if stored.VECTORS_RESULT in session.workspace.manifest.results:
        session.progress.info("The vectors stay those of the earlier graph, until `graph train`.")
    return True


def _partition(
    session: BuildSession, work_dir: WorkDirectory, graph: Graph, part_count: int
) -> bool:
    """Stores the partition, and returns False if it was up to date."""
    workspace, metadata = session.workspace, graph.metadata
    if part_count == 1:
        if had_parts := stored.PARTITION_RESULT in workspace.manifest.results:
            workspace.commit({stored.PARTITION_RESULT: None})
        return had_parts
    if part_count > metadata.nodes:
        raise UsageError(
            f"The graph is stored, but has only {metadata.nodes:,} nodes.\nLower --parts."
        )
    require_extra("train", "pymetis")
    own_bytes = BYTES_PER_NODE * metadata.nodes
    needed = own_bytes + metis_bytes(metadata.nodes, metadata.edges)
    memory = _memory_limit(session, metadata.nodes, needed) - PROCESS_BYTES - own_bytes
    key = documents.digest(graph.key, part_count, session.options.memory_limit)
    if workspace.current_result(stored.PARTITION_RESULT, key):
        return False
    folder = work_dir.staging_dir / GRAPH
    edges = graph.folder / stored.EDGES_FOLDER
    call = partial(write_partition, edges, part_count, memory, work_dir.scratch, folder)
    files = _staged_files(folder, [_perform(session, work_dir, "parts", key, call)])
    output = StagedOutput(key, {"parts": part_count}, new_files=files)
    workspace.commit({stored.PARTITION_RESULT: output})
    return True


def _perform(
    session: BuildSession,
    work_dir: WorkDirectory,
    stage: str,
    key: str,
    call: Callable[[], TaskResult],
) -> TaskResult:
    step = Step(documents.digest(key, stage), Task(call))
    return session.perform(work_dir.journal, stage, [step])[0]


def _staged_files(
    folder: Path, results: Iterable[TaskResult]
) -> dict[str, tuple[Path, FileFingerprint]]:
    return {
        f"{GRAPH}/{path.relative_to(folder)}": (path, fingerprint)
        for result in results
        for path, fingerprint in result.files.items()
        if path.is_relative_to(folder)
    }


def _memory_limit(session: BuildSession, node_count: int = 0, needed: int = 0) -> int:
    """Returns the memory to stay within, or raises if a step needs more than is allowed."""
    needed += PROCESS_BYTES
    limit = min(session.options.memory_limit or max(DEFAULT_MEMORY, needed), allocated_memory())
    if needed > limit:
        raise ResourceError(
            f"With {node_count:,} nodes, the next step needs {format_bytes(needed)} of memory, and "
            f"the limit is {format_bytes(limit)}.\nAllow more. A graph also trains with --parts 1."
        )
    return max(limit, MIN_MEMORY)


def _check_edges(session: BuildSession, metadata: GraphMetadata) -> None:
    """Raises if there is no edge, and says which rows gave none."""
    skipped = format_count(metadata.skipped_rows, "click" if metadata.days else "bad row")
    note = f"Skipped {skipped}."
    if metadata.days:
        note = (
            f"Skipped {skipped} on rare or missing values. `clickmill prepare --min-count 1` gives "
            "every value a node."
        )
    if not metadata.edges:
        remedy = note if metadata.skipped_rows else "Give it rows that join different nodes."
        raise DataError(f"The graph has no edges.\n{remedy}")
    if metadata.skipped_rows:
        session.progress.warn(note)


def _result(session: BuildSession, graph: Graph, *, reused: bool) -> GraphBuildResult:
    metadata, partition = graph.metadata, graph.partition
    return GraphBuildResult(
        nodes=metadata.nodes,
        edges=metadata.edges,
        features=metadata.features,
        classes=len(metadata.classes),
        self_loops=metadata.self_loops,
        skipped_rows=metadata.skipped_rows,
        columns=tuple(metadata.columns),
        days=tuple(day.name for day in metadata.days),
        synthetic=metadata.synthetic,
        parts=partition.parts if partition else 1,
        edge_cut=partition.edge_cut if partition else 0,
        random_edge_cut=partition.random_edge_cut if partition else 0,
        partitioned_edges=partition.edges_seen if partition else 0,
        path=graph.folder,
        reused=reused,
        seconds=session.seconds[JOB],
    )
