"""Reads days once: stages their parts, and merges the parts' counts into each day's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from isal.isal_zlib import crc32_combine

from clickmill.counts.merging import plan_merge
from clickmill.counts.parts import PartSummary
from clickmill.jobs import tasks
from clickmill.jobs.session import Session, Step
from clickmill.jobs.survey import Source
from clickmill.runtime.tasks import Task
from clickmill.schema import CRITEO
from clickmill.sources.stretches import Stretch, no_rows
from clickmill.storage import arrays
from clickmill.storage.documents import digest
from clickmill.storage.files import Stamp
from clickmill.workspace.ledger import Receipt
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.worksite import Worksite

Part = tuple[int, int]
"""A stretch of a day, and a part of that stretch."""


class Stager:
    def __init__(self, session: Session, site: Worksite, *, keep_rows: bool) -> None:
        self._session, self._site, self._keep_rows = session, site, keep_rows

    def count(self, sources: Sequence[Source]) -> None:
        """Give every source its counts."""
        session, workspace = self._session, self._session.workspace
        pending = [source for source in sources if source.needs_counting]
        work = [
            (source, index, None) for source in pending for index in range(len(source.stretches))
        ]
        receipts = iter(self._stage("read", work))
        days, steps, owners = [], [], []
        for source in pending:
            staged = [next(receipts) for _ in source.stretches]
            day, parts = self._counted_day(source, staged)
            merges = list(self._merge_steps(day, parts, [p for each in staged for p in each.files]))
            days.append(day)
            steps += merges
            owners += [day] * len(merges)
        for day, receipt in zip(owners, session.perform(self._site, "count", steps), strict=True):
            day.files |= {
                session.layout.stored(path): stamp for path, stamp in receipt.files.items()
            }
            workspace.start_flushing(receipt.files)
        for source, day in zip(pending, days, strict=True):
            source.known, source.needs_counting = day, False
        workspace.manifest.counted += days
        workspace.save()

    def staged(self, wanted: Sequence[tuple[Source, Part]]) -> list[Path]:
        """The staged file of each part. Those that are not there are read again."""
        paths = [tasks.staged_path(self._prefix(source, at), part) for source, (at, part) in wanted]
        whole = self._site.ledger.whole(paths)
        missing: dict[tuple[str, int], tuple[Source, int, list[int]]] = {}
        for (source, (at, part)), path in zip(wanted, paths, strict=True):
            if path not in whole:
                missing.setdefault((source.day.name, at), (source, at, []))[2].append(part)
        self._stage("read", list(missing.values()))
        return paths

    def _prefix(self, source: Source, index: int) -> Path:
        stretch = source.stretches[index]
        file = self._session.layout.stored(stretch.path), stretch.file_size, stretch.file_times
        name = digest(source.day.name, file, stretch.start, stretch.part_rows, arrays.FORMAT)
        return self._site.scratch / name

    def _stage(
        self, name: str, work: Sequence[tuple[Source, int, Collection[int] | None]]
    ) -> list[Receipt]:
        if not work:
            return []
        # A gzip stream is read by one task, so with few of them a second core has nothing to do.
        spare_core = 2 * len(work) <= self._session.runtime.capacity().slots
        steps = []
        for source, index, only in work:
            stretch, prefix = source.stretches[index], self._prefix(source, index)
            options = {"keep_rows": self._keep_rows, "spare_core": spare_core}
            call = partial(tasks.stage_stretch, stretch, prefix, only, **options)
            steps.append(Step(digest(prefix.name, only), Task(call, stretch.expected_rows)))
        return self._session.perform(self._site, name, steps)

    def _counted_day(
        self, source: Source, staged: Sequence[Receipt]
    ) -> tuple[CountedDay, list[PartSummary]]:
        by_stretch = [[PartSummary(**part) for part in each.details["parts"]] for each in staged]
        parts = [part for stretch in by_stretch for part in stretch]
        if not parts:
            raise no_rows(source.day)
        stamps = _file_stamps(source.stretches, staged)
        day = CountedDay(
            name=source.day.name,
            key=digest([(stamp.size, stamp.checksum) for stamp in stamps.values()]),
            sources={self._session.layout.stored(path): stamp for path, stamp in stamps.items()},
            labelled=source.labelled,
            synthetic=source.synthetic,
            clicks=sum(part.clicks for part in parts),
            nulls={
                name: sum(part.nulls[index] for part in parts)
                for index, name in enumerate(CRITEO.features)
            },
            part_rows=source.part_rows,
            parts=[[part.rows for part in stretch] for stretch in by_stretch],
            files={},
        )
        return day, parts

    def _merge_steps(
        self, day: CountedDay, parts: Sequence[PartSummary], staged: Sequence[Path]
    ) -> Iterator[Step]:
        shares = plan_merge(parts)
        for share in shares:
            key = digest(day.name, day.key, day.part_rows, share, arrays.FORMAT)
            path = self._session.layout.counts / f"{key}.counts"
            call = partial(tasks.merge_counts, staged, share, path)
            yield Step(key, Task(call, day.rows / len(shares)))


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


def _file_stamps(stretches: Sequence[Stretch], staged: Sequence[Receipt]) -> Mapping[Path, Stamp]:
    """Each stretch took the checksum of its share of a file, as it read."""
    stamps: dict[Path, Stamp] = {}
    for stretch, receipt in zip(stretches, staged, strict=True):
        size, checksum = receipt.details["read"]
        before = stamps.get(stretch.path, Stamp(0, 0))
        checksum = crc32_combine(before.checksum, checksum, size) if size else before.checksum
        stamps[stretch.path] = Stamp(before.size + size, checksum, stretch.file_times)
    return stamps
