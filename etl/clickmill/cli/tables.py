"""The tables of `stats` and `cluster`, for a terminal of 80 columns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.table import Table

from clickmill.units import format_bytes

BARS = "▁▂▃▄▅▆▇█"
MAX_BARS = 16
MAX_PAIRS, MAX_PROFILES = 5, 20

Document = dict[str, Any]


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], last: Any = "right") -> Table:
    made = Table(box=box.SIMPLE_HEAD, padding=0, pad_edge=False)
    for index, title in enumerate(titles):
        side: Any = "left" if not index else last if index == len(titles) - 1 else "right"
        made.add_column(title, justify=side, overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def stats_tables(stats: Document, *, with_bars: bool) -> Iterator[Table | str]:
    yield from _columns(stats)
    yield _shapes(stats, with_bars)
    yield _days(stats)
    plans = [
        (
            _number(plan["min_count"]),
            _number(plan["ids"]),
            _percent(plan["covered_share"]),
            format_bytes(plan["embedding_bytes"]),
        )
        for plan in stats["vocabulary"]["plans"]
    ]
    width = stats["vocabulary"]["embedding_dim"]
    yield table(["min-count", "ids", "cells covered", f"embeddings of {width}"], plans)
    if found := stats["correlations"]:
        names, rows = found["columns"], enumerate(found["matrix"])
        pairs = [(r, names[b], names[a]) for a, row in rows for b, r in enumerate(row[:a]) if r]
        strongest = sorted(pairs, key=lambda pair: -abs(pair[0]))[:MAX_PAIRS]
        yield "Correlations: " + ", ".join(f"{a}~{b} {r:+.2f}" for r, a, b in strongest)
    for group in stats["missing_together"] or ():
        share = _share(group["rows"], stats["rows"])
        yield f"Missing together in {share} of rows: {', '.join(group['columns'])}"


def _columns(stats: Document) -> Iterator[Table]:
    dense, categorical = [], []
    for name, column in stats["columns"].items():
        start = name, _share(column["nulls"], stats["rows"]), _number(column["distinct"])
        if "quantiles" in column:
            figures = column["min"], *map(column["quantiles"].get, ("0.5", "0.99"))
            figures += column["max"], column["mean"], column["std"]
            dense.append((*start, *map(_number, figures)))
        else:
            filled = stats["rows"] - column["nulls"]
            top = [entry["count"] for entry in column["top"]]
            value = column["top"][0]["value"] if top else "-"
            shares = _share(sum(top[:1]), filled), _share(sum(top), filled)
            categorical.append((*start, value, *shares, _number(column["singletons"])))
    head = ["", "missing", "distinct"]
    yield table([*head, "min", "median", "p99", "max", "mean", "std"], dense)
    yield table([*head, "top value", "its share", "top 20", "seen once"], categorical)


def _shapes(stats: Document, with_bars: bool) -> Table:
    rows = [
        (
            name,
            _percent(column.get("zero_share")),
            _number(column["entropy"]),
            *map(_number, column["coverage"].values()),
            *(_fixed(column[figure], 4) for figure in ("information_value", "mutual_information")),
            _bars([each["rows"] for each in column["histogram"]]) * with_bars,
        )
        for name, column in stats["columns"].items()
    ]
    titles = "", "zero", "entropy", "for 50%", "90%", "99%", "IV", "MI", "histogram" * with_bars
    return table(titles, rows, last="left")


def _days(stats: Document) -> Table:
    rows: list[Sequence[str]] = []
    for name, day in stats["days"].items():
        columns = stats["daily"][name]["columns"]
        nulls = _share(sum(each["nulls"] for each in columns.values()), day["rows"] * len(columns))
        unseen, psi = (max(columns, key=lambda n: columns[n][f] or 0) for f in ("unseen", "psi"))
        worst = (
            f"{unseen} {_percent(columns[unseen]['unseen'])}",
            f"{psi} {_fixed(columns[psi]['psi'], 3)}",
        )
        rate = _share(day["clicks"], day["rows"], 2)
        shown = worst if rows else ("-", "-")
        rows.append((name, _number(day["rows"]), _number(day["clicks"]), rate, nulls, *shown))
    return table(
        ["day", "rows", "clicks", "click rate", "missing", "most unseen", "most PSI"], rows
    )


def cluster_tables(found: Document) -> Iterator[Table]:
    if sweep := found.get("sweep"):
        rows = [
            (
                str(fit["k"]),
                _number(fit["inertia"]),
                _fixed(fit["davies_bouldin"], 3),
                _fixed(fit["silhouette"], 3),
            )
            for fit in sweep["fits"]
        ]
        silhouette = f"silhouette, on {sweep['silhouette_rows']:,} rows"
        yield table(["k", "inertia", "Davies-Bouldin", silhouette], rows)
    profiles = [
        (
            str(each["cluster"]),
            _number(each["size"]),
            _percent(each["click_rate"], 2),
            _number(each["lift"]),
            ", ".join(f"{c['column']} {c['deviation']:+.1f}" for c in each["distinctive"]),
        )
        for each in sorted(found.get("profiles", ()), key=lambda p: -p["size"])[:MAX_PROFILES]
    ]
    if profiles:
        yield table(["cluster", "rows", "click rate", "lift", "stands out by"], profiles, "left")


def _bars(counts: list[int]) -> str:
    step = -(-len(counts) // MAX_BARS)
    sums = [sum(counts[at : at + step]) for at in range(0, len(counts), step or 1)]
    return "".join(BARS[round(each / max(sums) * (len(BARS) - 1))] for each in sums)


def _number(value: float | None) -> str:
    return f"{value:,}" if isinstance(value, int) else _fixed(value, 2)


def _fixed(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def _percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


def _share(part: int | None, whole: int, digits: int = 1) -> str:
    return _percent(part / whole if whole and part is not None else None, digits)
