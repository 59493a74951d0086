"""Grows a transform's vocabularies on new rows, for `prepare --grow` and `train --from`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from clickmill.jobs.prepare import tasks
from clickmill.jobs.prepare.fit import CountedRows, column_fits
from clickmill.jobs.session import Session
from clickmill.storage.files import FileFingerprint, copy_file
from clickmill.transform.growing import ColumnGrowth, growing_columns, grown_metadata
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.work_directory import WorkDirectory


def grow_transform(
    session: Session,
    work_dir: WorkDirectory,
    parent: TransformMetadata,
    parent_folder: Path,
    counted: Sequence[CountedRows],
    days: Sequence[str],
    folder: Path,
    key: str,
) -> tuple[TransformMetadata, dict[str, FileFingerprint]]:
    """Writes the grown transform's files to `folder`, except for transform.json.

    `counted` holds the rows to grow on, and `days` names the days that they come from. `key` is a
    digest of the parent and the rows. Returns the metadata, and the files by name within `folder`.
    """
    growing = set(growing_columns(parent.rules))
    calls = {}
    for fit in column_fits(counted, parent.rules, parent.schema, folder, work_dir.scratch):
        if fit.column in growing:
            growth = ColumnGrowth(fit, parent_folder, parent.categorical[fit.column].values)
            calls[fit.column] = partial(tasks.grow_column, growth)
    row_count = sum(chunk.rows for chunk in counted)
    result = session.perform_by_column(work_dir, "grow", row_count, calls, key)

    changed = {str(path.relative_to(folder)): file for path, file in result.files.items()}
    added = {name: result.details[name] for name in calls}
    metadata = grown_metadata(parent, days, added, changed)
    files = {
        name: changed.get(name) or copy_file(parent_folder / name, folder / name)
        for name in metadata.files
    }
    return metadata, files
