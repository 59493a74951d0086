"""`cluster --centers`: the centers of an earlier fit, to label other rows with."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clickmill.errors import DataError, WorkspaceError
from clickmill.schema import Schema
from clickmill.storage import documents
from clickmill.transform.metadata import TransformMetadata, read_metadata

FORMAT = 1
_REMEDY = "Name the clusters/kmeans.json of a workspace, or a copy of it."


@dataclass(frozen=True)
class Centers:
    columns: list[str]
    centers: list[list[float]]
    scales: list[list[float | None]] | None = None
    """Each column's mean and deviation in the Transform that the rows went through."""
    steps: str | None = None
    """Stands for their other steps, under a recipe whose dense steps are not the default's."""


def read_centers(path: Path, schema: Schema) -> Centers:
    if not path.is_file():
        raise WorkspaceError(f"There is no file {path}.\n{_REMEDY}")
    found = documents.decode(path.read_bytes(), Centers, newest=FORMAT, path=path, remedy=_REMEDY)
    widths, cells = set(map(len, found.centers)), [x for center in found.centers for x in center]
    are_dense = 0 < len(found.columns) == len(set(found.columns) & set(schema.dense))
    if widths != {len(found.columns)} or not are_dense or math.hypot(*cells) > 1e15:
        raise WorkspaceError(f"{path} is damaged: its centers do not fit its columns.\n{_REMEDY}")
    return found


def normalization(fit: TransformMetadata | None, columns: Sequence[str]) -> dict[str, Any]:
    """The fields of `Centers` that tell what the rows went through."""
    if fit is None:
        return {"scales": None}
    scales = [[fit.dense[name].get("mean"), fit.dense[name].get("std")] for name in columns]
    is_usual = len(fit.dense_basis) == 1
    return {"scales": scales, **({} if is_usual else {"steps": documents.digest(fit.dense_basis)})}


def check_scales(
    centers: Centers, fit: TransformMetadata | None, earlier: Path | None = None
) -> None:
    """Refuses centers that do not suit the fit. `earlier` is the Transform in place."""
    if _suit(centers, fit):
        return
    if earlier and _suit(centers, read_metadata(earlier)):
        raise DataError(
            "The centers of --centers are for the Transform that is in place, and this command "
            f"would replace it with another fit.\nAdd --transform {shlex.quote(str(earlier))} to "
            "keep it, or give -k instead of --centers to fit new centers."
        )
    raise DataError(
        "The centers of --centers are for rows that another fit normalized.\nPrepare these "
        "rows with that fit's --transform or --fit-days, or give -k to fit again."
    )


def _suit(centers: Centers, fit: TransformMetadata | None) -> bool:
    now = Centers(centers.columns, centers.centers, **normalization(fit, centers.columns))
    return not (centers.scales and now.scales) or centers == now
