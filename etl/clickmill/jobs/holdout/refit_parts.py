"""Gets the raw values of prepared days back, from the raw files or by decoding crit_parquet/."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from clickmill.jobs.holdout import refit_tasks
from clickmill.jobs.holdout.refit_tasks import RawPart
from clickmill.jobs.scan import tasks
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.scan.inputs import counted_by_name, find_counted, remembered_days
from clickmill.jobs.scan.staging import StagedSplit, StagingTask, part_path
from clickmill.jobs.session import Session, Step
from clickmill.prepared.days import generation_of
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest
from clickmill.transform.decoding import ColumnDecoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.work_directory import WorkDirectory


def days_with_raw_files(session: Session, days: Sequence[CountedDay]) -> dict[str, DayState]:
    """Returns, by name, those of the days whose raw files are still the ones that were prepared."""
    workspace = session.workspace
    input_days = remembered_days(session)
    counted_days = counted_by_name(workspace)
    states = {}
    for counted in days:
        day = input_days.get(counted.name)
        if day and day.available and find_counted(day, counted_days, workspace) is counted:
            states[day.name] = DayState(
                day,
                counted,
                needs_counting=False,
                part_rows=counted.part_rows,
                reading=counted.reading,
                schema=workspace.manifest.schema,
                side_tables=session.layout.side_tables if workspace.manifest.schema.log else None,
            )
    return states


def stage_raw_parts(
    session: Session, work_dir: WorkDirectory, states: Sequence[DayState]
) -> list[RawPart]:
    """Reads the days' raw files again into scratch files, and returns their parts in order."""
    stagings = []
    steps = []
    for state in states:
        for index, split in enumerate(state.splits):
            key = digest(state.day.name, index, state.parts_key, split.file_size, split.file_times)
            staging = StagingTask(
                split,
                state.reading,
                work_dir.scratch / "raw" / key,
                None,
                keep_first_rows=False,
                spare_core=False,
                keep_rows=True,
                staging_dirs=(),
            )
            stagings.append((state.day.name, staging))
            steps.append(Step(key, Task(partial(tasks.stage, staging), split.expected_rows)))
    task_results = session.perform(work_dir.journal, "read", steps)

    parts = []
    for (day, staging), task_result in zip(stagings, task_results, strict=True):
        staged = msgspec.convert(task_result.details, StagedSplit)
        for index, part in enumerate(staged.parts):
            path = part_path(staging.prefix, index)
            parts.append(RawPart(day, part.rows, path, staging.split.schema))
    return parts


class DayDecoders:
    """A decoder for each column, so that some days' prepared files can replace their raw files."""

    def __init__(
        self,
        session: Session,
        work_dir: WorkDirectory,
        fit: TransformMetadata,
        days: Sequence[CountedDay],
    ) -> None:
        """Runs tasks that write each decoder's table. `fit` is the workspace's transform."""
        self._session = session
        self._work_dir = work_dir
        self._schema = fit.schema
        days_by_generation = defaultdict(list)
        for day in days:
            fingerprint = generation_of(day, session.workspace.manifest.results, fit.lineage)
            assert fingerprint
            days_by_generation[fingerprint].append(day)
        self._groups = [
            self._write_tables(fit.generation(fingerprint), group_days)
            for fingerprint, group_days in days_by_generation.items()
        ]
        self.by_day = {day.name: group.decoders for group in self._groups for day in group.days}
        """The decoder of each column, by the name of the day."""

    def is_exact_for(self, fit: TransformMetadata, folder: Path) -> bool:
        """Returns whether this transform encodes the decoded rows just as it would the raw ones."""
        if fit.schema != self._schema:
            return False
        return all(self._is_exact(group, fit, folder) for group in self._groups)

    def _write_tables(self, fit: TransformMetadata, days: Sequence[CountedDay]) -> "_DecodedDays":
        root = self._session.layout.root
        key = digest("decode", fit.fingerprint, [day.key for day in days])
        folder = self._work_dir.scratch / "decoding" / key
        decoders = {
            name: ColumnDecoder(name, fit, root / TRANSFORM, folder / name)
            for name in fit.schema.features
        }
        count_files = [root / file for day in days for file in day.files]
        calls = {
            name: partial(refit_tasks.write_decoding_table, decoder, count_files)
            for name, decoder in decoders.items()
        }
        group = _DecodedDays(key, days, count_files, decoders)
        self._session.perform_by_column(self._work_dir, "decode", group.rows, calls, key)
        return group

    def _is_exact(self, group: "_DecodedDays", fit: TransformMetadata, folder: Path) -> bool:
        calls = {}
        for name, decoder in group.decoders.items():
            null_count = sum(day.nulls[name] for day in group.days)
            calls[name] = partial(
                refit_tasks.check_decoding, decoder, fit, folder, group.count_files, null_count
            )
        key = digest("check", group.key, fit.fingerprint)
        result = self._session.perform_by_column(self._work_dir, "check", group.rows, calls, key)
        return all(result.details.values())


@dataclass(frozen=True)
class _DecodedDays:
    """The days that one generation of the transform has prepared, and their decoders."""

    key: str
    days: Sequence[CountedDay]
    count_files: list[Path]
    decoders: dict[str, ColumnDecoder]

    @property
    def rows(self) -> int:
        return sum(day.rows for day in self.days)
