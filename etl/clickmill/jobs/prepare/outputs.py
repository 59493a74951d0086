"""Works out which Parquet files the days should have, and which of them are missing."""

from collections.abc import Sequence
from dataclasses import dataclass

from clickmill.jobs.scan.day_state import DayPart, DayState
from clickmill.prepared.days import DAY_RESULT, day_key, generation_of
from clickmill.sources.discovery.names import part_file_name
from clickmill.storage.files import FileFingerprint
from clickmill.workspace.clusterings import label_folders
from clickmill.workspace.layout import (
    PARQUET,
    TRANSFORM,
    UNLABELLED_PARQUET,
)
from clickmill.workspace.store import Workspace


def changed_folders(workspace: Workspace) -> list[str]:
    """Returns the folders in which `prepare` may replace or delete files."""
    return [PARQUET, UNLABELLED_PARQUET, TRANSFORM, *label_folders(workspace.manifest)]


@dataclass(frozen=True)
class DayFiles:
    """The Parquet files of one day, each named by its path relative to the workspace."""

    state: DayState
    key: str
    """The cache key of the files."""
    folder: str
    parts: dict[str, DayPart]
    """The part that belongs in each file, in row order."""
    intact: dict[str, FileFingerprint]
    """The files that are already in place and up to date."""

    @property
    def missing(self) -> dict[str, DayPart]:
        """Returns the files that have to be written, each with its part."""
        return {name: part for name, part in self.parts.items() if name not in self.intact}


class ParquetOutputs:
    """The Parquet files that a workspace should have for these days."""

    def __init__(self, workspace: Workspace, states: Sequence[DayState]) -> None:
        self.states = states
        self._workspace = workspace
        self._has_labelled_days = any(state.labelled for state in states)

    @property
    def folders(self) -> list[str]:
        """Returns the folders that get at least one day."""
        return list(dict.fromkeys(map(self.folder_of, self.states)))

    def folder_of(self, state: DayState) -> str:
        """Returns the day's folder. A day without labels is set apart if other days have them."""
        if self._has_labelled_days and not state.labelled:
            return UNLABELLED_PARQUET
        return PARQUET

    def generation_of(self, state: DayState, generations: Sequence[str]) -> str | None:
        """Returns which of these fingerprints the day's rows were prepared with, if any."""
        if state.stored_counts is None:
            return None
        return generation_of(state.stored_counts, self._workspace.manifest.results, generations)

    def files_of(self, state: DayState, transform_fingerprint: str) -> DayFiles:
        """Returns the files that a counted day should have with this transform."""
        day = state.counted
        folder = self.folder_of(state)
        key = day_key(day, transform_fingerprint, folder)
        parts = {
            f"{folder}/{part_file_name(day.name, number)}": part
            for number, part in enumerate(state.parts)
        }
        intact = {}
        result = self._workspace.manifest.results.get(DAY_RESULT + day.name)
        if result and result.key == key:
            intact = self._workspace.intact_files(result.files)
        return DayFiles(state, key, folder, parts, intact)
