"""Lays out stats.json and the clusters' JSON files as tables for a terminal of 80 columns."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from rich import box
from rich.table import Table

from clickmill.units import format_bytes

BARS = "▁▂▃▄▅▆▇█"
MAX_BARS = 16
"""The widest histogram, in characters."""
MAX_CORRELATIONS = 5
MAX_PROFILES = 20

Document = dict[str, Any]
Alignment = Literal["left", "right"]


def make_table(
    titles: Sequence[str], rows: Iterable[Sequence[str]], last_alignment: Alignment = "right"
) -> Table:
    """Returns a table with the first column aligned left, and the middle ones aligned right."""
    table = Table(box=box.SIMPLE_HEAD, padding=0, pad_edge=False)
    table.add_column(titles[0], justify="left", overflow="fold")
    for title in titles[1:-1]:
        table.add_column(title, justify="right", overflow="fold")
    table.add_column(titles[-1], justify=last_alignment, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def stats_tables(stats: Document, *, with_bars: bool) -> Iterator[Table | str]:
    """Yields the tables and lines for stats.json. Histograms need a terminal that shows Unicode."""
    yield from _column_tables(stats)
    yield _distribution_table(stats, with_bars)
    yield _day_table(stats)
    yield "Apart from `missing`, the shares of a column are shares of its filled cells."
    yield _vocabulary_table(stats["vocabulary"])
    if stats["correlations"]:
        yield _strongest_correlations(stats["correlations"])
    for group in stats["missing_together"] or ():
        share = _share(group["rows"], stats["rows"])
        yield f"Missing together in {share} of rows: {', '.join(group['columns'])}"


def cluster_tables(clusters: Document) -> Iterator[Table]:
    """Yields a table of the values of k that were compared, if any, and of the largest clusters."""
    if sweep := clusters.get("sweep"):
        silhouette = f"silhouette, on {sweep['silhouette_rows']:,} rows"
        titles = ["k", "inertia", "Davies-Bouldin", silhouette, "stability", "across days"]
        yield make_table([*titles, "click rates"], map(_sweep_row, sweep["fits"]))
    by_size = sorted(clusters.get("profiles", ()), key=lambda profile: -profile["size"])
    if by_size:
        titles = ["cluster", "rows", "click rate", "lift", "description"]
        yield make_table(titles, map(_profile_row, by_size[:MAX_PROFILES]), "left")


def _sweep_row(fit: Document) -> Sequence[str]:
    silhouette = _fixed(fit["silhouette"], 3)
    if interval := fit.get("silhouette_interval"):
        silhouette += f" ({interval[0]:.3f} to {interval[1]:.3f})"
    return (
        str(fit["k"]),
        _number(fit["inertia"]),
        _fixed(fit["davies_bouldin"], 3),
        silhouette,
        _fixed(fit.get("stability"), 2),
        _fixed(fit.get("stability_across_days"), 2),
        " to ".join(map(_percent, fit.get("click_rate_range") or [None])),
    )


def _profile_row(profile: Document) -> Sequence[str]:
    return (
        f"{profile['cluster']} {profile.get('name') or ''}".strip(),
        _number(profile["size"]),
        _percent(profile["click_rate"], 2),
        _number(profile["lift"]),
        profile.get("description", "-"),
    )


def _column_tables(stats: Document) -> Iterator[Table]:
    """Yields one table of the dense columns, and one of the categorical columns."""
    dense = []
    categorical = []
    for name, column in stats["columns"].items():
        common = name, _share(column["nulls"], stats["rows"]), _number(column["distinct"])
        if "quantiles" in column:
            median = column["quantiles"].get("0.5")
            p99 = column["quantiles"].get("0.99")
            values = column["min"], median, p99, column["max"], column["mean"], column["std"]
            dense.append((*common, *map(_number, values)))
        else:
            present = column.get("items", stats["rows"] - column["nulls"])
            top_counts = [entry["count"] for entry in column["top"]]
            top_value = column["top"][0]["value"] if top_counts else "-"
            shares = _share(sum(top_counts[:1]), present), _share(sum(top_counts), present)
            categorical.append((*common, top_value, *shares, _number(column["singletons"])))
    titles = ["", "missing", "distinct"]
    yield make_table([*titles, "min", "median", "p99", "max", "mean", "std"], dense)
    yield make_table([*titles, "top value", "its share", "top 20", "seen once"], categorical)


def _distribution_table(stats: Document, with_bars: bool) -> Table:
    """Returns a table of how each column's values are spread, and what they say about clicks."""
    rows = [
        (
            name,
            _percent(column.get("zero_share")),
            _number(column["entropy"]),
            *map(_number, column["coverage"].values()),
            _fixed(column["information_value"], 4),
            _fixed(column["mutual_information"], 4),
            _bars([bucket["rows"] for bucket in column["histogram"]]) if with_bars else "",
        )
        for name, column in stats["columns"].items()
    ]
    histogram = "histogram" if with_bars else ""
    titles = "", "zero", "entropy", "for 50%", "90%", "99%", "IV", "MI", histogram
    return make_table(titles, rows, "left")


