"""`cluster --centers`: the centres of an earlier fit, to label other rows with."""

import math
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import DataError, WorkspaceError
from clickmill.schema import CRITEO
from clickmill.storage import documents

FORMAT = 1
_REMEDY = "Name the clusters/kmeans.json of a workspace, or a copy of it."


@dataclass(frozen=True)
class Centres:
    columns: list[str]
    centers: list[list[float]]
    scales: list[list[float | None]] | None = None
    """Each column's mean and deviation in the Transform that the rows went through."""


def read_centres(path: Path) -> Centres:
    if not path.is_file():
        raise WorkspaceError(f"There is no file {path}.\n{_REMEDY}")
    found = documents.decode(path.read_bytes(), Centres, newest=FORMAT, path=path, remedy=_REMEDY)
    widths, cells = set(map(len, found.centers)), [x for centre in found.centers for x in centre]
    are_dense = 0 < len(found.columns) == len(set(found.columns) & set(CRITEO.dense))
    if widths != {len(found.columns)} or not are_dense or math.hypot(*cells) > 1e15:
        raise WorkspaceError(f"{path} is damaged: its centres do not fit its columns.\n{_REMEDY}")
    return found


def check_scales(centres: Centres, scales: list[list[float]] | None) -> None:
    if centres.scales and scales and centres.scales != scales:
        raise DataError(
            "The centres of --centers are for rows that another fit normalized.\nPrepare these "
            "rows with that fit's --transform or --fit-days, or give -k to fit again."
        )
