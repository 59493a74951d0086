"""`assign` labels files with a saved clustering. It only reads the workspace."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from clickmill.errors import DataError
from clickmill.jobs.assign import tasks
from clickmill.jobs.assign.options import AssignOptions
from clickmill.jobs.assign.result import AssignResult
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.row_output import chunks
from clickmill.jobs.row_output.files import OutputFile
from clickmill.jobs.row_output.kept_columns import in_given_order, kept_steps, sort_kept_columns
from clickmill.jobs.row_output.prepared_inputs import transform_fingerprints
from clickmill.jobs.saved_clusterings import open_clustering
from clickmill.jobs.session import Step
from clickmill.sources.discovery.day import Day, check_decompressed_copies
from clickmill.sources.input_splits import cut_day
from clickmill.sources.reading import ReadSettings
from clickmill.storage.documents import digest
from clickmill.transform.segments.stored import SavedClustering

CLUSTERS_KEY = b"clickmill.clusters"
"""The key in the output's Parquet metadata whose value identifies the clustering."""


def execute(invocation: Invocation[AssignOptions]) -> AssignResult:
    """Gives each row of the inputs its cluster, and writes those to one file."""
    with open_session(invocation) as session:
        started_at = time.monotonic()
        options = session.options
        clustering = open_clustering(session.layout.root, options.clusters)
        days = chunks.find_days(session, invocation.inputs, clustering.schema)
        own_columns, other_columns = sort_kept_columns(clustering.schema, options.keep)
        output = OutputFile(
            path=Path(options.out),
            columns=[
                *clustering.schema.ids,
                *in_given_order(options.keep, own_columns + other_columns),
            ],
            result=tasks.CLUSTER_FIELD,
            key=CLUSTERS_KEY,
            identity=clustering.key,
        )
        output.check(session.workspace, days, clustering.path)

        folder = chunks.chunk_folder_for(output.path)
        settings = chunks.read_settings(options.bad_rows, options.pad_short_rows)
        with chunks.chunk_journal(session, folder) as journal:
            session.runtime.shared_folders = [folder]
            steps = list(_steps(clustering, days, settings, own_columns, folder))
            other_steps = list(kept_steps(days, other_columns, folder))
            session.runtime.capacity(chunks.PART_ROWS)
            results = session.perform(journal, "assign", steps)
            other_results = session.perform(journal, "keep", other_steps)
            output.join_chunks(chunks.chunk_paths(results), chunks.chunk_paths(other_results))

        totals = chunks.count_rows(results)
        output.warn_of_nulls(totals.rejected, session.progress.warn)
        return AssignResult(
            rows=totals.rows,
            days=tuple(day.name for day in days),
            rejected_rows=totals.rejected,
            clusters=clustering.path,
            path=output.path,
            reused=False,
            seconds=time.monotonic() - started_at,
        )


def _steps(
    clustering: SavedClustering,
    days: Sequence[Day],
    settings: ReadSettings,
    keep: Sequence[str],
    folder: Path,
) -> Iterator[Step]:
    """Yields one step for each input split, in row order."""
    key = digest(clustering.key, settings, keep)
    write = partial(tasks.assign_split, clustering, settings, tuple(keep))
    for day in days:
        check_decompressed_copies(day)
        if transform_fingerprints(day):
            raise DataError(
                f"{day.files[0]} is prepared already, and `assign` takes raw rows.\nName the raw "
                "logs, or label the prepared rows with `clickmill cluster --labels`."
            )
        for split in cut_day(day, chunks.PART_ROWS, clustering.schema):
            yield chunks.split_step(split, key, write, folder)
