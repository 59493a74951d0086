"""Lays out the experiments' means and deviations as a table, in Markdown or CSV."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.jobs.evaluate.options import CSV_SUFFIX
from clickmill.jobs.evaluate.result import EvaluateResult, Experiment
from clickmill.storage.files import write_file
from clickmill.units import format_count, format_names

TITLES = {
    "auc": "AUC",
    "log_loss": "Log loss",
    "normalized_entropy": "Normalized entropy",
    "calibration": "Calibration",
    "group_auc": "Group AUC",
    "unweighted_group_auc": "Unweighted group AUC",
}
COMPARED = "auc", "log_loss"
"""The metrics whose differences a table for people shows."""
MAX_TABLE_BYTES = 1 << 20
_CSV_START = "experiment,versions,seeds,"
_MARKDOWN_START = "| Experiment | Seeds |"
_CAPTION_START = "Mean ± standard deviation over seeds"
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def check_replaceable(path: Path) -> None:
    """Raises a WorkspaceError if `path` holds anything but an earlier table."""
    if not path.exists():
        return
    if path.is_file() and path.stat().st_size <= MAX_TABLE_BYTES:
        text = path.read_text(encoding="utf-8", errors="replace")
        lines = filter(None, text.splitlines())
        is_only_table = all(line.startswith(("|", _CAPTION_START)) for line in lines)
        if text.startswith(_CSV_START) or (text.startswith(_MARKDOWN_START) and is_only_table):
            return
    raise WorkspaceError(
        f"{path} is there already, and it holds something other than a table of `evaluate`.\n"
        "Delete it, or name another file with --out."
    )


def write_table(path: Path, result: EvaluateResult) -> None:
    """Writes the table in the format that the file's extension names."""
    text = _csv(result) if path.suffix.lower() == CSV_SUFFIX else _markdown(result)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, [text.encode()])


def text_rows(result: EvaluateResult, metrics: Sequence[str]) -> list[list[str]]:
    """Returns the titles and then a row for each experiment, rounded for people."""
    compared = COMPARED if len(result.experiments) > 1 else ()
    titles = ["Experiment", "Seeds", *(TITLES[name] for name in metrics)]
    rows = [titles + [f"{TITLES[name]} difference" for name in compared]]
    for experiment in result.experiments:
        mark = " †" if _learned_rows(result, experiment) else ""
        cells = [experiment.name + mark, str(len(experiment.seeds))]
        for name in metrics:
            mean, deviation = experiment.mean[name], experiment.std[name]
            cell = "-" if mean is None else f"{mean:.4f}"
            cells.append(cell if deviation is None else f"{cell} ± {deviation:.4f}")
        for name in compared:
            has_difference = experiment.difference is not None
            cells.append(with_interval(experiment.difference, name, "+") if has_difference else "")
        rows.append(cells)
    return rows


def with_interval(metrics: object, name: str, sign: str = "") -> str:
    """Returns one field of a `Metrics` with its interval. With the sign "+", all have a sign."""
    value, interval = getattr(metrics, name), getattr(metrics, f"{name}_interval")
    if value is None:
        return "-"
    if interval is None:
        return f"{value:{sign}.4f}"
    low, high = interval
    return f"{value:{sign}.4f} ({low:{sign}.4f} to {high:{sign}.4f})"


def caption(result: EvaluateResult) -> str:
    """Returns the sentences that say what the table's numbers are."""
    rows = format_count(result.rows, "synthetic row" if result.synthetic else "row")
    part = {"valid": "the validation part of ", "test": "the test part of ", None: ""}[result.part]
    text = f"{_CAPTION_START}, on {rows} from {part}{format_names(result.days)}."
    if len(result.experiments) > 1:
        text += " A difference is from the first row, with its 95% interval over rows and seeds."
    if any(_learned_rows(result, experiment) for experiment in result.experiments):
        text += " † It has learned from some of these rows."
    return text


def _learned_rows(result: EvaluateResult, experiment: Experiment) -> int:
    return max(result.models[name].learned_rows or 0 for name in experiment.models)


def _markdown(result: EvaluateResult) -> str:
    titles, *rows = text_rows(result, list(result.experiments[0].mean))
    lines = [titles, ["---", *["---:"] * (len(titles) - 1)]]
    lines += [[_as_markdown_text(name), *cells] for name, *cells in rows]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return f"{table}\n{_as_markdown_text(caption(result))}\n"


def _as_markdown_text(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _csv(result: EvaluateResult) -> str:
    import pyarrow as pa

    from clickmill.storage.text_cells import as_csv_column

    rows = []
    for experiment in result.experiments:
        texts = pa.array([experiment.name, " ".join(experiment.models)])
        name, versions = as_csv_column(texts).to_pylist()
        row = {"experiment": name, "versions": versions, "seeds": len(experiment.seeds)}
        row |= {"rows": result.rows, "learned_rows": _learned_rows(result, experiment)}
        for metric, mean in experiment.mean.items():
            interval = getattr(experiment.difference, f"{metric}_interval", None)
            row[f"{metric}_mean"] = mean
            row[f"{metric}_std"] = experiment.std[metric]
            row[f"{metric}_difference"] = getattr(experiment.difference, metric, None)
            row[f"{metric}_difference_low"] = interval[0] if interval else None
            row[f"{metric}_difference_high"] = interval[1] if interval else None
        rows.append(row)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
