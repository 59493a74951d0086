"""Defines `Engine`, the interface between `prepare` and whatever fits and applies its transform."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from clickmill.jobs.prepare.options import PrepareOptions
from clickmill.jobs.scan.count import Stager
from clickmill.jobs.scan.day_state import DayPart, DayState
from clickmill.jobs.scan.staging import ParquetTarget
from clickmill.jobs.session import Session
from clickmill.schema import Schema
from clickmill.storage.documents import digest
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.metadata import OLDEST_FORMAT
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory


@dataclass(frozen=True)
class FitRequest:
    """The days and the columns of a fit."""

    days: Sequence[DayState]
    """The days to fit on, all of which have been counted."""
    columns: Sequence[ColumnFit]
    """The rules, the counts and the output paths of each column."""
    min_count: int
    """The value of --min-count, which the columns' rules already include."""
    key: str
    """The transform's cache key."""

    @property
    def rows(self) -> int:
        """Returns the number of rows in all the days."""
        return sum(state.rows for state in self.days)


@dataclass(frozen=True)
class PendingFile:
    """A Parquet file that has to be written."""

    part: DayPart
    target: ParquetTarget
    """The transform to apply, and the metadata for the file."""
    staged_path: Path
    """The path at which the file is to wait for the commit."""


class Engine(ABC):
    """A way to fit a transform and to write rows with it, for the duration of one job.

    With every engine, clickmill itself reads, checks and counts the raw rows, and commits the
    results. An engine gets the rows from `stager`.
    """

    cache_key_tags: ClassVar[tuple[str, ...]] = ()
    """What the engine adds to the transform's cache key, so that switching engines fits again."""

    def __init__(
        self, session: Session[PrepareOptions], work_dir: WorkDirectory, stager: Stager
    ) -> None:
        self.session = session
        self.work_dir = work_dir
        self.stager = stager

    @classmethod  # noqa: B027  (overriding it is optional)
    def check_recipe(cls, name: str) -> None:
        """Raises a UsageError if the engine cannot follow the recipe with this name."""

    @classmethod  # noqa: B027
    def check_schema(cls, schema: Schema) -> None:
        """Raises a UsageError if the engine cannot prepare rows of this schema."""

    @classmethod
    def extra_scratch_bytes(cls, schema: Schema, row_count: int) -> int:
        """Returns the scratch space that writing these rows takes beyond their staged parts."""
        return 0

    @property
    @abstractmethod
    def backend(self) -> str | None:
        """Returns "cpu" or "gpu", depending on which does the engine's work, if that is known."""

    @property
    def writes_while_counting(self) -> bool:
        """Returns whether the counting tasks should write Parquet if the transform is known."""
        return False

    def start(self, *, has_work: bool) -> None:  # noqa: B027
        """Gets ready before any row is read, so that an engine that cannot run fails early."""

    @abstractmethod
    def fit(self, request: FitRequest) -> TaskResult:
        """Fits every column, and writes the vocabularies.

        The result lists those files. Its details have `FittedColumn.to_json()` by column name.
        """

    @abstractmethod
    def write(self, files: Mapping[str, PendingFile]) -> dict[str, TaskResult]:
        """Writes the files, and returns a task result with one staged file under each key.

        It also records each result in the task journal under that key, so that the job can resume.
        """

    def close(self) -> None:  # noqa: B027
        """Stops any processes that the engine has started."""

    def _run_column_tasks(
        self, request: FitRequest, calls: Mapping[str, Callable[[], TaskResult]]
    ) -> TaskResult:
        """Runs the call of each column on the workers, and returns what `fit` has to return."""
        key = digest(request.key, OLDEST_FORMAT)  # Later formats only add kinds of file.
        return self.session.perform_by_column(self.work_dir, "fit", request.rows, calls, key)
