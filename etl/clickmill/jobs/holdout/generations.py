"""Finds the prepared days whose rows are exactly what another transform would make of them.

That is so for a day that this very transform prepared. It is also so if an earlier or a later
generation did, and the day has none of the values that were added in between.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from clickmill.jobs.holdout import refit_tasks
from clickmill.jobs.holdout.split import PreparedDayCounts
from clickmill.jobs.session import Session
from clickmill.prepared.table import PreparedRows
from clickmill.storage.documents import digest
from clickmill.transform.growing import growing_columns
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.work_directory import WorkDirectory


def days_that_differ(
    session: Session,
    work_dir: WorkDirectory,
    prepared: PreparedRows,
    day_counts: PreparedDayCounts,
    days: Sequence[str],
    fit: TransformMetadata,
    folder: Path,
) -> list[str]:
    """Returns those of the days that the transform in `folder` might encode differently.

    It reads no rows. The days' counts must be intact.
    """

    def is_exact(day: str) -> bool:
        day_fit = prepared.fit_of(day)
        if day_fit.fingerprint == fit.fingerprint:
            return True
        if day_fit.fingerprint not in fit.lineage and fit.fingerprint not in prepared.fit.lineage:
            return False
        count_files = day_counts.count_files([day])
        assert count_files is not None
        transforms = (day_fit, session.layout.root / TRANSFORM), (fit, folder)
        calls = {
            name: partial(refit_tasks.compare_ids, name, *transforms, count_files)
            for name in growing_columns(fit.rules)
        }
        key = digest("compare", day, fit.fingerprint)
        rows = day_counts.counted[day].rows
        return all(
            session.perform_by_column(work_dir, "compare", rows, calls, key).details.values()
        )

    return [day for day in days if not is_exact(day)]
