"""Selects the days of a fit. Retiring a day must not change that selection for an existing fit."""

from collections.abc import Mapping, Sequence

from clickmill.errors import DataError, UsageError
from clickmill.jobs.scan.day_state import DayState
from clickmill.sources.discovery.names import select_days, sort_day_names
from clickmill.transform.recipe import ALL_BUT_LAST, ALL_DAYS
from clickmill.workspace.details import TransformDetails
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import Manifest

DayKeys = list[tuple[str, str | None]]
"""Each day's name and content key. The key is None until the day has been counted."""


def select_fit_days(
    selection: str, states: Sequence[DayState], manifest: Manifest
) -> list[DayState]:
    """Returns the days that --fit-days selects for a new fit. It may name retired days too."""
    labelled = {state.day.name: state.labelled for state in states}
    selected = set(_select(selection, labelled, manifest))
    return [state for state in states if state.day.name in selected]


def day_keys(states: Sequence[DayState]) -> DayKeys:
    """Returns the names and the content keys of these days."""
    return [
        (state.day.name, state.stored_counts.key if state.stored_counts else None)
        for state in states
    ]


def day_keys_before_retiring(
    selection: str, states: Sequence[DayState], manifest: Manifest
) -> DayKeys | None:
    """Returns the days that would be selected if none had been retired since the last fit.

    It returns None if no day has been retired.
    """
    result = manifest.results.get(TRANSFORM)
    retired = {
        name: day for name, day in manifest.retired.items() if result and day.fit == result.key
    }
    if not retired:
        return None
    keys = dict(day_keys(states)) | {name: day.key for name, day in retired.items()}
    labelled = {state.day.name: state.labelled for state in states}
    labelled |= {name: day.labelled for name, day in retired.items()}
    try:
        ordered = {name: labelled[name] for name in sort_day_names(labelled)}
    except DataError:  # A new day's name clashes with a retired one's, so the days have changed.
        return None
    return [(name, keys[name]) for name in _select(selection, ordered, manifest)]


def _select(selection: str, labelled: Mapping[str, bool], manifest: Manifest) -> list[str]:
    """Returns the selected ones of these days. If some days have labels, only those qualify."""
    eligible = [name for name in labelled if labelled[name]] or list(labelled)
    if selection == ALL_DAYS:
        return eligible
    if selection == ALL_BUT_LAST:
        return eligible[:-1] if len(eligible) > 1 else eligible
    known_names = list(dict.fromkeys([*labelled, *_former_days(manifest)]))
    selected = [name for name in select_days(selection, known_names) if name in labelled]
    for name in selected:
        if name not in eligible:
            raise UsageError(
                f"--fit-days names {name}, which has no labels. Such a day cannot be "
                "part of the fit when other days have labels.\nLeave it out of --fit-days."
            )
    return selected


def _former_days(manifest: Manifest) -> list[str]:
    """Returns the days that --fit-days may go on naming after they have left the workspace."""
    result = manifest.results.get(TRANSFORM)
    details = TransformDetails.from_result(result) if result else None
    return [*manifest.retired, *(details.day_keys if details and details.has_grown else ())]
