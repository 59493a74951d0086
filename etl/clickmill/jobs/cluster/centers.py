"""Reads the centers of an earlier fit for `--centers`, and checks that they suit the rows.

Centers mean something only for rows whose dense columns were normalized in the same way.
"""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import UNSET, UnsetType

from clickmill.clustering.lloyd import MAX_ABS_VALUE
from clickmill.errors import DataError, WorkspaceError
from clickmill.schema import Schema
from clickmill.storage import documents
from clickmill.transform.metadata import TransformMetadata, read_metadata
from clickmill.transform.segments.space import ClusterSpace
from clickmill.transform.segments.stored import FORMAT, read_clustering

_REMEDY = "Name the clusters/kmeans.json of a workspace, or a copy of it."


@dataclass(frozen=True)
class SavedCenters:
    """The fields of kmeans.json that are needed to label other rows. They are a stored format."""

    columns: list[str]
    centers: list[list[float]]
    scales: list[list[float | None]] | None = None
    """The mean and the standard deviation with which each column was normalized.

    This is None if another tool prepared the rows.
    """
    steps: str | None = None
    """A digest of all that the dense values depend on, or None with the default dense steps."""
    space: ClusterSpace | UnsetType = UNSET
    """The space of the centers, which version 1 of the file does not have."""
    names: list[tuple[int, str]] | UnsetType = UNSET
    """The id and the name of each cluster that has a name. The file has them in its profiles."""


def read_centers(path: Path, schema: Schema) -> SavedCenters:
    """Reads and validates the centers in a kmeans.json."""
    if not path.is_file():
        raise WorkspaceError(f"There is no file {path}.\n{_REMEDY}")
    saved = documents.decode(
        path.read_bytes(), SavedCenters, newest=FORMAT, path=path, remedy=_REMEDY
    )
    if not _is_usable(saved, schema):
        raise WorkspaceError(f"{path} is damaged: its centers do not fit its columns.\n{_REMEDY}")
    if saved.space and (names := read_clustering(path).names):
        return replace(saved, names=list(names.items()))
    return saved


def normalization_fields(
    transform: TransformMetadata | None, columns: Sequence[str]
) -> dict[str, Any]:
    """Returns the fields `scales` and `steps` of kmeans.json, for rows from this transform.

    The file has no `steps` if the recipe has the default dense steps.
    """
    if transform is None:
        return {"scales": None}
    fitted = transform.dense
    columns = [name for name in columns if name in fitted]
    scales = [[fitted[name].get("mean"), fitted[name].get("std")] for name in columns]
    has_default_steps = len(transform.dense_digest_inputs) == 1
    if has_default_steps:
        return {"scales": scales}
    return {"scales": scales, "steps": documents.digest(transform.dense_digest_inputs)}


def check_normalization(
    centers: SavedCenters, transform: TransformMetadata | None, current_folder: Path | None = None
) -> None:
    """Raises a DataError if the centers are for rows that were normalized in another way.

    If `transform` is about to replace the one in `current_folder`, and the centers suit that one,
    the error says how to keep it.
    """
    if _has_same_normalization(centers, transform):
        return
    if current_folder and _has_same_normalization(centers, read_metadata(current_folder)):
        raise DataError(
            "The centers of --centers are for the current transform, and this command would "
            f"replace it with another fit.\nAdd --transform {shlex.quote(str(current_folder))} to "
            "keep it, or give -k instead of --centers to fit new centers."
        )
    raise DataError(
        "The centers of --centers are for rows that another fit normalized.\nLabel the raw rows "
        "with `clickmill assign`, prepare them with that fit's --transform or --fit-days, or give "
        "-k to fit new centers."
    )


def _is_usable(saved: SavedCenters, schema: Schema) -> bool:
    """Returns whether every center has one value of a usable size for each of the columns.

    The columns must also be distinct columns of the schema.
    """
    space = saved.space or None
    categories = {axis.name for axis in space.categories} if space else set()
    known = (set(schema.dense) - categories) | (categories & set(schema.scalar_categorical))
    column_count = len(saved.columns)
    if column_count == 0 or len(set(saved.columns) & known) != column_count:
        return False
    if space and space.columns != saved.columns:
        return False
    width = space.center_width if space else column_count
    if {len(center) for center in saved.centers} != {width}:
        return False
    return math.hypot(*(value for center in saved.centers for value in center)) <= MAX_ABS_VALUE


def _has_same_normalization(centers: SavedCenters, transform: TransformMetadata | None) -> bool:
    """Compares the normalizations. If either is unknown, they are taken to be the same."""
    fields = normalization_fields(transform, centers.columns)
    if not centers.scales or not fields["scales"]:
        return True
    return (centers.scales, centers.steps) == (fields["scales"], fields.get("steps"))
