"""Runs `stats`: counts the days, describes them from their counts, and checks the limits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from clickmill.backends import CPU
from clickmill.errors import DataError
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan
from clickmill.jobs.planning import make_plan
from clickmill.jobs.prepared_rows import warn_about_outdated_days
from clickmill.jobs.requirements import DayWork, Needs, check_disk_space, day_needs
from clickmill.jobs.scan.count import Stager, keep_counts
from clickmill.jobs.scan.day_state import DayState, describe_days, inspect_days
from clickmill.jobs.scan.inputs import resolve_inputs
from clickmill.jobs.scan.schema_choice import using_schema
from clickmill.jobs.session import Session
from clickmill.jobs.stats.describe import compute_statistics
from clickmill.jobs.stats.document import FORMAT, Finding
from clickmill.jobs.stats.findings import list_findings
from clickmill.jobs.stats.options import StatsOptions, StatsSettings
from clickmill.jobs.stats.result import StatsResult
from clickmill.jobs.stats.segments import (
    TrackedClustering,
    check_segments,
    stored_field,
    tracked_clusterings,
)
from clickmill.jobs.stats.vocabulary_sizes import plan_vocabulary
from clickmill.prepared.days import external_parquet
from clickmill.sources.discovery.day import Day
from clickmill.storage.documents import digest, read_json
from clickmill.workspace.details import StatsDetails
from clickmill.workspace.layout import PARQUET, SEGMENT_DRIFT, STATS, STATS_CACHE
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

JOB = "stats"
"""The name of the job's work directory, of its timing and of its remembered settings."""


class ExternalParquetError(DataError):
    """Another tool wrote crit_parquet/, in a form that `stats` cannot describe."""


def execute(invocation: Invocation[StatsOptions]) -> StatsResult:
    """Counts the days that are not counted yet, and writes stats.json."""
    with (
        open_session(invocation) as session,
        using_schema(session, invocation.inputs),
    ):
        return run_stats(session, find_days_to_describe(session, invocation.inputs))


def plan(invocation: Invocation[StatsOptions]) -> Plan:
    """Returns what `stats` would need, and writes nothing."""
    with (
        open_session(invocation, dry_run=True) as session,
        using_schema(session, invocation.inputs),
    ):
        days = find_days_to_describe(session, invocation.inputs)
        rows = sum(day.rows for day in days)
        return make_plan(session, {JOB: stats_needs(session, days)}, rows, days[0].synthetic)


def run_stats(
    session: Session, days: Sequence[DayState], *, with_segments: bool = True
) -> StatsResult:
    """Brings stats.json up to date for these days.

    A caller that is about to cluster passes `with_segments=False`, and then calls `check_clusters`.
    """
    workspace = session.workspace
    settings = stats_settings(session)
    check_disk_space(session, JOB, stats_needs(session, days))
    with session.job(JOB) as work_dir, _explaining_external_errors(session):
        Stager(session, work_dir, keep_rows=False).count(days)
        result = workspace.manifest.results.get(STATS)
        has_these_days = result and StatsDetails.from_result(result).days == days_key(days)
        reused = True
        if with_segments or not (has_these_days and workspace.is_intact(STATS)):
            clusterings = tracked_clusterings(session, days) if with_segments else []
            reused = not _update_stats(session, work_dir, days, clusterings)
        keep_counts(session, days)
    warn_about_outdated_days(session)
    if days[0].counted.fractional:
        session.progress.info(f"{PARQUET}/ is normalized already, so these are not the raw values.")
    return _result(session, days, settings, reused=reused)


def check_clusters(session: Session, days: Sequence[DayState], stats: StatsResult) -> StatsResult:
    """Completes a `run_stats` without segments, and returns the result of both steps."""
    with session.job(JOB) as work_dir:
        has_changed = _update_stats(session, work_dir, days, tracked_clusterings(session, days))
    session.seconds[JOB] += stats.seconds
    session.fallbacks[JOB] = stats.fallbacks
    result = _result(
        session, days, stats_settings(session), reused=stats.reused and not has_changed
    )
    return replace(result, backend=stats.backend or (CPU if has_changed else None))


def find_days_to_describe(session: Session, inputs: Sequence[str]) -> list[DayState]:
    """Returns the state of each of the workspace's days, after adding those in `inputs`."""
    return inspect_days_to_describe(session, resolve_inputs(session, inputs))


def inspect_days_to_describe(session: Session, days: Sequence[Day]) -> list[DayState]:
    """Returns the state of each of these days, or else of another tool's crit_parquet/."""
    if not days and (files := external_parquet(session.workspace)):
        days = [Day(PARQUET, tuple(files), is_external=True)]
    with _explaining_external_errors(session):
        return inspect_days(session, days)


