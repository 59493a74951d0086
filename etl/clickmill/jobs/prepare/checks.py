"""Refuses to start `prepare` where it would harm the user's files or could not commit its own."""

from collections.abc import Sequence
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.jobs.prepare.outputs import ParquetOutputs, changed_folders
from clickmill.jobs.scan.day_state import DayState
from clickmill.prepared.days import external_parquet
from clickmill.workspace.store import Workspace


def check_output_folders(workspace: Workspace, outputs: ParquetOutputs) -> None:
    """Raises a WorkspaceError unless the job is free to replace the files in its folders."""
    for folder in outputs.folders:
        if external_parquet(workspace, folder):
            raise WorkspaceError(
                f"Will not write to {workspace.root / folder}: it holds Parquet that this "
                "workspace did not write.\nUse another --base-dir, or move it away."
            )
    workspace.check_folders(changed_folders(workspace))
    _refuse_results_as_input(workspace, outputs.states)


def _refuse_results_as_input(workspace: Workspace, states: Sequence[DayState]) -> None:
    """Refuses an input file that the job would replace or delete, as inputs must never change."""
    owned_files = workspace.owned_files()
    result_paths = set()
    for folder in changed_folders(workspace):
        real_folder = (workspace.root / folder).resolve()
        for name in owned_files:
            if name.startswith(f"{folder}/"):
                result_paths.add(real_folder / name.removeprefix(f"{folder}/"))
    for state in states:
        for path in state.day.files:
            if isinstance(path, Path) and path.resolve() in result_paths:
                raise WorkspaceError(
                    f"{path} is a result of this workspace, which `prepare` would replace.\n"
                    "Use another --base-dir, or name the raw days with --replace."
                )
