"""The two places from which a refit gets its rows: the raw files, and crit_parquet/."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from clickmill.jobs.holdout import refit_tasks
from clickmill.jobs.holdout.refit_tasks import RawPart
from clickmill.jobs.scan import tasks
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.scan.inputs import counted_by_name, find_counted, named_days
from clickmill.jobs.scan.staging import Staged, Staging, part_path
from clickmill.jobs.session import Session, Step
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest
from clickmill.transform.decoding import ColumnDecoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.work_directory import WorkDirectory


def raw_sources(session: Session, days: Sequence[CountedDay]) -> dict[str, DayState]:
    """Returns those of the days whose raw files are still the ones that were prepared."""
    named, counts, sources = named_days(session), counted_by_name(session.workspace), {}
    for counted in days:
        day = named.get(counted.name)
        if day and day.available and find_counted(day, counts, session.workspace) is counted:
            sources[day.name] = DayState(
                day,
                counted,
                False,
                counted.part_rows,
                counted.reading,
                session.workspace.manifest.schema,
            )
    return sources


def stage_raw_parts(
    session: Session, work_dir: WorkDirectory, sources: Sequence[DayState]
) -> list[RawPart]:
    """Reads the days again, and returns their parts in order."""
    stagings, steps = [], []
    for source in sources:
        for index, split in enumerate(source.splits):
            key = digest(source.day.name, index, source.cut, split.file_size, split.file_times)
            staging = Staging(
                split,
                source.reading,
                work_dir.scratch / "raw" / key,
                None,
                keep_firsts=False,
                spare_core=False,
                keep_rows=True,
                draft_folders=(),
            )
            stagings.append((source.day.name, staging))
            steps.append(Step(key, Task(partial(tasks.stage, staging), split.expected_rows)))
    task_results = session.perform(work_dir.journal, "read", steps)
    return [
        RawPart(day, part.rows, part_path(staging.prefix, number), staging.split.schema)
        for (day, staging), task_result in zip(stagings, task_results, strict=True)
        for number, part in enumerate(msgspec.convert(task_result.details, Staged).parts)
    ]


class Decoding:
    """Lets the prepared files of some days stand in for their raw files."""

    def __init__(
        self,
        session: Session,
        work_dir: WorkDirectory,
        fit: TransformMetadata,
        days: Sequence[CountedDay],
    ) -> None:
        """Builds each column's table. `fit` is that of the workspace's transform/."""
        self._session, self._work_dir, self._days = session, work_dir, days
        self._schema = fit.schema
        root = session.layout.root
        self._counts = [root / file for day in days for file in day.files]
        self.decoders = {
            name: ColumnDecoder(name, fit, root / TRANSFORM, work_dir.scratch / "decoding" / name)
            for name in fit.schema.features
        }
        calls = {
            name: partial(refit_tasks.write_decoding_table, decoder, self._counts)
            for name, decoder in self.decoders.items()
        }
        self._rows = sum(day.rows for day in days)
        session.perform_by_column(work_dir, "decode", self._rows, calls, "decode")

    def suits(self, fit: TransformMetadata, folder: Path) -> bool:
        """Returns whether this Transform makes the same of the decoded rows as of the raw ones."""
        if fit.schema != self._schema:
            return False
        nulls = {name: sum(day.nulls[name] for day in self._days) for name in self.decoders}
        calls = {
            name: partial(refit_tasks.check_decoding, each, fit, folder, self._counts, nulls[name])
            for name, each in self.decoders.items()
        }
        key = digest("check", fit.fingerprint)
        checked = self._session.perform_by_column(self._work_dir, "check", self._rows, calls, key)
        return all(checked.details.values())
