"""Opens the prepared rows for a job, and warns of files and days that they leave out."""

from clickmill.errors import WorkspaceError
from clickmill.jobs.session import Session
from clickmill.prepared.days import (
    DAY_RESULT,
    others_files,
)
from clickmill.prepared.table import Prepared, Table, find_table
from clickmill.sources.readers.parquet import open_parquet
from clickmill.transform.metadata import read_metadata
from clickmill.workspace.layout import PARQUET, TRANSFORM


def mention_others_files(session: Session, folder: str) -> None:
    for path in others_files(session.workspace, folder)[:1]:
        session.progress.warn(
            f"{path} is not clickmill's. It stays and is left out, but other readers will take it."
        )


def mention_other_days(session: Session) -> None:
    """`stats` may add or drop days that `prepare` has not seen yet."""
    manifest = session.workspace.manifest
    prepared = {name for name in manifest.results if name.startswith(DAY_RESULT)}
    if prepared and prepared != {DAY_RESULT + name for name in manifest.request.days}:
        session.progress.warn(f"{PARQUET}/ holds the earlier days. `clickmill run` updates it.")


def find_prepared(session: Session) -> Prepared:
    """Every file must come from the Transform that is in place, or ids would silently be wrong."""
    workspace, table = session.workspace, find_table(session.workspace)
    if not table.scales:
        raise WorkspaceError(
            f"Another tool wrote {workspace.root / PARQUET}, so no Transform tells what its ids "
            "mean.\nPrepare the raw logs in another --base-dir."
        )
    folder = workspace.root / TRANSFORM
    if not workspace.is_intact(TRANSFORM):
        raise WorkspaceError(
            f"{folder} is damaged, or is another fit than the one that prepared the rows.\n"
            "`clickmill prepare` rebuilds it."
        )
    mention_table(session, table)
    fit = read_metadata(folder)
    with open_parquet(table.files[0].path) as file:
        labels = [fit.schema.label_column] if fit.schema.label in file.schema_arrow.names else []
    keys = {day: workspace.manifest.results[DAY_RESULT + day].key for day in table.days}
    return Prepared(table, fit, [*labels, *fit.columns], keys)


def mention_table(session: Session, table: Table) -> None:
    if not table.scales:
        session.progress.info(
            f"{PARQUET}/ is another tool's, and is read as it is. Missing values count as 0."
        )
    elif "prepare" not in session.seconds:
        mention_others_files(session, PARQUET)
        mention_other_days(session)
