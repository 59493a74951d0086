"""Stages and commits what both algorithms write: a JSON document, and optionally labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from clickmill.prepared.table import ParquetTable
from clickmill.storage.files import FileFingerprint
from clickmill.workspace.store import StagedOutput, Workspace


def staged_label_files(
    table: ParquetTable,
    staging_folder: Path,
    labels_folder: str,
    fingerprints: Sequence[FileFingerprint | None],
) -> dict[str, tuple[Path, FileFingerprint]]:
    """Returns the label files as `StagedOutput.new_files` takes them.

    There is one for each file of the table, with the same name. `fingerprints` is in file order.
    """
    new_files = {}
    for file, fingerprint in zip(table.files, fingerprints, strict=True):
        assert fingerprint is not None
        new_files[f"{labels_folder}/{file.name}"] = staging_folder / file.name, fingerprint
    return new_files


def commit_outputs(
    workspace: Workspace,
    outputs: Mapping[str, StagedOutput],
    labels_folder: str,
    *,
    keep_labels: bool,
) -> None:
    """Commits the outputs, if there are any. Unless `keep_labels`, it deletes earlier labels."""
    changes: dict[str, StagedOutput | None] = dict(outputs)
    if not keep_labels and labels_folder in workspace.manifest.results:
        changes[labels_folder] = None
    if changes:
        workspace.commit(changes, [labels_folder])
