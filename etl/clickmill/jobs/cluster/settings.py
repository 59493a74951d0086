"""Combines the options of `cluster` with the settings that the workspace remembers."""

from pathlib import Path
from typing import Any

import msgspec

from clickmill.errors import UsageError
from clickmill.jobs.cluster.centers import SavedCenters, read_centers
from clickmill.jobs.cluster.columns import default_columns, match_columns
from clickmill.jobs.cluster.options import (
    CLUSTER_SETTINGS,
    DBSCAN,
    KMEANS,
    KMEANS_FIT_OPTIONS,
    ClusterOptions,
    ClusterSettings,
    DbscanSettings,
)
from clickmill.jobs.session import Session


def settings_names(session: Session) -> tuple[str, str]:
    """Returns the names under which the workspace remembers this clustering's two settings."""
    name = session.options.select(ClusterOptions).name
    suffix = "" if name in (None, KMEANS, DBSCAN) else f":{name}"
    return CLUSTER_SETTINGS + suffix, DBSCAN + suffix


def cluster_settings(session: Session[ClusterOptions]) -> ClusterSettings:
    """Returns the current settings, and refuses options that their algorithm does not have."""
    resolve_columns(session)
    settings = session.settings(
        settings_names(session)[0], ClusterSettings, **_implied_changes(session)
    )
    session.options.check_algorithm(settings.algorithm)
    if settings.algorithm == DBSCAN:
        schema = session.workspace.manifest.schema
        if categories := [name for name in settings.columns if name in schema.categorical]:
            raise UsageError(
                f"DBSCAN takes only numeric columns, and {categories[0]} is a category.\n"
                "Choose others with --columns, or use --algorithm kmeans."
            )
        # The workspace remembers these from now on, in case the command is killed.
        dbscan_settings(session)
    return settings


def dbscan_settings(session: Session) -> DbscanSettings:
    """Returns the current settings that only DBSCAN has."""
    return session.settings(settings_names(session)[1], DbscanSettings)


def saved_centers(settings: ClusterSettings) -> SavedCenters | None:
    """Returns the centers that --centers named, or None if the settings do not use any."""
    if settings.algorithm == KMEANS and settings.saved:
        return msgspec.convert(settings.saved, SavedCenters)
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
    remembered = manifest.request.options.get(settings_names(session)[0], {})
    if options.columns is None and not remembered.get("columns"):
        changes["columns"] = default_columns(manifest.schema)
    if options.name in (KMEANS, DBSCAN):
        changes["algorithm"] = options.name
    if options.centers:
        path = Path(options.centers)
        changes |= {
            "centers": session.layout.stored_path(path),
            "saved": msgspec.to_builtins(read_centers(path, manifest.schema)),
        }
    elif options.given_flags(*KMEANS_FIT_OPTIONS):
        changes |= {"centers": "", "saved": None}
    return changes