def _day_table(stats: Document) -> Table:
    rows = []
    for index, (name, day) in enumerate(stats["days"].items()):
        columns = stats["daily"][name]["columns"]
        nulls = sum(column["nulls"] for column in columns.values())
        missing = _share(nulls, day["rows"] * len(columns))
        click_rate = _share(day["clicks"], day["rows"], 2)
        # The first day has no earlier days to be compared with.
        drift = _largest_drift(columns) if index > 0 else ("-", "-")
        rows.append(
            (name, _number(day["rows"]), _number(day["clicks"]), click_rate, missing, *drift)
        )
    titles = ["day", "rows", "clicks", "click rate", "missing", "most unseen", "most PSI"]
    return make_table(titles, rows)


def _largest_drift(columns: Document) -> tuple[str, str]:
    """Returns the cells for a day's column with the most unseen values, and with the most PSI."""
    most_unseen = max(columns, key=lambda name: columns[name]["unseen"] or 0)
    most_psi = max(columns, key=lambda name: columns[name]["psi"] or 0)
    return (
        f"{most_unseen} {_percent(columns[most_unseen]['unseen'])}",
        f"{most_psi} {_fixed(columns[most_psi]['psi'], 3)}",
    )


def _vocabulary_table(vocabulary: Document) -> Table:
    rows = [
        (
            _number(plan["min_count"]),
            _number(plan["ids"]),
            _percent(plan["covered_share"]),
            format_bytes(plan["embedding_bytes"]),
        )
        for plan in vocabulary["plans"]
    ]
    embeddings = f"embeddings of {vocabulary['embedding_dim']}"
    return make_table(["min-count", "ids", "cells covered", embeddings], rows)


def _strongest_correlations(correlations: Document) -> str:
    names = correlations["columns"]
    pairs = [
        (coefficient, f"{names[column]}~{names[row]}")
        for row, coefficients in enumerate(correlations["matrix"])
        for column, coefficient in enumerate(coefficients[:row])
        if coefficient
    ]
    pairs.sort(key=lambda pair: -abs(pair[0]))
    shown = [f"{label} {coefficient:+.2f}" for coefficient, label in pairs[:MAX_CORRELATIONS]]
    return f"Correlations: {', '.join(shown)}"


def _bars(counts: list[int]) -> str:
    """Returns a histogram as block characters. Neighboring bins are merged to fit `MAX_BARS`."""
    if not counts:
        return ""
    bins_per_bar = math.ceil(len(counts) / MAX_BARS)
    sums = [sum(counts[i : i + bins_per_bar]) for i in range(0, len(counts), bins_per_bar)]
    return "".join(BARS[round(total / max(sums) * (len(BARS) - 1))] for total in sums)


def _number(value: float | None) -> str:
    return f"{value:,}" if isinstance(value, int) else _fixed(value, 2)


def _fixed(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def _percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


def _share(part: int | None, whole: int, digits: int = 1) -> str:
    if part is None or not whole:
        return "-"
    return _percent(part / whole, digits)
