"""Finds the saved clustering that an option names."""

from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.jobs.cluster.options import KMEANS
from clickmill.transform.segments.stored import SavedClustering, read_clustering
from clickmill.units import format_names
from clickmill.workspace.layout import CLUSTERS


def open_clustering(root: Path, reference: str | None) -> SavedClustering:
    """Returns the clustering with this name or path, once it is known to work on raw rows.

    Without a reference, it takes the workspace's only clustering, or else the one named kmeans.
    """
    folder = root / CLUSTERS
    paths = {path.stem: path for path in sorted(folder.glob("[!.]*.json"))}
    if reference is None:
        reference = next(iter(paths)) if len(paths) == 1 else KMEANS
    path = paths.get(reference) or paths.get(reference.lower())
    if path is None and (reference.lower().endswith(".json") or "/" in reference):
        path = Path(reference).expanduser().absolute()
    if path is None:
        remedy = "Run `clickmill cluster` first."
        if paths:
            remedy = f"Name one of {format_names(list(paths))}, or the path of a JSON file."
        raise WorkspaceError(f"There is no clustering {reference} in {folder}.\n{remedy}")
    clustering = read_clustering(path)
    clustering.check_takes_raw_rows()
    clustering.check_files()
    return clustering
