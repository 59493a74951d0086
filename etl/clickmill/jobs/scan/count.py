"""Reads days once: stages their parts, and merges the parts' counts into each day's."""

import itertools
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

import msgspec

from clickmill.backends import GPU
from clickmill.backends.steps import COUNT, PARSE, READ, WRITE
from clickmill.counts.merging import plan_merge
from clickmill.counts.parts import PartSummary
from clickmill.counts.runs import FIRSTS
from clickmill.errors import DataError
from clickmill.jobs.scan import tasks
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.scan.staging import (
    ParquetTarget,
    Staged,
    Staging,
    counts_path,
    part_path,
    rejections_in,
)
from clickmill.jobs.session import Session, Step
from clickmill.runtime.tasks import Task
from clickmill.schema import Schema
from clickmill.sources.file_format import RawFile
from clickmill.sources.input_splits import no_rows
from clickmill.storage import array_file, documents
from clickmill.storage.documents import digest
from clickmill.storage.files import FileFingerprint, concat_fingerprints, write_file
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.work_directory import WorkDirectory

REJECTED_FORMAT = 1

Part = tuple[int, int]
"""A stretch of a day, and a part of that stretch."""
TargetOf = Callable[[DayState], ParquetTarget | None]
"""Tells where a day's Parquet goes, if it is to be written while the day is read."""


class Stager:
    def __init__(self, session: Session, work_dir: WorkDirectory, *, keep_rows: bool) -> None:
        self._session, self._work_dir, self._keep_rows = session, work_dir, keep_rows
        self._folders: dict[str, Path] = {}
        self.run = uuid.uuid4().hex
        """Sets what this command leaves on the workers apart from what others leave."""
        self.counted_days: set[str] = set()
        """The days that this command has counted."""

    def count(self, sources: Sequence[DayState], target_of: TargetOf | None = None) -> None:
        """Give every source its counts."""
        session, workspace = self._session, self._session.workspace
        pending = [source for source in sources if source.needs_counting]
        for source in pending:
            workspace.manifest.begun_part_rows = source.part_rows
        workspace.save()
        work = [(source, index, None) for source in pending for index in range(len(source.splits))]
        task_results = iter(self._stage(work, target_of))
        days, steps, owners = [], [], []
        for source in pending:
            own = [next(task_results) for _ in source.splits]
            staged = [msgspec.convert(task_result.details, Staged) for task_result in own]
            files = {path for task_result in own for path in task_result.files}
            days.append(self._counted_day(source, staged))
            merges = list(self._merge_steps(source, days[-1], staged, files))
            steps += merges
            owners += [days[-1]] * len(merges)
        for day, task_result in zip(
            owners, session.perform(self._work_dir.journal, "count", steps), strict=True
        ):
            day.files |= {
                session.layout.stored_path(path): file_fingerprint
                for path, file_fingerprint in task_result.files.items()
            }
            workspace.start_flushing(task_result.files)
        for source, day in zip(pending, days, strict=True):
            source.known, source.needs_counting = day, False
            self.counted_days.add(day.name)
        self._mention_twins(sources, pending)
        workspace.manifest.counted += days
        workspace.manifest.begun_part_rows = None
        workspace.save()

    def staged(self, wanted: Sequence[tuple[DayState, Part]]) -> list[Path]:
        """The staged file of each part. Those that are not there are read again."""
        paths = [part_path(self.prefix(source, at), part) for source, (at, part) in wanted]
        whole = self._work_dir.journal.intact_files(paths)
        pairs = zip(wanted, paths, strict=True)
        self.read_again([each for each, path in pairs if path not in whole], None)
        return paths

    def read_again(
        self, wanted: Sequence[tuple[DayState, Part]], target_of: TargetOf | None
    ) -> None:
        """Stages these parts of counted days, or with `target_of` writes them as Parquet."""
        splits: dict[tuple[str, int], tuple[DayState, int, list[int]]] = {}
        for source, (at, part) in wanted:
            splits.setdefault((source.day.name, at), (source, at, []))[2].append(part)
        self._stage(list(splits.values()), target_of)

    def prefix(self, source: DayState, index: int) -> Path:
        """What was staged from other files or with other settings is of no use, and goes."""
        name, stored = source.day.name, self._session.layout.stored_path
        if name not in self._folders:
            files = [(stored(s.file.path), s.file_size, s.file_times) for s in source.splits]
            key = digest(files, source.cut, source.reading, array_file.FORMAT, *_firsts(source))
            self._folders[name] = self._work_dir.scratch / f"{digest(name)}-{key}"
            for folder in self._earlier_folders[digest(name)] - {self._folders[name]}:
                shutil.rmtree(folder, ignore_errors=True)
        return self._folders[name] / str(index)

    @cached_property
    def _earlier_folders(self) -> dict[str, set[Path]]:
        """The folders that earlier commands left in scratch, by the digest of their day's name."""
        folders = defaultdict(set)
        for folder in self._work_dir.scratch.glob("*-*"):
            folders[folder.name.partition("-")[0]].add(folder)
        return folders

    def _stage(
        self,
        work: Sequence[tuple[DayState, int, Collection[int] | None]],
        target_of: TargetOf | None,
    ) -> list[TaskResult]:
        if not work:
            return []
        runtime, steps = self._session.runtime, []
        # A gzip stream is read by one task, so with few of them a second core has nothing to do.
        spare_core = 2 * len(work) <= runtime.capacity().slots
        has_parquet = any(source.splits[index].text is None for source, index, _ in work)
        with_cudf = [READ] if has_parquet and "cuDF" in runtime.backend_choice.libraries else []
        runtime.compare_with_cpu(PARSE, COUNT, *([WRITE] if self._keep_rows else []), *with_cudf)
        for source, index, only in work:
            split, prefix = source.splits[index], self.prefix(source, index)
            staging = Staging(
                split,
                source.reading,
                prefix,
                only,
                keep_firsts=source.needs_firsts,
                spare_core=spare_core,
                keep_rows=self._keep_rows,
                draft_folders=(self._work_dir.parquet_staging_dir, self._work_dir.staging_dir),
                may_hold=runtime.backend_choice.backend == GPU and only is None,
                target=target_of(source) if target_of else None,
            )
            # For counting, a finished step will do, whatever it did with the rows.
            purpose = [staging.target.key] if staging.target and only is not None else []
            key = digest(prefix.parent.name, index, only, *purpose)
            self._forget_if_staged_elsewhere(key, prefix)
            task = Task(partial(tasks.stage, staging), split.expected_rows)
            steps.append(Step(key, task, split.file.reading_order))

        def flush_drafts(_: int, task_result: TaskResult) -> None:
            drafts = (path for path in task_result.files if path.suffix == ".draft")
            self._session.workspace.start_flushing(drafts)

        name = "read and write" if target_of else "read"
        return self._session.perform(self._work_dir.journal, name, steps, flush_drafts)

    def _forget_if_staged_elsewhere(self, key: str, prefix: Path) -> None:
        """The ledger of a copied workspace still names the original's files in --scratch-dir."""
        task_result = self._work_dir.journal.recorded_result(key)
        if (
            task_result
            and task_result.files
            and all(p.parent != prefix.parent for p in task_result.files)
        ):
            self._work_dir.journal.forget(key)

    def _counted_day(self, source: DayState, staged: Sequence[Staged]) -> CountedDay:
        parts = [part for split in staged for part in split.parts]
        rejected = sum(each.position.rejected for each in staged)
        padded = sum(each.position.padded for each in staged)
        rejected_file = self._keep_rejected(source, staged) if rejected else None
        if not parts:
            raise self._nothing_left(source, staged) if rejected else no_rows(source.day)
        if rejected:
            self._session.progress.warn(
                f"{rejected:,} row{'s' * (rejected > 1)} of {source.day.name} rejected, and kept "
                f"in {rejected_file}"
            )
        stored, files = self._session.layout.stored_path, [each.file for each in source.splits]
        contents = _joined_file_fingerprints(
            zip(files, (each.content for each in staged), strict=True)
        )
        # An archive's members each report all of it, so the last one stands.
        shares = _joined_file_fingerprints(
            zip(files, (each.stored for each in staged), strict=True)
        )
        times = {each.file: each.file_times for each in source.splits}
        return CountedDay(
            name=source.day.name,
            key=digest([(s.size, s.checksum) for s in contents.values()], rejected, padded),
            sources={stored(f.path): replace(s, times=times[f]) for f, s in shares.items()},
            contents=list(contents.values()),
            labelled=source.labelled,
            synthetic=source.synthetic,
            partial=source.partial,
            reading=source.reading,
            rejected=rejected,
            rejected_file=stored(rejected_file) if rejected_file else None,
            padded=padded,
            clicks=sum(part.clicks for part in parts),
            nulls={
                name: sum(part.nulls[index] for part in parts)
                for index, name in enumerate(source.schema.features)
            },
            part_rows=source.part_rows,
            cut=source.cut,
            parts=[[part.rows for part in split.parts] for split in staged],
            files={},
            fractional=source.splits[0].fractional,
            first_nulls=_first_nulls(parts, source.schema) if source.needs_firsts else None,
            partitions=source.day.partitions_key(source.schema),
        )

    def _rejections(
        self, source: DayState, staged: Sequence[Staged]
    ) -> Iterator[dict[str, object]]:
        """Only now is it known how many lines come before each stretch."""
        lines_before: dict[object, int] = defaultdict(int)
        for index, (split, found) in enumerate(zip(source.splits, staged, strict=True)):
            for rejection in rejections_in(self.prefix(source, index), found):
                line = lines_before[split.file] + rejection.line
                place = {"format": REJECTED_FORMAT, "file": str(split.file)}
                yield place | asdict(replace(rejection, line=line))
            lines_before[split.file] += found.position.lines

    def _keep_rejected(self, source: DayState, staged: Sequence[Staged]) -> Path:
        path = self._session.run_folder / "rejected" / f"{source.day.name}.jsonl"
        lines = (documents.encode(each) + b"\n" for each in self._rejections(source, staged))
        write_file(path, lines, durable=True)
        return path

    def _nothing_left(self, source: DayState, staged: Sequence[Staged]) -> DataError:
        first = next(self._rejections(source, staged))
        return DataError(
            f"Every row of {source.day.name} is bad. The first is {first['file']}, line "
            f"{first['line']}, column {first['column']}: {first['reason']}.\n"
            "Check that this is a raw click log. Without --bad-rows skip, the error says more."
        )

    def _merge_steps(
        self, source: DayState, day: CountedDay, staged: Sequence[Staged], files: Collection[Path]
    ) -> Iterator[Step]:
        parts: dict[Path, PartSummary] = {}
        for at, split in enumerate(staged):
            prefix = self.prefix(source, at)
            for index, part in enumerate(split.parts):
                path = counts_path(prefix, index)
                parts[path if path in files else part_path(prefix, index)] = part
        shares = plan_merge(list(parts.values()), source.schema)
        starts = _starts(list(parts.values())) if source.needs_firsts else []
        for share in shares:
            key = digest(day.name, day.key, day.cut, share, array_file.FORMAT, *_firsts(source))
            path = self._session.layout.counts / f"{key}.counts"
            call = partial(tasks.merge_counts, list(parts), share, path, source.schema, starts)
            yield Step(key, Task(call, day.rows / len(shares)))

    def _mention_twins(self, sources: Sequence[DayState], new: Sequence[DayState]) -> None:
        first_with: dict[str, DayState] = {}
        new_names = {source.day.name for source in new}
        for source in sources:
            first = first_with.setdefault(source.counted.key, source)
            if first is not source and new_names & {source.day.name, first.day.name}:
                self._session.progress.warn(
                    f"{first.day.name} and {source.day.name} hold the same rows, which now count "
                    "twice. --replace drops a day."
                )


def count_files(session: Session, sources: Sequence[DayState]) -> list[Path]:
    for source in sources:
        if not source.day.available:
            files = source.counted.files
            if len(session.workspace.intact_files(files)) < len(files):
                source.require_files()
    return [session.layout.root / name for source in sources for name in source.counted.files]


def keep_counts(session: Session, sources: Sequence[DayState]) -> None:
    """Make these days' counts durable, and remove all others."""
    workspace = session.workspace
    workspace.manifest.counted = [source.counted for source in sources]
    for day in workspace.manifest.counted:
        workspace.flush_in_place(day.files)
    workspace.save()
    workspace.remove_unused_counts()


def _firsts(source: DayState) -> list[str]:
    """What sets the files of a reading with first rows apart."""
    return [FIRSTS] * source.needs_firsts


def _starts(parts: Sequence[PartSummary]) -> list[int]:
    return [0, *itertools.accumulate(part.rows for part in parts[:-1])]


def _first_nulls(parts: Sequence[PartSummary], schema: Schema) -> dict[str, int]:
    found: dict[str, int] = {}
    for part, start in zip(parts, _starts(parts), strict=True):
        for name, nulls, first in zip(schema.features, part.nulls, part.first_nulls, strict=True):
            if nulls:
                found.setdefault(name, start + first)
    return found


def _joined_file_fingerprints(
    shares: Iterable[tuple[RawFile, FileFingerprint]],
) -> dict[RawFile, FileFingerprint]:
    """Each stretch took the checksum of its share of a file, as it read."""
    file_fingerprints: dict[RawFile, FileFingerprint] = {}
    for file, share in shares:
        file_fingerprints[file] = (
            concat_fingerprints(file_fingerprints[file], share)
            if file in file_fingerprints
            else share
        )
    return file_fingerprints
