"""Combines the options of `cluster` with the settings that the workspace remembers."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clickmill.errors import UsageError
from clickmill.jobs.cluster.centers import read_centers
from clickmill.jobs.cluster.options import (
    ALL_COLUMNS,
    DBSCAN,
    KMEANS_FIT_OPTIONS,
    ClusterOptions,
    ClusterSettings,
    DbscanSettings,
)
from clickmill.jobs.session import Session
from clickmill.schema import CRITEO


def cluster_settings(session: Session[ClusterOptions]) -> ClusterSettings:
    """Returns the current settings, and refuses options that their algorithm does not have."""
    settings = kmeans_settings(session)
    session.options.check_algorithm(settings.algorithm)
    if settings.algorithm == DBSCAN:
        # The workspace remembers these from now on, in case the command is killed.
        session.settings(DBSCAN, DbscanSettings)
    return settings


def kmeans_settings(session: Session[ClusterOptions]) -> ClusterSettings:
    """Returns the current settings of KMeans, some of which DBSCAN shares.

    Giving any option of the fit ends the use of saved centers, and a single k ends a sweep.
    """
    resolve_columns(session)
    options = session.options
    changes: dict[str, Any] = {}
    if isinstance(options.k, tuple):
        changes = {"k": options.k[0], "sweep": options.k}
    elif options.k is not None:
        changes = {"k": options.k, "sweep": ()}
    if options.centers:
        path = Path(options.centers)
        changes |= {"centers": session.layout.stored(path), "saved": asdict(read_centers(path))}
    elif options.given_flags(*KMEANS_FIT_OPTIONS):
        changes |= {"centers": "", "saved": None}
    return session.settings("cluster", ClusterSettings, **changes)


def resolve_columns(session: Session[ClusterOptions]) -> None:
    """Checks --columns, and replaces it in the session's options by the schema's own names."""
    if session.options.columns is not None:
        columns = _match_columns(session.options.columns, CRITEO.dense)
        session.options = session.options.with_values(columns=columns)


def _match_columns(names: Sequence[str], dense: Sequence[str]) -> tuple[str, ...]:
    """Returns the dense columns with these names. Case matters only where two columns need it."""
    by_name = {column.upper(): column for column in dense}
    columns = tuple(name if name in dense else by_name.get(name.upper(), name) for name in names)
    if set(columns) <= set(dense) and len(set(columns)) == len(columns):
        return columns
    if [name.lower() for name in names] == [ALL_COLUMNS]:
        return tuple(dense)
    raise UsageError(
        f"--columns must be all, or different columns from {dense[0]} to {dense[-1]}, "
        f"not {','.join(names)!r}."
    )
