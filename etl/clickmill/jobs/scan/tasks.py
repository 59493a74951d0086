"""The tasks that workers run to read and count the input."""

from collections.abc import Sequence
from pathlib import Path

from clickmill.backends import backend
from clickmill.counts.merging import KeyRange, merge_partition
from clickmill.jobs.scan.staging import StagingTask
from clickmill.jobs.tasks import begin_activity, shared_encoder
from clickmill.schema import Schema
from clickmill.workspace.journal import TaskResult


def stage(staging: StagingTask) -> TaskResult:
    """Reads one input split and stages its parts. The result's details are a `StagedSplit`."""
    target = staging.target
    if target is None:
        begin_activity("stage")
        return staging.run(backend(), None)
    encoder = shared_encoder(target.run_id, target.transform, target.transform_folder)
    return staging.run(backend(), encoder)


def merge_counts(
    part_paths: Sequence[Path],
    key_ranges: Sequence[KeyRange],
    output_path: Path,
    schema: Schema,
    start_rows: Sequence[int],
) -> TaskResult:
    """Merges the counts that a day's parts have in these ranges of keys into one file.

    `start_rows` has the index of each part's first row in the day. It is empty unless the counts
    keep first-row indices.
    """
    begin_activity("merge")
    fingerprint = merge_partition(part_paths, key_ranges, output_path, schema, start_rows)
    return TaskResult({output_path: fingerprint})
