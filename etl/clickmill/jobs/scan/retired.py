"""Retires days for --drop and --keep-last, and keeps retired days from coming back by themselves.

Retiring a day only takes it out of the workspace's request. `prepare` then deletes what was derived
from it, as it does for any day that the workspace no longer has.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec import UNSET

from clickmill.errors import UsageError
from clickmill.jobs.session import Session
from clickmill.prepared.days import DAY_RESULT
from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.names import select_days, sort_day_names
from clickmill.storage.remote.urls import parse_location
from clickmill.units import format_names
from clickmill.workspace.details import TransformDetails
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import Manifest, RetiredDay


def without_retired(
    manifest: Manifest, days: Mapping[str, Day], inputs: Sequence[str] = ()
) -> dict[str, Day]:
    """Returns the days that are not retired, or whose own file or folder is one of the inputs."""
    named = {str(parse_location(name)) for name in inputs}
    return {
        name: day
        for name, day in days.items()
        if name not in manifest.retired
        or not named.isdisjoint(map(str, (day.location, *day.files)))
    }


def retire_days(
    session: Session, names: Collection[str], drop: str | None, keep_last: int
) -> list[str]:
    """Records which of these days are retired, and returns the others in order.

    The days of the selection `drop` go first. Of the rest, the last `keep_last` stay, or all if
    that is 0. A day in `names` that was retired earlier is otherwise part of the workspace again.
    """
    manifest = session.workspace.manifest
    kept = sort_day_names(names)
    if drop is not None:
        gone = [name for name in manifest.retired if name not in names]
        dropped = set(select_days(drop, [*gone, *kept]))
        kept = [name for name in kept if name not in dropped]
        if names and not kept:
            raise UsageError(
                f"--drop {drop} would retire every day.\nKeep at least one, name a new day as "
                "INPUT, or use another --base-dir."
            )
    if keep_last:
        kept = kept[-keep_last:]

    leaving = [name for name in sort_day_names(names) if name not in kept]
    retired = {name: day for name, day in manifest.retired.items() if name not in kept}
    retired |= {name: _record(manifest, name) for name in leaving if name not in retired}
    manifest.request.retired = retired or UNSET
    if leaving:
        session.progress.info(f"Retiring {format_names(leaving)}. The raw files are not touched.")
    return kept


def _record(manifest: Manifest, name: str) -> RetiredDay:
    """Returns what the transform's cache key still needs to know about a day that is retired."""
    result = manifest.results.get(TRANSFORM)
    counted = next((day for day in manifest.counted if day.name == name), None)
    if result is None:
        return RetiredDay()
    if key := TransformDetails.from_result(result).day_keys.get(name):
        labelled = counted.labelled if counted else True
        return RetiredDay(fit=result.key, key=key, labelled=labelled)
    if counted and DAY_RESULT + name in manifest.results:
        return RetiredDay(fit=result.key, key=counted.key, labelled=counted.labelled)
    return RetiredDay()
