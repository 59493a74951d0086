"""Finds the days that `prepare` and `run` work on, once --drop and --keep-last are applied."""

from collections.abc import Sequence

from clickmill.errors import UsageError
from clickmill.jobs.prepare.options import PrepareOptions
from clickmill.jobs.prepare.settings import daily_settings
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.scan.inputs import resolve_inputs
from clickmill.jobs.session import Session
from clickmill.prepared.days import DAY_RESULT
from clickmill.sources.discovery.day import Day
from clickmill.workspace.manifest import Manifest


def days_to_prepare(session: Session[PrepareOptions], inputs: Sequence[str]) -> list[Day]:
    """Returns the workspace's days in order, with those of the inputs, and without retired ones."""
    keep_last = daily_settings(session).keep_last
    return resolve_inputs(session, inputs, drop=session.options.drop, keep_last=keep_last)


def newly_retired(manifest: Manifest) -> list[str]:
    """Returns the retired days that still have counts or prepared rows."""
    counted = {day.name for day in manifest.counted}
    return [
        name
        for name in manifest.retired
        if name in counted or DAY_RESULT + name in manifest.results
    ]


def refuse_to_retire_all_labels(manifest: Manifest, states: Sequence[DayState]) -> None:
    """Raises a UsageError if the last day with labels is being retired, and others would stay."""
    had_labels = any(day.labelled and day.name in manifest.retired for day in manifest.counted)
    if had_labels and not any(state.labelled for state in states):
        raise UsageError(
            "That would retire every day that has labels.\nKeep one of them, with a higher "
            "--keep-last or fewer days in --drop."
        )
