"""Checks the vectors of `--init-embeddings`, and turns them into a model's first embedding rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.arrays import Array
from clickmill.errors import DataError, UsageError
from clickmill.graphs.vectors import VECTORS_FILE, VectorsFile, vectors_of
from clickmill.jobs.holdout.learned_days import describe_days
from clickmill.jobs.holdout.split import PreparedDayCounts
from clickmill.jobs.session import Session
from clickmill.jobs.train.options import WORKSPACE_VECTORS, TrainOptions
from clickmill.models.settings import ModelSettings
from clickmill.models.shape import ModelInputs, ModelShape
from clickmill.models.stored import SplitDay
from clickmill.prepared.table import PreparedRows
from clickmill.sources.logs.formats.base import match_columns
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.files import FileFingerprint, fingerprint_file
from clickmill.training.given_rows import write_given_rows
from clickmill.transform.metadata import TransformMetadata
from clickmill.units import format_names
from clickmill.workspace.layout import GRAPH

ROOT_MEAN_SQUARE = 0.1
"""The vectors are scaled to this. Much smaller ones would be lost in Adagrad's first steps."""


@dataclass(frozen=True)
class GraphVectors:
    """Vectors that were not learned from a run's held-out rows."""

    file: VectorsFile
    fingerprint: FileFingerprint
    columns: list[str]
    """The model's columns whose values get vectors."""
    days: set[str]
    """The prepared days that the vectors were learned from."""


def open_vectors(
    session: Session[TrainOptions],
    prepared: PreparedRows,
    day_counts: PreparedDayCounts,
    held_out_days: list[str],
    inputs: ModelInputs,
    settings: ModelSettings,
) -> GraphVectors | None:
    """Returns the vectors that the options name, or raises if the run cannot use them."""
    options = session.options
    if not options.init_embeddings:
        return None
    if settings.model == "lr":
        raise UsageError("lr has no embedding vectors.\nLeave out --init-embeddings.")
    path = Path(options.init_embeddings)
    if options.init_embeddings == WORKSPACE_VECTORS:
        path = session.layout.root
    if path.is_dir():  # It is a workspace, or the folder of its graph.
        path = (path if (path / VECTORS_FILE).exists() else path / GRAPH) / VECTORS_FILE
    file = VectorsFile(path)
    origin = file.origin
    described = describe_days(prepared, day_counts).values()
    copies = {
        day.name: [each.name for each in described if _are_same(day, each)] for day in origin.days
    }
    days = day_counts.with_copies([name for names in copies.values() for name in names])
    if leaked := [day for day in held_out_days if day in days]:
        raise DataError(
            f"The vectors in {file.path} were learned from {format_names(leaked)}, so the model "
            "cannot be evaluated on the validation or test rows there.\n"
            "Build the graph from other days with `graph build --days`, and train it again."
        )
    absent_days = [name for name, names in copies.items() if not names]
    if absent_days or not origin.days:
        source = f"a {format_names(absent_days)} that this workspace does not have"
        doubt = (
            f"The vectors in {file.path} come from {source if absent_days else 'a file of edges'}, "
            "so clickmill cannot tell whether they were learned from the validation rows."
        )
        if not options.init_columns:
            raise DataError(
                f"{doubt}\nIf you know that they were not, name the columns to start with "
                "--init-columns."
            )
        session.progress.warn(doubt)
    names = options.init_columns or origin.columns
    usable = [each.name for each in inputs.sparse if each.name in prepared.fit.categorical]
    matches = match_columns(names, usable, "The model")
    if absent := [name for name in names if name not in matches]:
        raise UsageError(
            f"The model has no category {format_names(absent)} with a vocabulary.\n"
            "Name the columns that are to get vectors with --init-columns."
        )
    return GraphVectors(file, fingerprint_file(file.path), sorted(set(matches.values())), days)


def write_first_rows(
    session: Session,
    vectors: GraphVectors,
    shape: ModelShape,
    transform: tuple[Path, TransformMetadata],
    run_folder: Path,
) -> None:
    """Writes each column's vectors to the run's folder, by the ids of the model's own transform."""
    transform_folder, fit = transform
    projection = _projection(vectors.file, shape.dim)
    graph_columns = {
        fit.schema.vocabulary_of(name): name
        for name in reversed(vectors.file.origin.columns)
        if name in fit.schema.categorical
    }
    for table, column in enumerate(each.name for each in shape.inputs.sparse):
        if column not in vectors.columns:
            continue
        with open_parquet(transform_folder / fit.vocabulary_files(column).table) as file:
            vocabulary = file.read(["id", "value"])
        graph_column = graph_columns.get(fit.schema.vocabulary_of(column))
        if vectors.file.origin.columns and not graph_column:
            raise UsageError(
                f"{column} has the values of neither {' nor '.join(vectors.file.origin.columns)}."
                "\nLeave it out of --init-columns."
            )
        ids = _ids_of_nodes(vectors.file, vocabulary, graph_column)
        found = int(np.count_nonzero(ids >= 0))
        if not found:
            raise DataError(
                f"No value of {column} is a node in {vectors.file.path}.\n"
                "Leave it out of --init-columns, or use the vectors of another graph."
            )
        batches = (vectors_of(each) @ projection for each in vectors.file.batches("embedding"))
        rows = np.where(ids < 0, ids, ids % shape.table_rows[table])
        write_given_rows(run_folder, table, rows, projection.shape[1], batches)
        session.progress.info(f"{column}: {found:,} of {len(vocabulary):,} values have vectors.")


def _are_same(first: SplitDay, second: SplitDay) -> bool:
    return first.key == second.key or bool(first.raw_key and first.raw_key == second.raw_key)


def _ids_of_nodes(file: VectorsFile, vocabulary: pa.Table, graph_column: str | None) -> Array:
    """Returns each node's id in a vocabulary, or -1 if it has none."""
    nodes = pa.Table.from_batches(file.batches("node", "column"))
    positions = pc.index_in(nodes["node"], vocabulary["value"].combine_chunks().cast(pa.string()))
    ids = vocabulary["id"].take(positions).fill_null(-1)
    if graph_column:
        ids = pc.if_else(pc.equal(nodes["column"], graph_column), ids, -1)
    return np.asarray(ids, np.int64)


def _projection(file: VectorsFile, dim: int) -> Array:
    """Returns the matrix that keeps the `dim` main directions of the vectors, and scales them.

    All columns share it, so the dot products between their vectors keep their meaning.
    """
    moments, count = np.zeros(()), 0
    for batch in file.batches("embedding"):
        vectors = vectors_of(batch).astype(np.float64)
        moments, count = moments + vectors.T @ vectors, count + len(vectors)
    squares, directions = np.linalg.eigh(moments / count)
    squares, directions = squares[::-1][:dim], directions[:, ::-1][:, :dim]
    scale = ROOT_MEAN_SQUARE / np.sqrt(max(squares.mean(), np.finfo(np.float32).tiny))
    return np.asarray(directions * scale, np.float32)
