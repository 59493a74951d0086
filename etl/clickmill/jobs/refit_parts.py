"""The two places from which a refit gets its rows: the raw files, and crit_parquet/."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from clickmill.jobs import refit_tasks, tasks
from clickmill.jobs.refit_tasks import RawPart
from clickmill.jobs.remembering import counted_by_name, find_counted, named_days
from clickmill.jobs.session import Session, Step
from clickmill.jobs.staging import Staged, Staging, part_path
from clickmill.jobs.survey import Source
from clickmill.runtime.tasks import Task
from clickmill.schema import CRITEO
from clickmill.storage.documents import digest
from clickmill.transform.decoding import ColumnDecoder
from clickmill.transform.description import Description
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.worksite import Worksite


def raw_sources(session: Session, days: Sequence[CountedDay]) -> dict[str, Source]:
    """Returns those of the days whose raw files are still the ones that were prepared."""
    named, counts, sources = named_days(session), counted_by_name(session.workspace), {}
    for counted in days:
        day = named.get(counted.name)
        if day and day.available and find_counted(day, counts, session.workspace) is counted:
            sources[day.name] = Source(day, counted, False, counted.part_rows, counted.reading)
    return sources


def stage_raw_parts(session: Session, site: Worksite, sources: Sequence[Source]) -> list[RawPart]:
    """Reads the days again, and returns their parts in order."""
    stagings, steps = [], []
    for source in sources:
        for index, stretch in enumerate(source.stretches):
            key = digest(source.day.name, index, source.cut, stretch.file_size, stretch.file_times)
            staging = Staging(
                stretch,
                source.reading,
                site.scratch / "raw" / key,
                None,
                keep_firsts=False,
                spare_core=False,
                keep_rows=True,
                draft_folders=(),
            )
            stagings.append((source.day.name, staging))
            steps.append(Step(key, Task(partial(tasks.stage, staging), stretch.expected_rows)))
    receipts = session.perform(site.ledger, "read", steps)
    return [
        RawPart(day, part.rows, part_path(staging.prefix, number))
        for (day, staging), receipt in zip(stagings, receipts, strict=True)
        for number, part in enumerate(msgspec.convert(receipt.details, Staged).parts)
    ]


class Decoding:
    """Lets the prepared files of some days stand in for their raw files."""

    def __init__(
        self, session: Session, site: Worksite, fit: Description, days: Sequence[CountedDay]
    ) -> None:
        """Builds each column's table. `fit` is that of the workspace's transform/."""
        self._session, self._site, self._days = session, site, days
        root = session.layout.root
        self._counts = [root / file for day in days for file in day.files]
        self.decoders = {
            name: ColumnDecoder(name, fit, root / TRANSFORM, site.scratch / "decoding" / name)
            for name in CRITEO.features
        }
        calls = {
            name: partial(refit_tasks.write_decoding_table, decoder, self._counts)
            for name, decoder in self.decoders.items()
        }
        self._rows = sum(day.rows for day in days)
        session.perform_by_column(site, "decode", self._rows, calls, "decode")

    def suits(self, fit: Description, folder: Path) -> bool:
        """Returns whether this Transform makes the same of the decoded rows as of the raw ones."""
        nulls = {name: sum(day.nulls[name] for day in self._days) for name in CRITEO.features}
        calls = {
            name: partial(refit_tasks.check_decoding, each, fit, folder, self._counts, nulls[name])
            for name, each in self.decoders.items()
        }
        key = digest("check", fit.fingerprint)
        checked = self._session.perform_by_column(self._site, "check", self._rows, calls, key)
        return all(checked.details.values())
