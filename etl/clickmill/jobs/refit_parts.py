"""The two places from which a refit gets its rows: the raw files, and crit_parquet/."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from clickmill.jobs import refit_tasks, tasks
from clickmill.jobs.division import PreparedDays
from clickmill.jobs.refit_tasks import DecodedPart, RawPart
from clickmill.jobs.remembering import counted_by_name, find_counted, named_days
from clickmill.jobs.session import Session, Step
from clickmill.jobs.staging import Staged, Staging, part_path
from clickmill.jobs.survey import Source
from clickmill.jobs.table import Prepared
from clickmill.runtime.tasks import Task
from clickmill.schema import CRITEO
from clickmill.storage.documents import digest
from clickmill.transform.decoding import ColumnDecoder
from clickmill.transform.description import Description
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.worksite import Worksite


def raw_sources(session: Session, known: PreparedDays, days: Sequence[str]) -> dict[str, Source]:
    """Returns those of the days whose raw files are still the ones that were prepared."""
    named, counts, sources = named_days(session), counted_by_name(session.workspace), {}
    for name in days:
        day, counted = named.get(name), known.counted[name]
        if day and day.available and find_counted(day, counts, session.workspace) is counted:
            sources[name] = Source(day, counted, False, counted.part_rows, counted.reading)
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
    """Lets the prepared files stand in for raw files that are gone."""

    def __init__(
        self, session: Session, site: Worksite, prepared: Prepared, counts: Sequence[Path]
    ) -> None:
        """`counts` are those of all days in `prepared`."""
        self._session, self._site, self._prepared, self._counts = session, site, prepared, counts
        folder = session.layout.root / TRANSFORM
        self._decoders = {
            name: ColumnDecoder(name, prepared.fit, folder, site.scratch / "decoding" / name)
            for name in CRITEO.features
        }

    def parts(self) -> list[DecodedPart]:
        """Builds each column's table, and returns the parts in order."""
        table, columns = self._prepared.table, self._prepared.columns
        calls = {
            name: partial(refit_tasks.write_decoding_table, decoder, self._counts)
            for name, decoder in self._decoders.items()
        }
        self._session.perform_by_column(self._site, "decode", table.rows, calls, "decode")
        return [
            DecodedPart(day, file.rows, file.path, columns, self._decoders)
            for day, file in zip(table.days, table.files, strict=True)
        ]

    def suits(self, fit: Description, folder: Path, nulls: dict[str, int]) -> bool:
        """Returns whether this Transform makes the same of the decoded rows as of the raw ones."""
        calls = {
            name: partial(refit_tasks.check_decoding, each, fit, folder, self._counts, nulls[name])
            for name, each in self._decoders.items()
        }
        rows, key = self._prepared.table.rows, digest("check", fit.fingerprint)
        checked = self._session.perform_by_column(self._site, "check", rows, calls, key)
        return all(checked.details.values())
