"""Checks that `predict` may write its output file, and assembles that file from chunks."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.errors import WorkspaceError
from clickmill.jobs.destination import check_outside_results
from clickmill.jobs.predict.tasks import SCORE_SCHEMA
from clickmill.models.stored import Model
from clickmill.sources import file_format
from clickmill.sources.discovery.day import Day
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.files import atomic_write_path, flush_to_disk
from clickmill.storage.remote.urls import Location
from clickmill.workspace.store import Workspace

MODEL_KEY = b"clickmill.model"
"""The key in the output's Parquet metadata whose value identifies the model."""
IDS_KEY = b"clickmill.ids"
"""The key whose value lists the id columns as JSON, if the output has any."""
OUTPUT_FORMAT = "1"
"""The version of the output's format."""
COPY_ROWS = 1 << 20
"""The number of scores that are copied from a chunk to the output at a time."""


def chunk_folder_for(output_path: Path) -> Path:
    """Returns the hidden folder, beside the output, to which the tasks write their chunks."""
    return output_path.with_name(f".{output_path.name}.pieces")


def check_output(
    workspace: Workspace, output_path: Path, days: Sequence[Day], model: Model
) -> None:
    """Raises if writing the output would destroy anything other than an earlier file of scores."""
    _check_inputs_survive(output_path, days, model)
    check_outside_results(workspace, output_path)
    if output_path.exists() and not _holds_only_scores(output_path):
        raise WorkspaceError(
            f"{output_path} is there already, and it holds something other than clickmill's "
            "scores.\nName another file with --out."
        )


def join_chunks(chunk_paths: Sequence[Path], output_path: Path, model: Model) -> None:
    """Concatenates the chunks into the output file, which is replaced atomically."""
    ids = _id_fields(chunk_paths, model)
    metadata = {MODEL_KEY: model.identity, "clickmill.format": OUTPUT_FORMAT}
    if ids:
        metadata[IDS_KEY] = json.dumps([field.name for field in ids])
    schema = pa.schema([*ids, *SCORE_SCHEMA], metadata)
    with atomic_write_path(output_path) as temporary_path:
        with pq.ParquetWriter(temporary_path, schema, use_dictionary=False) as writer:
            for chunk_path in chunk_paths:
                with open_parquet(chunk_path) as chunk:
                    for batch in chunk.iter_batches(COPY_ROWS):
                        writer.write_batch(_with_all_columns(batch, schema))
        flush_to_disk(temporary_path)


def _id_fields(chunk_paths: Sequence[Path], model: Model) -> list[pa.Field]:
    """Returns the id columns that any of the inputs has, in the order of the schema."""
    names = model.transform_metadata.schema.ids
    fields: dict[str, pa.Field] = {}
    for path in chunk_paths if names else ():
        with open_parquet(path) as chunk:
            fields |= {field.name: field for field in chunk.schema_arrow}
    return [fields[name] for name in names if name in fields]


def _with_all_columns(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Returns the batch with nulls for the ids that its input lacks."""
    names = batch.schema.names
    arrays = [
        batch[field.name] if field.name in names else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def parquet_metadata(path: Location) -> dict[bytes, bytes]:
    """Returns a file's key-value metadata, which is empty if the file is not Parquet."""
    if not file_format.is_parquet(file_format.RawFile(path)):
        return {}
    with open_parquet(path) as file:
        return dict(file.metadata.metadata or {})


def _check_inputs_survive(output_path: Path, days: Sequence[Day], model: Model) -> None:
    """Raises if an input is the output file, or is in the folder of chunks, which gets deleted."""
    replaced_file = output_path.resolve()
    deleted_folder = chunk_folder_for(output_path).resolve()
    input_files = [path for day in days for path in (*day.files, *day.compressed_copies)]
    for path in [model.folder, *input_files]:
        if not isinstance(path, Path):
            continue  # This is a URL.
        real_path = path.resolve()
        if real_path == replaced_file or real_path.is_relative_to(deleted_folder):
            raise WorkspaceError(
                f"Will not write {output_path}: that would replace the input {path}.\n"
                "Name another file with --out."
            )


def _holds_only_scores(path: Path) -> bool:
    if not path.is_file() or MODEL_KEY not in parquet_metadata(path):
        return False
    # The metadata alone does not tell, because pyarrow keeps it when a user adds columns.
    with open_parquet(path) as file:
        ids = json.loads(file.metadata.metadata.get(IDS_KEY, b"[]"))
        return bool(file.schema_arrow.names == [*ids, *SCORE_SCHEMA.names])
