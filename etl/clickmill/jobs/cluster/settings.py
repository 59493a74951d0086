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
from clickmill.schema import Schema, describe_columns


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
    manifest = session.workspace.manifest
    changes: dict[str, Any] = {}
    if isinstance(options.k, tuple):
        changes = {"k": options.k[0], "sweep": options.k}
    elif options.k is not None:
        changes = {"k": options.k, "sweep": ()}
    remembered = manifest.request.options.get("cluster", {})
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
    return session.settings("cluster", ClusterSettings, **changes)


def resolve_columns(session: Session[ClusterOptions]) -> None:
    """Checks --columns, and replaces it in the session's options by the schema's own names."""
    if session.options.columns is not None:
        columns = _match_columns(session.options.columns, session.workspace.manifest.schema)
        session.options = session.options.with_values(columns=columns)


def _match_columns(names: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Returns the dense columns that have these names in any case, or all of them for "all"."""
    lower_names = [name.lower() for name in names]
    by_name = {column.lower(): column for column in schema.dense}
    if set(lower_names) <= set(by_name) and len(set(lower_names)) == len(lower_names):
        return tuple(by_name[name] for name in lower_names)
    if lower_names == [ALL_COLUMNS]:
        return schema.dense
    raise UsageError(
        f"--columns must be all, or different columns from {describe_columns(schema.dense)}, "
        f"not {','.join(names)!r}."
    )
