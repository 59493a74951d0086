"""Opens the prepared rows for a job, and warns about the files and days that they leave out."""

from clickmill.errors import WorkspaceError
from clickmill.jobs.session import Session
from clickmill.prepared.days import DAY_RESULT, external_files
from clickmill.prepared.table import ParquetTable, PreparedRows, find_table, prepared_with
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.documents import digest
from clickmill.transform.metadata import read_metadata
from clickmill.workspace.layout import PARQUET, TRANSFORM


def find_prepared_rows(session: Session) -> PreparedRows:
    """Returns the rows in crit_parquet/, together with the transform that made them.

    It raises an error unless transform/ is that very transform, because ids would otherwise be
    silently wrong.
    """
    workspace = session.workspace
    table = find_table(workspace)
    if table.is_external:
        raise WorkspaceError(
            f"Another tool wrote {workspace.root / PARQUET}, so there is no transform that says "
            "what its ids mean.\nPrepare the raw logs in another --base-dir."
        )
    folder = workspace.root / TRANSFORM
    if not workspace.is_intact(TRANSFORM):
        raise WorkspaceError(
            f"{folder} is damaged, or is not the transform that prepared the rows.\n"
            "`clickmill prepare` rebuilds it."
        )
    warn_about_table(session, table)

    fit = read_metadata(folder)
    with open_parquet(table.files[0].path) as file:
        columns = fit.file_columns(file.schema_arrow)
    day_keys = {}
    earlier_generations = {}
    for day in table.rows_by_day:
        result = workspace.manifest.results[DAY_RESULT + day]
        day_keys[day] = result.key
        fingerprint = prepared_with(workspace, table, day, fit)
        if fingerprint != fit.fingerprint:
            earlier_generations[day] = fingerprint
            day_keys[day] = digest(result.key, fit.fingerprint)
    return PreparedRows(table, fit, columns, day_keys, earlier_generations)


def warn_about_table(session: Session, table: ParquetTable) -> None:
    """Tells the user if another tool wrote crit_parquet/, or if it has stray files or old days."""
    if table.is_external:
        session.progress.info(
            f"Another tool wrote {PARQUET}/, so it is read as it is. Missing values count as 0."
        )
    elif "prepare" not in session.seconds:  # Otherwise this command has just checked the folder.
        warn_about_external_files(session, PARQUET)
        warn_about_outdated_days(session)


def warn_about_external_files(session: Session, folder: str) -> None:
    """Warns about the first file in a Parquet folder that this workspace did not write."""
    if paths := external_files(session.workspace, folder):
        session.progress.warn(
            f"{paths[0]} was not written by clickmill. clickmill keeps it and ignores it, but "
            "other programs that read the folder will include it."
        )


def warn_about_outdated_days(session: Session) -> None:
    """Warns if the prepared days are not the workspace's days, which `stats` can change."""
    manifest = session.workspace.manifest
    prepared_days = {name for name in manifest.results if name.startswith(DAY_RESULT)}
    requested_days = {DAY_RESULT + name for name in manifest.request.days}
    if prepared_days and prepared_days != requested_days:
        session.progress.warn(f"{PARQUET}/ holds the earlier days. `clickmill run` updates it.")