def stats_settings(session: Session) -> StatsSettings:
    """Returns the current settings, which the workspace remembers from now on."""
    return session.settings(JOB, StatsSettings)


def stats_needs(session: Session, days: Sequence[DayState]) -> Needs:
    """Returns the memory and the disk space that it takes to count the days that still need it."""
    return day_needs(session, [DayWork(day, 0) for day in days], None)


def days_key(days: Sequence[DayState]) -> str:
    """Returns a digest of the names and the rows of these days, which must all be counted."""
    return digest(FORMAT, [(state.day.name, state.counted.key) for state in days])


def _update_cache(
    session: Session, work_dir: WorkDirectory, days: Sequence[DayState], key: str
) -> None:
    """Stores the statistics that depend on no setting, unless they are stored already.

    They have a file of their own, so that new limits or a new budget need no merging of counts.
    """
    if session.workspace.current_result(STATS_CACHE, key):
        return
    statistics = compute_statistics(session, work_dir, days, key)
    new_files = work_dir.stage_document(STATS_CACHE, statistics)
    session.workspace.commit({STATS_CACHE: StagedOutput(key, new_files=new_files)})


def _update_stats(
    session: Session,
    work_dir: WorkDirectory,
    days: Sequence[DayState],
    clusterings: Sequence[TrackedClustering],
) -> bool:
    """Commits stats.json unless it is up to date, and returns whether it did.

    The file is the cached statistics, with the findings and the vocabulary sizes.
    """
    workspace = session.workspace
    settings = stats_settings(session)
    key_of_days = days_key(days)
    segments = [(each.name, each.saved.key, each.saved.names) for each in clusterings]
    key = digest(key_of_days, settings, *segments)
    has_drift = not clusterings or workspace.is_intact(SEGMENT_DRIFT)
    if workspace.current_result(STATS, key) and has_drift:
        return False
    _update_cache(session, work_dir, days, key_of_days)
    statistics = read_json(workspace.root / STATS_CACHE)
    frequencies = statistics.pop("frequencies")
    vocabulary = plan_vocabulary(frequencies, settings.embedding_dim, settings.embedding_budget)
    document = {
        "format": FORMAT,
        "findings": list_findings(statistics, settings),
        **statistics,
        "vocabulary": vocabulary,
        "settings": settings,
    }
    outputs: dict[str, StagedOutput | None] = {}
    if clusterings:
        outputs[SEGMENT_DRIFT], findings = check_segments(
            session, work_dir, clusterings, days, settings
        )
        document["findings"] += findings
    new_files = work_dir.stage_document(STATS, document)
    details = StatsDetails(days=key_of_days, has_segments=bool(clusterings))
    workspace.commit(outputs | {STATS: StagedOutput(key, details.to_dict(), new_files=new_files)})
    return True


def _result(
    session: Session, days: Sequence[DayState], settings: StatsSettings, *, reused: bool
) -> StatsResult:
    path = session.layout.root / STATS
    document = read_json(path)
    findings = msgspec.convert(document["findings"], list[Finding])
    details = StatsDetails.from_result(session.workspace.manifest.results[STATS])
    newest_day = days[-1].day.name
    budget = document["vocabulary"].get("budget")
    return StatsResult(
        **describe_days(session, days),
        clicks=document["clicks"],
        findings=tuple(finding.text for finding in findings),
        crossed=tuple(finding.text for finding in findings if finding.day == newest_day),
        embedding_budget=settings.embedding_budget or None,
        fitting_min_count=budget["plan"]["min_count"] if budget and budget["plan"] else None,
        segment_drift=stored_field(session.workspace, "drift") if details.has_segments else {},
        path=path,
        backend=None if reused else session.runtime.backend,
        fallbacks=session.fallbacks[JOB],
        reused=reused,
        seconds=session.seconds[JOB],
    )


@contextmanager
def _explaining_external_errors(session: Session) -> Iterator[None]:
    """Rewords a DataError about another tool's Parquet, since the advice for raw logs misleads."""
    try:
        yield
    except DataError as error:
        if session.workspace.manifest.request.days or not external_parquet(session.workspace):
            raise
        raise ExternalParquetError(
            f"Another tool wrote {PARQUET}/, and `stats` cannot describe it: "
            f"{str(error).splitlines()[0]}\n`clickmill cluster` needs only its dense columns. For "
            "statistics, name the raw logs as INPUT."
        ) from None
