"""Finds the prepared days among a workspace's results, and the files that other tools wrote."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from clickmill.sources.discovery.names import natural_key
from clickmill.storage.documents import digest
from clickmill.transform.encoder import PARQUET_FORMAT
from clickmill.transform.residuals import SUFFIX as RESIDUALS_SUFFIX
from clickmill.workspace.details import DayDetails
from clickmill.workspace.layout import PARQUET, RESIDUALS, Layout
from clickmill.workspace.manifest import CountedDay, Result
from clickmill.workspace.store import StagedOutput, Workspace

DAY_RESULT = "day:"
"""The result that holds a day's Parquet files is named with this prefix and the day's name."""

_PARQUET_SUFFIXES = ".parquet", ".parq", ".pq"
_PARQUET_MAGIC = b"PAR1"


def day_key(day: CountedDay, fingerprint: str, folder: str = PARQUET) -> str:
    """Returns the cache key of a day's Parquet files, given their transform's fingerprint."""
    return digest(PARQUET_FORMAT, day.name, day.key, day.parts, fingerprint, folder)


def generation_of(
    day: CountedDay, results: Mapping[str, Result], lineage: Sequence[str]
) -> str | None:
    """Returns the fingerprint in `lineage` with which exactly these rows were prepared, if any."""
    result = results.get(DAY_RESULT + day.name)
    if result is None:
        return None
    details = DayDetails.from_result(result)
    candidates = [details.transform] if details.transform else lineage
    for fingerprint in candidates:
        if fingerprint in lineage and result.key == day_key(day, fingerprint, details.folder):
            return fingerprint
    return None


def days_in_parquet(
    results: Mapping[str, Result | StagedOutput | None],
) -> list[Result | StagedOutput]:
    """Returns the results of the days in crit_parquet/.

    They are sorted by name as plain strings, which is stable but is not the order of the days.
    """
    days = [result for name, result in sorted(results.items()) if name.startswith(DAY_RESULT)]
    return [day for day in days if day and DayDetails.from_result(day).folder == PARQUET]


def residuals_name(parquet_name: str) -> str:
    """Returns the file with a prepared file's residuals. Both are relative to the workspace."""
    return f"{RESIDUALS}/{Path(parquet_name).stem}{RESIDUALS_SUFFIX}"


def dense_rows_key(results: Mapping[str, Result | StagedOutput | None]) -> str:
    """Returns a digest of the dense values in crit_parquet/. A new vocabulary leaves it alone."""
    return digest([DayDetails.from_result(day).dense_rows for day in days_in_parquet(results)])


def external_files(workspace: Workspace, folder: str) -> list[Path]:
    """Returns the files under a Parquet folder that this workspace did not write, in name order.

    Like Parquet readers, it ignores files and folders whose names start with "." or "_".
    """
    owned_files = workspace.owned_files()
    folder_path = workspace.root / folder
    paths = [
        path
        for path in folder_path.rglob("*")
        if workspace.layout.stored_path(path) not in owned_files
        and not any(name.startswith((".", "_")) for name in path.relative_to(folder_path).parts)
        and path.is_file()
    ]
    return sorted(paths, key=lambda path: natural_key(str(path)))


def external_parquet(workspace: Workspace, folder: str = PARQUET) -> list[Path]:
    """Returns the folder's Parquet files if another tool wrote all of them, and otherwise none."""
    owned_files = (name for name in workspace.owned_files() if name.startswith(f"{folder}/"))
    if any((workspace.root / name).exists() for name in owned_files):
        return []
    return [path for path in external_files(workspace, folder) if _is_parquet(path)]


def has_external_parquet(base_dir: str | Path) -> bool:
    """Returns whether the workspace in this folder has a crit_parquet/ that another tool wrote."""
    with closing(Workspace(Layout.from_base_dir(base_dir), read_only=True)) as workspace:
        return bool(external_parquet(workspace))


def _is_parquet(path: Path) -> bool:
    if path.suffix in _PARQUET_SUFFIXES:
        return True
    with path.open("rb") as file:
        return file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC
