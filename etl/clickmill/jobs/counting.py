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
from clickmill.jobs import tasks
from clickmill.jobs.session import Session, Step
from clickmill.jobs.staging import (
    ParquetTarget,
    Staged,
    Staging,
    counts_path,
    part_path,
    rejections_in,
)
from clickmill.jobs.survey import Source
from clickmill.runtime.tasks import Task
from clickmill.schema import CRITEO
from clickmill.sources.forms import RawFile
from clickmill.sources.stretches import no_rows
from clickmill.storage import arrays, documents
from clickmill.storage.documents import digest
from clickmill.storage.files import Stamp, joined, write_file
from clickmill.workspace.ledger import Receipt
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.worksite import Worksite

REJECTED_FORMAT = 1

Part = tuple[int, int]
"""A stretch of a day, and a part of that stretch."""
TargetOf = Callable[[Source], ParquetTarget | None]
"""Tells where a day's Parquet goes, if it is to be written while the day is read."""


class Stager:
    def __init__(self, session: Session, site: Worksite, *, keep_rows: bool) -> None:
        self._session, self._site, self._keep_rows = session, site, keep_rows
        self._folders: dict[str, Path] = {}
        self.run = uuid.uuid4().hex
        """Sets what this command leaves on the workers apart from what others leave."""
        self.counted_days: set[str] = set()
        """The days that this command has counted."""

    def count(self, sources: Sequence[Source], target_of: TargetOf | None = None) -> None:
        """Give every source its counts."""
        session, workspace = self._session, self._session.workspace
        pending = [source for source in sources if source.needs_counting]
        for source in pending:
            workspace.manifest.begun_part_rows = source.part_rows
        workspace.save()
        work = [
            (source, index, None) for source in pending for index in range(len(source.stretches))
        ]
        receipts = iter(self._stage(work, target_of))
        days, steps, owners = [], [], []
        for source in pending:
            own = [next(receipts) for _ in source.stretches]
            staged = [msgspec.convert(receipt.details, Staged) for receipt in own]
            files = {path for receipt in own for path in receipt.files}
            days.append(self._counted_day(source, staged))
            merges = list(self._merge_steps(source, days[-1], staged, files))
            steps += merges
            owners += [days[-1]] * len(merges)
        for day, receipt in zip(
            owners, session.perform(self._site.ledger, "count", steps), strict=True
        ):
            day.files |= {
                session.layout.stored(path): stamp for path, stamp in receipt.files.items()
            }
            workspace.start_flushing(receipt.files)
        for source, day in zip(pending, days, strict=True):
            source.known, source.needs_counting = day, False
            self.counted_days.add(day.name)
        self._mention_twins(sources, pending)
        workspace.manifest.counted += days
        workspace.manifest.begun_part_rows = None
        workspace.save()

    def staged(self, wanted: Sequence[tuple[Source, Part]]) -> list[Path]:
        """The staged file of each part. Those that are not there are read again."""
        paths = [part_path(self.prefix(source, at), part) for source, (at, part) in wanted]
        whole = self._site.ledger.whole(paths)
        pairs = zip(wanted, paths, strict=True)
        self.read_again([each for each, path in pairs if path not in whole], None)
        return paths

    def read_again(self, wanted: Sequence[tuple[Source, Part]], target_of: TargetOf | None) -> None:
        """Stages these parts of counted days, or with `target_of` writes them as Parquet."""
        stretches: dict[tuple[str, int], tuple[Source, int, list[int]]] = {}
        for source, (at, part) in wanted:
            stretches.setdefault((source.day.name, at), (source, at, []))[2].append(part)
        self._stage(list(stretches.values()), target_of)

    def prefix(self, source: Source, index: int) -> Path:
        """What was staged from other files or with other settings is of no use, and goes."""
        name, stored = source.day.name, self._session.layout.stored
        if name not in self._folders:
            files = [(stored(s.file.path), s.file_size, s.file_times) for s in source.stretches]
            key = digest(files, source.cut, source.reading, arrays.FORMAT, *_firsts(source))
            self._folders[name] = self._site.scratch / f"{digest(name)}-{key}"
            for folder in self._earlier_folders[digest(name)] - {self._folders[name]}:
                shutil.rmtree(folder, ignore_errors=True)
        return self._folders[name] / str(index)

    @cached_property
    def _earlier_folders(self) -> dict[str, set[Path]]:
        """The folders that earlier commands left in scratch, by the digest of their day's name."""
        folders = defaultdict(set)
        for folder in self._site.scratch.glob("*-*"):
            folders[folder.name.partition("-")[0]].add(folder)
        return folders

    def _stage(
        self, work: Sequence[tuple[Source, int, Collection[int] | None]], target_of: TargetOf | None
    ) -> list[Receipt]:
        if not work:
            return []
        runtime, steps = self._session.runtime, []
        # A gzip stream is read by one task, so with few of them a second core has nothing to do.
        spare_core = 2 * len(work) <= runtime.capacity().slots
        has_parquet = any(source.stretches[index].text is None for source, index, _ in work)
        with_cudf = [READ] if has_parquet and "cuDF" in runtime.choice.libraries else []
        runtime.compare_with_cpu(PARSE, COUNT, *([WRITE] if self._keep_rows else []), *with_cudf)
        for source, index, only in work:
            stretch, prefix = source.stretches[index], self.prefix(source, index)
            staging = Staging(
                stretch,
                source.reading,
                prefix,
                only,
                keep_firsts=source.needs_firsts,
                spare_core=spare_core,
                keep_rows=self._keep_rows,
                draft_folders=(self._site.parquet_drafts, self._site.drafts),
                may_hold=runtime.choice.backend == GPU and only is None,
                target=target_of(source) if target_of else None,
            )
            # For counting, a finished step will do, whatever it did with the rows.
            purpose = [staging.target.key] if staging.target and only is not None else []
            key = digest(prefix.parent.name, index, only, *purpose)
            self._forget_if_staged_elsewhere(key, prefix)
            task = Task(partial(tasks.stage, staging), stretch.expected_rows)
            steps.append(Step(key, task, stretch.file.reading_order))

        def flush_drafts(_: int, receipt: Receipt) -> None:
            drafts = (path for path in receipt.files if path.suffix == ".draft")
            self._session.workspace.start_flushing(drafts)

        name = "read and write" if target_of else "read"
        return self._session.perform(self._site.ledger, name, steps, flush_drafts)

    def _forget_if_staged_elsewhere(self, key: str, prefix: Path) -> None:
        """The ledger of a copied workspace still names the original's files in --scratch-dir."""
        receipt = self._site.ledger.recorded(key)
        if receipt and receipt.files and all(p.parent != prefix.parent for p in receipt.files):
            self._site.ledger.forget(key)

    def _counted_day(self, source: Source, staged: Sequence[Staged]) -> CountedDay:
        parts = [part for stretch in staged for part in stretch.parts]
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
        stored, files = self._session.layout.stored, [each.file for each in source.stretches]
        contents = _joined_stamps(zip(files, (each.content for each in staged), strict=True))
        # An archive's members each report all of it, so the last one stands.
        shares = _joined_stamps(zip(files, (each.stored for each in staged), strict=True))
        times = {each.file: each.file_times for each in source.stretches}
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
                for index, name in enumerate(CRITEO.features)
            },
            part_rows=source.part_rows,
            cut=source.cut,
            parts=[[part.rows for part in stretch.parts] for stretch in staged],
            files={},
            fractional=source.stretches[0].fractional,
            first_nulls=_first_nulls(parts) if source.needs_firsts else None,
            partitions=source.day.partitions_key,
        )

    def _rejections(self, source: Source, staged: Sequence[Staged]) -> Iterator[dict[str, object]]:
        """Only now is it known how many lines come before each stretch."""
        lines_before: dict[object, int] = defaultdict(int)
        for index, (stretch, found) in enumerate(zip(source.stretches, staged, strict=True)):
            for rejection in rejections_in(self.prefix(source, index), found):
                line = lines_before[stretch.file] + rejection.line
                place = {"format": REJECTED_FORMAT, "file": str(stretch.file)}
                yield place | asdict(replace(rejection, line=line))
            lines_before[stretch.file] += found.position.lines

    def _keep_rejected(self, source: Source, staged: Sequence[Staged]) -> Path:
        path = self._session.run_folder / "rejected" / f"{source.day.name}.jsonl"
        lines = (documents.encode(each) + b"\n" for each in self._rejections(source, staged))
        write_file(path, lines, durable=True)
        return path

    def _nothing_left(self, source: Source, staged: Sequence[Staged]) -> DataError:
        first = next(self._rejections(source, staged))
        return DataError(
            f"Every row of {source.day.name} is bad. The first is {first['file']}, line "
            f"{first['line']}, column {first['column']}: {first['reason']}.\n"
            "Check that this is a raw click log. Without --bad-rows skip, the error says more."
        )

    def _merge_steps(
        self, source: Source, day: CountedDay, staged: Sequence[Staged], files: Collection[Path]
    ) -> Iterator[Step]:
        parts: dict[Path, PartSummary] = {}
        for at, stretch in enumerate(staged):
            prefix = self.prefix(source, at)
            for index, part in enumerate(stretch.parts):
                path = counts_path(prefix, index)
                parts[path if path in files else part_path(prefix, index)] = part
        shares = plan_merge(list(parts.values()))
        starts = _starts(list(parts.values())) if source.needs_firsts else []
        for share in shares:
            key = digest(day.name, day.key, day.cut, share, arrays.FORMAT, *_firsts(source))
            path = self._session.layout.counts / f"{key}.counts"
            call = partial(tasks.merge_counts, list(parts), share, path, starts)
            yield Step(key, Task(call, day.rows / len(shares)))

    def _mention_twins(self, sources: Sequence[Source], new: Sequence[Source]) -> None:
        first_with: dict[str, Source] = {}
        new_names = {source.day.name for source in new}
        for source in sources:
            first = first_with.setdefault(source.counted.key, source)
            if first is not source and new_names & {source.day.name, first.day.name}:
                self._session.progress.warn(
                    f"{first.day.name} and {source.day.name} hold the same rows, which now count "
                    "twice. --replace drops a day."
                )


def count_files(session: Session, sources: Sequence[Source]) -> list[Path]:
    for source in sources:
        if not source.day.available:
            files = source.counted.files
            if len(session.workspace.intact(files)) < len(files):
                source.require_files()
    return [session.layout.root / name for source in sources for name in source.counted.files]


def keep_counts(session: Session, sources: Sequence[Source]) -> None:
    """Make these days' counts durable, and remove all others."""
    workspace = session.workspace
    workspace.manifest.counted = [source.counted for source in sources]
    for day in workspace.manifest.counted:
        workspace.settle(day.files)
    workspace.save()
    workspace.remove_unused_counts()


def _firsts(source: Source) -> list[str]:
    """What sets the files of a reading with first rows apart."""
    return [FIRSTS] * source.needs_firsts


def _starts(parts: Sequence[PartSummary]) -> list[int]:
    return [0, *itertools.accumulate(part.rows for part in parts[:-1])]


def _first_nulls(parts: Sequence[PartSummary]) -> dict[str, int]:
    found: dict[str, int] = {}
    for part, start in zip(parts, _starts(parts), strict=True):
        for name, nulls, first in zip(CRITEO.features, part.nulls, part.first_nulls, strict=True):
            if nulls:
                found.setdefault(name, start + first)
    return found


def _joined_stamps(shares: Iterable[tuple[RawFile, Stamp]]) -> dict[RawFile, Stamp]:
    """Each stretch took the checksum of its share of a file, as it read."""
    stamps: dict[RawFile, Stamp] = {}
    for file, share in shares:
        stamps[file] = joined(stamps[file], share) if file in stamps else share
    return stamps
