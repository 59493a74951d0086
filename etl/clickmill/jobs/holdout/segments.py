"""Adds the column of --segments to a transform, so that whatever applies it computes the column."""

from dataclasses import replace
from pathlib import Path

from clickmill.errors import DataError
from clickmill.jobs.saved_clusterings import open_clustering
from clickmill.schema import Schema
from clickmill.storage.files import FileFingerprint, copy_file
from clickmill.transform.metadata import FORMAT, SEGMENT_CORES, TransformMetadata
from clickmill.transform.segments.model import CORES_FILE
from clickmill.transform.segments.stored import SavedClustering


def open_segments(root: Path, reference: str | None, schema: Schema) -> SavedClustering | None:
    """Returns the clustering that --segments names, if any, once it is known to suit the rows."""
    if reference is None:
        return None
    clustering = open_clustering(root, reference)
    if not clustering.suits(schema):
        raise DataError(
            f"{clustering.path} was fitted with another schema for its columns than these rows "
            "have.\nRun `clickmill cluster` again, with the same --name."
        )
    return clustering


def with_segments(fit: TransformMetadata, clustering: SavedClustering) -> TransformMetadata:
    """Returns the transform with the clustering's column, in place of any that it had."""
    files = {name: file for name, file in fit.files.items() if name != SEGMENT_CORES}
    if CORES_FILE in clustering.files:
        files[SEGMENT_CORES] = clustering.files[CORES_FILE]
    # Earlier generations lack the column, so their rows are not valid for this transform.
    return replace(fit.without_growths(), format=FORMAT, segments=clustering.model, files=files)


def copy_segment_files(
    fit: TransformMetadata, source: Path, folder: Path
) -> dict[str, FileFingerprint]:
    """Copies any core points from `source` into a transform's folder, and returns them by name."""
    if not fit.segments or fit.segments.centers is not None:
        return {}
    return {SEGMENT_CORES: copy_file(source / CORES_FILE, folder / SEGMENT_CORES)}
