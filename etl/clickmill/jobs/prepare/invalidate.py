"""Finds the earlier results that new prepared rows make wrong, or merely out of date."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from clickmill.jobs.prepare.options import PrepareOptions
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.prepared.days import DAY_RESULT, dense_rows_key
from clickmill.workspace.clusterings import clustering_files, label_folders
from clickmill.workspace.details import ClusterDetails, StatsDetails
from clickmill.workspace.layout import REFIT, STATS
from clickmill.workspace.store import StagedOutput, Workspace

_JOBS_THAT_COPY_DAYS = "stats", "train-refit", "export-refit"
"""If one of these jobs fails or is killed, its work directory keeps staged parts of its days."""


def clear_unfinished_copies(session: Session) -> None:
    """Deletes the unfinished work of other jobs that may hold the rows of a retired day."""
    for job in _JOBS_THAT_COPY_DAYS:
        session.work_directory(job).clear()


def dropped_days(workspace: Workspace, states: Sequence[DayState]) -> list[str]:
    """Returns the result names of the prepared days that are not among these days."""
    kept_names = {DAY_RESULT + state.day.name for state in states}
    return [
        name
        for name in workspace.manifest.results
        if name.startswith(DAY_RESULT) and name not in kept_names
    ]


def stale_results(
    session: Session[PrepareOptions],
    changes: Mapping[str, StagedOutput | None],
) -> list[str]:
    """Returns the names of the results that have to be removed when `changes` are committed.

    Cluster labels belong to particular rows. A clustering itself stays, as it has its own
    normalization.
    """
    workspace = session.workspace
    results = workspace.manifest.results
    new_dense_rows = dense_rows_key({**results, **changes})
    stale_names = [
        name
        for name in label_folders(workspace.manifest)
        if ClusterDetails.from_result(results[name]).dense_rows != new_dense_rows
    ]
    for name in stale_names:
        session.progress.info(f"{name} belongs to the earlier rows, and is removed.")
    if REFIT in results and not _is_input(workspace, REFIT, session.options.transform):
        stale_names.append(REFIT)  # This copy of the earlier rows would only take up space.
    return stale_names


def warn_of_outdated_results(session: Session, states: Sequence[DayState]) -> None:
    """Warns of the results that `prepare` has kept because they are true of the earlier days."""
    results = session.workspace.manifest.results
    if stats := results.get(STATS):
        from clickmill.jobs.stats.job import days_key

        if StatsDetails.from_result(stats).days != days_key(states):
            session.progress.warn(
                f"{STATS} describes the earlier days. `clickmill run` updates it."
            )
    dense_rows = dense_rows_key(results)
    for name, file in clustering_files(session.workspace.manifest).items():
        if ClusterDetails.from_result(results[file]).dense_rows != dense_rows:
            session.progress.warn(
                f"{file} describes the earlier rows. `clickmill cluster --name {name}` updates it."
            )


def _is_input(workspace: Workspace, result_name: str, given_path: str | None) -> bool:
    """Returns whether an option's path names the result or a part of it, which then has to stay."""
    if given_path is None:
        return False
    return Path(given_path).resolve().is_relative_to((workspace.root / result_name).resolve())
