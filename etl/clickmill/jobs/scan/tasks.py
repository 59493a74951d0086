"""The tasks that workers run to read and count the input."""

from collections.abc import Sequence
from pathlib import Path

from clickmill.backends import backend
from clickmill.counts.merging import KeyRange, merge_share
from clickmill.jobs.scan.staging import Staging
from clickmill.jobs.tasks import begin_activity, shared_encoder
from clickmill.schema import Schema
from clickmill.workspace.journal import TaskResult


def stage(staging: Staging) -> TaskResult:
    if target := staging.target:
        return staging.run(
            backend(), shared_encoder(target.run, target.description, target.transform)
        )
    begin_activity("stage")
    return staging.run(backend(), None)


def merge_counts(
    parts: Sequence[Path],
    share: Sequence[KeyRange],
    path: Path,
    schema: Schema,
    starts: Sequence[int],
) -> TaskResult:
    begin_activity("merge")
    return TaskResult({path: merge_share(parts, share, path, schema, starts)})
