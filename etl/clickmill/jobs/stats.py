"""`stats`: exact statistics of the raw values, from the counts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from clickmill.errors import DataError
from clickmill.jobs import tasks
from clickmill.jobs.counting import Stager, count_files, keep_counts
from clickmill.jobs.planning import DayWork, Needs, check_room, day_needs
from clickmill.jobs.prepared import foreign_parquet, mention_other_days
from clickmill.jobs.remembering import workspace_days
from clickmill.jobs.results import StatsResult
from clickmill.jobs.session import Session
from clickmill.jobs.survey import Source, describe_days, survey
from clickmill.schema import CRITEO
from clickmill.sources.days import Day
from clickmill.storage.documents import digest
from clickmill.workspace.layout import PARQUET, STATS
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import Draft
from clickmill.workspace.worksite import Worksite

FORMAT = 1


class UndescribableError(DataError):
    pass


@contextmanager
def explaining_foreign_errors(session: Session) -> Iterator[None]:
    """The advice for a faulty click log does not suit the output of another tool."""
    try:
        yield
    except DataError as error:
        if session.workspace.manifest.request.days or not foreign_parquet(session.workspace):
            raise
        raise UndescribableError(
            f"{PARQUET}/ is another tool's, and `stats` cannot describe it: "
            f"{str(error).splitlines()[0]}\n`clickmill cluster` needs only its dense columns. For "
            "statistics, name the raw logs as INPUT."
        ) from None


def stats_sources(session: Session, inputs: Sequence[str]) -> list[Source]:
    """The workspace's days, or else a crit_parquet/ that another tool wrote."""
    days = workspace_days(session, inputs)
    if not days and (files := foreign_parquet(session.workspace)):
        days = [Day(PARQUET, tuple(files), is_foreign=True)]
    with explaining_foreign_errors(session):
        return survey(session, days)


def stats_needs(session: Session, sources: Sequence[Source]) -> Needs:
    return day_needs(session, [DayWork(source, 0) for source in sources], None)


def stats_key(sources: Sequence[Source]) -> str:
    return digest(FORMAT, [(source.day.name, source.counted.key) for source in sources])


def run_stats(session: Session, sources: Sequence[Source]) -> StatsResult:
    workspace = session.workspace
    check_room(session, "stats", stats_needs(session, sources))
    with session.job("stats") as site, explaining_foreign_errors(session):
        Stager(session, site, keep_rows=False).count(sources)
        key = stats_key(sources)
        reused = workspace.current(STATS, key) is not None
        if not reused:
            document = _describe(session, site, sources, key)
            workspace.publish({STATS: Draft(key, new=site.draft_document(STATS, document))})
        keep_counts(session, sources)
    mention_other_days(session)
    if sources[0].counted.fractional:
        session.progress.say(f"{PARQUET}/ is normalized already, so these are not the raw values.")
    return StatsResult(
        **describe_days(session, sources),
        clicks=_totals([source.counted for source in sources])["clicks"],
        path=session.layout.root / STATS,
        backend=None if reused else session.runtime.backend,
        reused=reused,
        seconds=session.seconds["stats"],
    )


def _totals(days: Sequence[CountedDay]) -> dict[str, Any]:
    clicks = [day.clicks for day in days if day.labelled]
    return {"rows": sum(day.rows for day in days), "clicks": sum(clicks) if clicks else None}


def _describe(
    session: Session, site: Worksite, sources: Sequence[Source], key: str
) -> dict[str, Any]:
    days = [source.counted for source in sources]
    totals, counts = _totals(days), count_files(session, sources)
    nulls = {name: sum(day.nulls[name] for day in days) for name in CRITEO.features}
    labelled = totals["clicks"] is not None
    describe = partial(
        tasks.describe_column, counts, labelled=labelled, fractional=days[0].fractional
    )
    calls = {
        name: partial(describe, name, totals["rows"] - missing) for name, missing in nulls.items()
    }
    described = session.perform_by_column(site, "describe", totals["rows"], calls, key).details
    return {
        "format": FORMAT,
        "synthetic": days[0].synthetic,
        **({"normalized": True} if days[0].fractional else {}),
        "partial_days": [day.name for day in days if day.partial],
        "rejected_rows": sum(day.rejected for day in days),
        **totals,
        "days": {day.name: _totals([day]) for day in days},
        "columns": {name: {"nulls": nulls[name], **described[name]} for name in nulls},
    }
