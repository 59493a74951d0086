"""Stages the files of a finished run: the vectors with their nodes' names, and the metrics."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.errors import WorkspaceError
from clickmill.graphs import vectors
from clickmill.graphs.settings import CLASSIFY
from clickmill.graphs.stored import NODES_FILE, Graph
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage import documents, tensors
from clickmill.storage.files import atomic_write_path, fingerprint_file
from clickmill.training.graphs.plan import (
    NODES_PER_FILE,
    TRAINING,
    VALIDATION,
    GraphPlan,
    vectors_file,
)
from clickmill.workspace.layout import GRAPH
from clickmill.workspace.store import StagedOutput, Workspace
from clickmill.workspace.work_directory import WorkDirectory


def check_outputs(workspace: Workspace) -> None:
    """Raises before any training if the outputs could not be committed."""
    workspace.check_folders([GRAPH])
    for name in f"{GRAPH}/{vectors.VECTORS_FILE}", f"{GRAPH}/{vectors.METRICS_FILE}":
        if (workspace.root / name).exists() and name not in workspace.owned_files():
            raise WorkspaceError(
                f"Will not overwrite {workspace.root / name}: this workspace did not write it.\n"
                "Move it away, and run the command again."
            )


def stage_outputs(
    work_dir: WorkDirectory,
    graph: Graph,
    plan: GraphPlan,
    run_folder: Path,
    metrics: dict[str, Any],
) -> StagedOutput:
    """Writes embeddings.parquet and metrics.json, and returns them for the commit."""
    name = f"{GRAPH}/{vectors.VECTORS_FILE}"
    path = work_dir.staging_dir / name
    _write_vectors(graph, plan, run_folder, path)
    document = {
        "format": vectors.FORMAT,
        "settings": asdict(plan.shape.settings),
        "train_examples": plan.example_counts[TRAINING],
        "valid_examples": plan.example_counts[VALIDATION],
        "synthetic": graph.metadata.synthetic,
        **metrics,
    }
    files = work_dir.stage_document(f"{GRAPH}/{vectors.METRICS_FILE}", document)
    return StagedOutput(run_folder.name, new_files=files | {name: (path, fingerprint_file(path))})


def _write_vectors(graph: Graph, plan: GraphPlan, run_folder: Path, path: Path) -> None:
    metadata, width = graph.metadata, plan.shape.width
    origin = vectors.Origin(
        graph=graph.key,
        columns=metadata.columns,
        shares_values=not metadata.first_target,
        days=metadata.days,
    )
    types = {"node": pa.string(), "embedding": pa.list_(pa.float32(), width), "column": pa.string()}
    if plan.shape.settings.task == CLASSIFY:
        types["predicted_class"] = pa.string()
    schema = pa.schema(types, {vectors.ORIGIN_KEY: documents.encode(origin)})
    classes = pa.array(metadata.classes, pa.string())
    with (
        open_parquet(graph.folder / NODES_FILE) as nodes,
        atomic_write_path(path) as temporary,
        pq.ParquetWriter(temporary, schema, use_dictionary=False) as writer,
    ):
        batches = nodes.iter_batches(NODES_PER_FILE)
        for (start, _), names in zip(plan.vector_ranges, batches, strict=True):
            arrays = tensors.map_tensors(vectors_file(run_folder, start))
            embeddings = pa.FixedSizeListArray.from_arrays(arrays["vectors"].reshape(-1), width)
            columns = [names["node"], embeddings, names["column"]]
            if "classes" in arrays:
                columns.append(classes.take(arrays["classes"].astype(np.int32)))
            writer.write_table(pa.table(columns, schema=schema))
