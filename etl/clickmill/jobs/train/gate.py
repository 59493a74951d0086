"""Decides whether a new version goes live, by comparing it with the live one."""

from clickmill.errors import DataError
from clickmill.jobs.comparison.day_rows import WorkspaceDays
from clickmill.jobs.comparison.gate import compare_with_live
from clickmill.jobs.session import Session
from clickmill.jobs.train.spec import RunSpec
from clickmill.models.stored import GateRecord, Model
from clickmill.models.versions import version_name
from clickmill.prepared.splits import VALID

MIN_SAMPLE_ROWS = 10_000
"""A smaller --valid-rows would let a bad version pass, so the comparison takes this many."""
MAX_COMPARED_ROWS = 2_000_000
"""The comparison takes a uniform sample of about this many of the validation rows at most."""


def judge(
    session: Session, spec: RunSpec, staged: Model, live: Model, validated_rows: int
) -> GateRecord:
    """Compares a staged version with the live one, on the validation rows of its run.

    `validated_rows` is the number of those that --valid-rows has left. If the live version cannot
    score the rows, nothing shows that the new one is as good, so it does not pass.
    """
    workspace = WorkspaceDays(spec.prepared, spec.prepared_days)
    rows = workspace.part_rows(staged, VALID)
    split = spec.split.random_split
    all_rows = split.sizes[1] if split else sum(workspace.days[day].rows for day in rows)
    share = min(1, min(MAX_COMPARED_ROWS, max(validated_rows, MIN_SAMPLE_ROWS)) / all_rows)
    try:
        contest = compare_with_live(session, workspace, staged, live, rows, share)
    except DataError as error:
        reason = str(error).splitlines()[0]
        summary = f"It could not be compared with {version_name(live)}. {reason}"
        return GateRecord(int(live.folder.name), passed=False, summary=summary)
    is_fair = not contest.live_learned
    if contest.is_clearly_worse and (is_fair or contest.is_below_recorded_figures):
        return contest.record("clearly worse than", passed=False)
    return contest.record("not clearly worse than", passed=True)
