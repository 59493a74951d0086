"""What stands out in the statistics, in plain words."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

from clickmill.jobs.stats.options import StatsSettings

MIN_Z = 4
"""A change of a share must be this many standard errors, or a small day would raise alarms."""
CHANCE_PSI = 50
"""Without any drift, PSI is about the number of bins over the rows. A small day has up to 11."""
MIN_ROWS = 100
"""For the share of new values to mean anything."""
MAX_NAMES = 6

Document = dict[str, Any]


def find(document: Document, limits: StatsSettings) -> list[Document]:
    """A finding with a day is a limit that this day crossed."""
    found = [_finding(None, *what) for what in _of_columns(document)]
    for index, day in enumerate(document["days"]):
        found += [_finding(day, *what) for what in _of_day(document, index, limits)]
    return found


def _finding(day: str | None, kind: str, columns: list[str], text: str) -> Document:
    return {"kind": kind, "day": day, "columns": columns, "text": f"{day}: {text}" if day else text}


def _of_columns(document: Document) -> Iterator[tuple[str, list[str], str]]:
    columns = document["columns"].items()
    if empty := [name for name, column in columns if not column["distinct"]]:
        yield "empty", empty, f"Always missing: {_listed(empty)}."
    if constant := [name for name, column in columns if column["distinct"] == 1]:
        yield "constant", constant, f"Constant, apart from missing cells: {_listed(constant)}."


def _of_day(
    document: Document, index: int, limits: StatsSettings
) -> Iterator[tuple[str, list[str], str]]:
    days, daily = list(document["days"].values()), list(document["daily"].values())
    day, columns = days[index], daily[index]["columns"]
    others = [each["rows"] for at, each in enumerate(days) if at != index]
    if others and day["rows"] < limits.min_day_share * (usual := statistics.median(others)):
        yield "small_day", [], f"only {day['rows']:,} rows, where others have {usual:,.0f}."
    labelled = [each for each in days[:index] if each["clicks"] is not None]
    if labelled and day["clicks"] is None:
        yield "no_labels", [], "no labels, where earlier days have them."
    elif labelled:
        before = sum(each["clicks"] for each in labelled), sum(each["rows"] for each in labelled)
        old, new = before[0] / before[1], day["clicks"] / day["rows"]
        if abs(new - old) > max(
            limits.max_click_change * old, _noise(*before, day["clicks"], day["rows"])
        ):
            yield "click_rate", [], f"the click rate is {new:.2%}, and was {old:.2%} before."
    if not index:
        return
    rows, changes = sum(each["rows"] for each in days[:index]), {}
    for name, column in columns.items():
        nulls = sum(each["columns"][name]["nulls"] for each in daily[:index])
        old, new = nulls / rows, column["nulls"] / day["rows"]
        if abs(new - old) > max(
            limits.max_null_change, _noise(nulls, rows, column["nulls"], day["rows"])
        ):
            changes[name] = f"{name} ({old:.0%} to {new:.0%})"
    if changes:
        yield (
            "nulls",
            list(changes),
            f"the share of missing cells jumps in {_listed([*changes.values()])}.",
        )
    by_chance = 1 / rows + 1 / day["rows"]
    for kind, limit, form, words in (
        (
            "psi",
            max(limits.max_psi, CHANCE_PSI * by_chance),
            ".2f",
            "drift from the earlier days, by PSI, in",
        ),
        (
            "unseen",
            max(limits.max_unseen, day["rows"] < MIN_ROWS),
            ".0%",
            "rows with values that no earlier day has, in",
        ),
    ):
        over = [name for name, column in columns.items() if (column[kind] or 0) > limit]
        over.sort(key=lambda name: -columns[name][kind])
        if over:
            yield (
                kind,
                over,
                f"{words} {_listed([f'{n} ({columns[n][kind]:{form}})' for n in over])}.",
            )


def _noise(hits: int, rows: int, other_hits: int, other_rows: int) -> float:
    share = (hits + other_hits) / (rows + other_rows)
    return MIN_Z * math.sqrt(share * (1 - share) * (1 / rows + 1 / other_rows))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMES} more" * (len(names) > MAX_NAMES)
    return ", ".join(names[:MAX_NAMES]) + more
