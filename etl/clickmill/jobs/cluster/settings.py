"""Combines the options of `cluster` with the settings that the workspace remembers."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from clickmill.jobs.cluster.centers import SavedCenters, read_centers
from clickmill.jobs.cluster.columns import match_columns
from clickmill.jobs.cluster.options import (
    DBSCAN,
    KMEANS,
    KMEANS_FIT_OPTIONS,
    ClusterOptions,
    ClusterSettings,
    DbscanSettings,
)
from clickmill.jobs.session import Session

CLUSTER_SETTINGS = "cluster"
"""The name under which the workspace remembers the `ClusterSettings`."""


def cluster_settings(session: Session[ClusterOptions]) -> ClusterSettings:
    """Returns the current settings, and refuses options that their algorithm does not have."""
    resolve_columns(session)
    settings = session.settings(CLUSTER_SETTINGS, ClusterSettings, **_implied_changes(session))
    session.options.check_algorithm(settings.algorithm)
    if settings.algorithm == DBSCAN:
        # The workspace remembers these from now on, in case the command is killed.
        dbscan_settings(session)
    return settings


def dbscan_settings(session: Session) -> DbscanSettings:
    """Returns the current settings that only DBSCAN has."""
    return session.settings(DBSCAN, DbscanSettings)


def saved_centers(settings: ClusterSettings) -> SavedCenters | None:
    """Returns the centers that --centers named, or None if the settings do not use any."""
    if settings.algorithm == KMEANS and settings.saved:
        return SavedCenters(**settings.saved)
    return None


def resolve_columns(session: Session[ClusterOptions]) -> None:
    """Checks --columns, and replaces it in the session's options by the schema's own names."""
    if session.options.columns is not None:
        columns = match_columns(session.options.columns, session.workspace.manifest.schema)
        session.options = session.options.with_values(columns=columns)


def _implied_changes(session: Session[ClusterOptions]) -> dict[str, Any]:
    """Returns the fields of `ClusterSettings` that are not simply the option of the same name.

    Giving any option of the fit ends the use of saved centers, and a single k ends a sweep.
    """
    options = session.options
    manifest = session.workspace.manifest
    changes: dict[str, Any] = {}
    if isinstance(options.k, tuple):
        changes = {"k": options.k[0], "sweep": options.k}
    elif options.k is not None:
        changes = {"k": options.k, "sweep": ()}
    remembered = manifest.request.options.get(CLUSTER_SETTINGS, {})
    if options.columns is None and not remembered.get("columns"):
        changes["columns"] = manifest.schema.dense
    if options.centers:
        path = Path(options.centers)
        changes |= {
            "centers": session.layout.stored_path(path),
            "saved": asdict(read_centers(path, manifest.schema)),
        }
    elif options.given_flags(*KMEANS_FIT_OPTIONS):
        changes |= {"centers": "", "saved": None}
    return changes
