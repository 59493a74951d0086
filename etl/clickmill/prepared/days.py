"""What other jobs need to know of crit_parquet/."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from clickmill.sources.discovery.names import natural_key
from clickmill.storage.documents import digest
from clickmill.workspace.layout import PARQUET, Layout
from clickmill.workspace.manifest import Result
from clickmill.workspace.store import StagedOutput, Workspace

DAY_RESULT = "day:"
"""The start of each prepared day's name among the results."""


def days_in_parquet(
    results: Mapping[str, Result | StagedOutput | None],
) -> list[Result | StagedOutput]:
    """In no particular order."""
    return [
        result
        for name, result in sorted(results.items())
        if name.startswith(DAY_RESULT) and result and result.details["folder"] == PARQUET
    ]


def dense_rows_key(results: Mapping[str, Result | StagedOutput | None]) -> str:
    """Stands for the dense values in each file, which a new vocabulary does not change."""
    return digest([day.details["dense_rows"] for day in days_in_parquet(results)])


def others_files(workspace: Workspace, folder: str) -> list[Path]:
    """The visible files in a Parquet folder that this workspace did not write."""
    own, top = workspace.owned_files(), workspace.root / folder
    found = [
        path
        for path in top.rglob("*")
        if workspace.layout.stored_path(path) not in own
        and not any(part.startswith((".", "_")) for part in path.relative_to(top).parts)
        and path.is_file()
    ]
    return sorted(found, key=lambda path: natural_key(str(path)))


def foreign_parquet(workspace: Workspace, folder: str = PARQUET) -> list[Path]:
    """The folder's Parquet files, if another tool wrote all of them."""
    own = (name for name in workspace.owned_files() if name.startswith(f"{folder}/"))
    if any((workspace.root / name).exists() for name in own):
        return []
    return [path for path in others_files(workspace, folder) if _is_parquet(path)]


def has_foreign_parquet(base_dir: str | Path) -> bool:
    with closing(Workspace(Layout.from_base_dir(base_dir), read_only=True)) as workspace:
        return bool(foreign_parquet(workspace))


def _is_parquet(path: Path) -> bool:
    if path.suffix in (".parquet", ".parq", ".pq"):
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"
