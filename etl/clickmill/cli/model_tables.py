"""Lays out the results of `evaluate` and `models` as tables for a terminal."""

from collections.abc import Iterator

from rich.table import Table

from clickmill.cli.tables import make_table
from clickmill.jobs.evaluate.result import METRIC_NAMES, EvaluateResult, SliceMetrics
from clickmill.jobs.evaluate.table import COMPARED, TITLES, caption, text_rows, with_interval
from clickmill.jobs.list_models.result import ListModelsResult, ModelVersion
from clickmill.units import format_bytes, format_columns, format_count, format_names

MAX_SLICE_LINES = 40
MAX_VALUE_LENGTH = 30


def evaluation_tables(result: EvaluateResult) -> Iterator[Table | str]:
    """Yields each version's metrics, then the differences or the experiments, and any slices."""
    grouped = ["group_auc"] if result.group_by else []
    metrics = [*METRIC_NAMES, *grouped]
    rows = [
        [name + (" †" if model.learned_rows else ""), *(with_interval(model, m) for m in metrics)]
        for name, model in result.models.items()
    ]
    yield make_table(["", *(TITLES[name] for name in metrics)], rows)
    yield "Each figure has its 95% interval."
    if any(model.learned_rows for model in result.models.values()):
        yield "† It has learned from some of these rows."
    if result.group_by:
        groups = format_count(result.groups or 0, "value")
        yield f"The group AUC is over the {groups} of {result.group_by} that have both labels."

    if len(result.experiments) < len(result.models):
        titles, *rows = text_rows(result, [*COMPARED, *grouped])
        yield make_table(["", *titles[1:]], rows)
        yield caption(result)
    elif differences := result.differences[: len(result.models) - 1]:
        titles = [f"minus {differences[0].baseline}", *(TITLES[name] for name in metrics)]
        rows = [
            [each.model, *(with_interval(each, m, "+") for m in metrics)] for each in differences
        ]
        yield make_table(titles, rows)
    if result.slices:
        yield from _slice_tables(result)


def version_table(result: ListModelsResult) -> Table:
    """Returns a table with a row for each version."""
    titles = ["", "state", "AUC", "log loss", "calibration", "validated on", "size", "trained"]
    return make_table(titles, [_version_row(*item) for item in result.models.items()], "left")


def _slice_tables(result: EvaluateResult) -> Iterator[Table | str]:
    shown = result.slices[: max(1, MAX_SLICE_LINES // len(result.models))]
    metrics = "auc", "log_loss", "calibration"
    rows = []
    for of_slice in shown:
        cells = [_slice_title(of_slice), f"{of_slice.rows:,}", f"{of_slice.clicks:,}"]
        for name, model in of_slice.models.items():
            rows.append([*cells, name, *(with_interval(model, metric) for metric in metrics)])
            cells = ["", "", ""]
    titles = [result.slice or "", "rows", "clicks", "", *(TITLES[name] for name in metrics)]
    yield make_table(titles, rows)
    if len(shown) < len(result.slices):
        yield f"These are {len(shown)} of {len(result.slices):,} slices. --json has all of them."


def _slice_title(of_slice: SliceMetrics) -> str:
    if of_slice.value is None:
        return "(the rest)" if of_slice.is_rest else "(missing)"
    text = of_slice.value if of_slice.value.isprintable() else repr(of_slice.value)
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 3]}..."


def _version_row(name: str, version: ModelVersion) -> list[str]:
    size = format_bytes(version.bytes)
    if version.model is None:
        return [name, version.state, "-", "-", "-", "-", size, "It cannot be read."]
    figures = version.auc, version.log_loss, version.calibration
    trained = f"{version.model}, seed {version.seed}, on {format_names(version.train_days or ())}"
    if version.excluded:
        trained += f", without {format_columns(version.excluded)}"
    return [
        name,
        version.state
        + (" (held back)" if version.held_back and version.state == "candidate" else ""),
        *("-" if figure is None else f"{figure:.4f}" for figure in figures),
        f"{version.valid_rows:,} of {format_names(version.valid_days or ())}",
        size,
        trained,
    ]
