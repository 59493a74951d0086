"""`stats`: exact statistics of the raw values, from the counts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from clickmill.counts.cross_products import read_pairs
from clickmill.errors import DataError
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan
from clickmill.jobs.planning import make_plan
from clickmill.jobs.prepared_rows import mention_other_days
from clickmill.jobs.requirements import DayWork, Needs, check_room, day_needs
from clickmill.jobs.scan.count import Stager, count_files, keep_counts
from clickmill.jobs.scan.day_state import DayState, describe_days, survey
from clickmill.jobs.scan.inputs import workspace_days
from clickmill.jobs.session import Session
from clickmill.jobs.stats import tasks
from clickmill.jobs.stats.correlations import correlations, missing_groups
from clickmill.jobs.stats.days import DayColumnInfo
from clickmill.jobs.stats.findings import find
from clickmill.jobs.stats.options import StatsOptions, StatsSettings
from clickmill.jobs.stats.result import StatsResult
from clickmill.jobs.stats.vocabulary_sizes import plan_vocabulary
from clickmill.prepared.days import foreign_parquet
from clickmill.sources.discovery.finder import Day
from clickmill.storage.documents import digest, read_json
from clickmill.workspace.layout import PARQUET, STATS, STATS_CACHE
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1


def execute(invocation: Invocation[StatsOptions]) -> StatsResult:
    """Counts the days that are not counted yet, and writes stats.json."""
    with open_session(invocation) as session:
        return run_stats(session, stats_sources(session, invocation.inputs))


def plan(invocation: Invocation[StatsOptions]) -> Plan:
    """Returns what `stats` would need, and writes nothing."""
    with open_session(invocation, dry_run=True) as session:
        sources = stats_sources(session, invocation.inputs)
        needs = {"stats": stats_needs(session, sources)}
        rows = sum(source.rows for source in sources)
        return make_plan(session, needs, rows, sources[0].synthetic)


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


def stats_sources(session: Session, inputs: Sequence[str]) -> list[DayState]:
    """The workspace's days, or else a crit_parquet/ that another tool wrote."""
    days = workspace_days(session, inputs)
    if not days and (files := foreign_parquet(session.workspace)):
        days = [Day(PARQUET, tuple(files), is_external=True)]
    with explaining_foreign_errors(session):
        return survey(session, days)


def stats_needs(session: Session, sources: Sequence[DayState]) -> Needs:
    return day_needs(session, [DayWork(source, 0) for source in sources], None)


def days_key(sources: Sequence[DayState]) -> str:
    return digest(FORMAT, [(source.day.name, source.counted.key) for source in sources])


def run_stats(session: Session, sources: Sequence[DayState]) -> StatsResult:
    workspace, settings = session.workspace, session.settings("stats", StatsSettings)
    check_room(session, "stats", stats_needs(session, sources))
    with session.job("stats") as work_dir, explaining_foreign_errors(session):
        Stager(session, work_dir, keep_rows=False).count(sources)
        days = days_key(sources)
        key = digest(days, settings)
        reused = workspace.current_result(STATS, key) is not None
        if not reused:
            # Kept apart, so that other limits or another budget need no counts to be merged.
            if not workspace.current_result(STATS_CACHE, days):
                described = work_dir.stage_document(
                    STATS_CACHE, _describe(session, work_dir, sources, days)
                )
                workspace.commit({STATS_CACHE: StagedOutput(days, new_files=described)})
            document = _judged(read_json(workspace.root / STATS_CACHE), settings)
            new = work_dir.stage_document(STATS, document)
            workspace.commit({STATS: StagedOutput(key, {"days": days}, new_files=new)})
        keep_counts(session, sources)
    mention_other_days(session)
    if sources[0].counted.fractional:
        session.progress.info(f"{PARQUET}/ is normalized already, so these are not the raw values.")
    found = read_json(workspace.root / STATS)
    budget = found["vocabulary"].get("budget")
    return StatsResult(
        **describe_days(session, sources),
        clicks=found["clicks"],
        findings=tuple(each["text"] for each in found["findings"]),
        crossed=tuple(f["text"] for f in found["findings"] if f["day"] == sources[-1].day.name),
        embedding_budget=settings.embedding_budget or None,
        fitting_min_count=budget["plan"]["min_count"] if budget and budget["plan"] else None,
        path=session.layout.root / STATS,
        backend=None if reused else session.runtime.backend,
        fallbacks=session.fallbacks["stats"],
        reused=reused,
        seconds=session.seconds["stats"],
    )


def _judged(described: dict[str, Any], settings: StatsSettings) -> dict[str, Any]:
    frequencies = described.pop("frequencies")
    vocabulary = plan_vocabulary(frequencies, settings.embedding_dim, settings.embedding_budget)
    findings = {"format": FORMAT, "findings": find(described, settings)}
    return findings | described | {"vocabulary": vocabulary, "settings": settings}


def _totals(days: Sequence[CountedDay]) -> dict[str, Any]:
    clicks = [day.clicks for day in days if day.labelled]
    return {"rows": sum(day.rows for day in days), "clicks": sum(clicks) if clicks else None}


def _describe(
    session: Session, work_dir: WorkDirectory, sources: Sequence[DayState], key: str
) -> dict[str, Any]:
    days = [source.counted for source in sources]
    totals, fractional = _totals(days), days[0].fractional
    files = [count_files(session, [source]) for source in sources]

    def facts(column: str) -> list[DayColumnInfo]:
        return [
            DayColumnInfo(paths, day.rows, day.clicks if day.labelled else None, day.nulls[column])
            for day, paths in zip(days, files, strict=True)
        ]

    schema = session.workspace.manifest.schema
    longest_first = *schema.categorical, *schema.dense
    calls = {
        name: partial(tasks.describe, name, facts(name), fractional, name in schema.dense)
        for name in longest_first
    }
    described = session.perform_by_column(
        work_dir, "describe", totals["rows"], calls, digest(key, STATS_CACHE)
    ).details
    pairs = read_pairs((path for paths in files for path in paths), schema)
    has_pairs = pairs.rows == totals["rows"]  # Counts may have been stored without them.
    return {
        "format": FORMAT,
        "synthetic": days[0].synthetic,
        **({"normalized": True} if fractional else {}),
        "partial_days": [day.name for day in days if day.partial],
        "rejected_rows": sum(day.rejected for day in days),
        **totals,
        "days": {day.name: _totals([day]) for day in days},
        "columns": {name: described[name]["entry"] for name in schema.features},
        "daily": {
            day.name: {
                "click_rate": day.clicks / day.rows if day.labelled else None,
                "columns": {name: described[name]["daily"][index] for name in schema.features},
            }
            for index, day in enumerate(days)
        },
        "correlations": correlations(pairs, schema) if has_pairs and not fractional else None,
        "missing_together": missing_groups(pairs, schema) if has_pairs else None,
        "frequencies": [described[name]["frequencies"] for name in schema.categorical],
    }
