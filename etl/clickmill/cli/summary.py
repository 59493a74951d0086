"""Prints results for people, or as JSON."""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from clickmill.jobs.results import (
    ClusterResult,
    Plan,
    PrepareResult,
    RunResult,
    StatsResult,
    SynthResult,
)
from clickmill.units import format_bytes

MOST_NAMES_SHOWN = 6
PIPE_WIDTH = 120


def show(result: Any, *, as_json: bool, quiet: bool) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(result), default=str, indent=1), flush=True)
    if quiet:
        return
    # Names of files and days must stay text, so Rich's markup is off.
    console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    if isinstance(result, Plan):
        _show_plan(console, result)
        return
    if isinstance(result, StatsResult):
        _show_columns(console, json.loads(result.path.read_bytes()))
    stages = (
        [result.prepare, result.stats, result.cluster]
        if isinstance(result, RunResult)
        else [result]
    )
    days = getattr(result.stats if isinstance(result, RunResult) else result, "days", ())
    console.print(f"\n{_headline(result, days)}", style="bold", soft_wrap=True)
    for stage in filter(None, stages):
        name, places, notes = _describe(stage)
        took = "up to date" if stage.reused else f"{stage.seconds:.1f} s"
        console.print(f"  {name:<8}{took:>10}  {', '.join(map(_short, places))}", soft_wrap=True)
        for note in notes:
            console.print(f"{'':22}{note}", style="dim", soft_wrap=True)


def _headline(result: Any, days: Sequence[str]) -> str:
    rows = f"{result.rows:,}{' synthetic' * result.synthetic} row{'s' * (result.rows != 1)}"
    return f"{rows} in {len(days)} day{'s' * (len(days) > 1)}: {_names(days)}" if days else rows


def _describe(stage: Any) -> tuple[str, list[Path], list[str]]:
    if isinstance(stage, PrepareResult):
        places = [stage.parquet, stage.unlabelled_parquet, stage.transform]
        notes = [
            f"min-count {stage.min_count}, max-vocab {stage.max_vocab or 'none'}, "
            f"fitted on {_names(stage.fit_days)}"
        ]
        if stage.transform_source:
            notes.append(f"transform from {_short(stage.transform_source)}")
        return "prepare", list(filter(None, places)), notes
    if isinstance(stage, StatsResult):
        return (
            "stats",
            [stage.path],
            ["no labels" if stage.clicks is None else f"{stage.clicks:,} clicks"],
        )
    if isinstance(stage, ClusterResult):
        ending = "converged" if stage.converged else "did not converge"
        notes = [
            f"k {stage.k}, seed {stage.seed}, max-iter {stage.max_iter}, tol {stage.tol:g}, "
            f"columns {','.join(stage.columns)}",
            f"{ending} in {stage.iterations} iteration{'s' * (stage.iterations != 1)}, "
            f"inertia {stage.inertia:,.1f}, sizes {min(stage.sizes):,} to {max(stage.sizes):,}",
        ]
        return "cluster", list(filter(None, [stage.path, stage.labels])), notes
    assert isinstance(stage, SynthResult)
    return "synth", [stage.folder], [f"format {stage.format}, seed {stage.seed}"]


def _show_plan(console: Console, plan: Plan) -> None:
    if plan.days:
        rows = [(day.name, f"{day.rows:,}", f"{day.parts:,}", day.work) for day in plan.days]
        console.print(_table(["day", "rows", "parts", "work"], rows))
    parts = f", in {plan.parts:,} part{'s' * (plan.parts > 1)}" if plan.parts else ""
    console.print(f"Expected: about {_headline(plan, ())}{parts}", style="bold")
    console.print(f"  workers  {plan.workers}")
    for name in "memory", "scratch", "output":
        console.print(f"  {name:<9}{format_bytes(getattr(plan, f'{name}_bytes'))}")
    console.print("Nothing was written.")


def _show_columns(console: Console, stats: dict[str, Any]) -> None:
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
            categorical.append(
                (*start, value, _share(sum(top[:1]), filled), _share(sum(top), filled))
            )
    head = ["", "missing", "distinct"]
    console.print(_table([*head, "min", "median", "p99", "max", "mean", "std"], dense))
    console.print(_table([*head, "top value", "its share", "top 20 share"], categorical))
    days = [
        (name, _number(day["rows"]), _number(day["clicks"]), _share(day["clicks"], day["rows"], 2))
        for name, day in stats["days"].items()
    ]
    console.print(_table(["day", "rows", "clicks", "click rate"], days))


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0, pad_edge=False)
    for index, title in enumerate(titles):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def _share(part: int | None, whole: int, digits: int = 1) -> str:
    return f"{part / whole:.{digits}%}" if whole and part is not None else "-"


def _names(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= MOST_NAMES_SHOWN else f"{names[0]} ... {names[-1]}"


def _short(path: Path) -> str:
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}{os.sep * path.is_dir()}"
