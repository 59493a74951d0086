"""`evaluate` scores model versions on the same labelled rows. It only reads the workspace."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from clickmill.errors import DataError
from clickmill.evaluation.group_auc import group_metrics
from clickmill.evaluation.row_metrics import overall_metrics
from clickmill.evaluation.scored_rows import GROUP, SLICE
from clickmill.evaluation.slices import slice_metrics
from clickmill.jobs.command import Invocation
from clickmill.jobs.comparison.columns import RowColumn, find_column
from clickmill.jobs.comparison.scoring import score_days, scratch_folder
from clickmill.jobs.comparison.sources import SourceChooser
from clickmill.jobs.destination import check_outside_results
from clickmill.jobs.evaluate import figures, table
from clickmill.jobs.evaluate.days import EvaluatedDays
from clickmill.jobs.evaluate.experiments import summarize_experiments
from clickmill.jobs.evaluate.options import EvaluateOptions
from clickmill.jobs.evaluate.result import EvaluateResult, ModelMetrics
from clickmill.jobs.evaluate.versions import open_versions
from clickmill.jobs.holdout.learned_days import changed_days_warning
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.session import Session
from clickmill.models.stored import Model
from clickmill.schema import Schema
from clickmill.units import format_names
from clickmill.workspace.layout import MODELS


def execute(invocation: Invocation[EvaluateOptions]) -> EvaluateResult:
    """Scores the versions that the invocation's inputs name, and computes their metrics."""
    with open_session(invocation) as session:
        started_at = time.monotonic()
        options = session.options
        out = Path(options.out) if options.out else None
        if out:
            check_outside_results(session.workspace, out)
            table.check_replaceable(out)
        models = open_versions(session.layout.root / MODELS, invocation.inputs, session.progress)
        names, versions = list(models), list(models.values())
        evaluated = EvaluatedDays(session, versions)
        columns = _find_columns(session, evaluated.schema)

        with scratch_folder(session, versions) as folder:
            days = evaluated.find(SourceChooser(session, versions, list(columns.values()), folder))
            scores = score_days(session, folder, versions, evaluated.schema, days, columns)
            if not scores.row_count:
                raise DataError(
                    f"No row of {format_names([day.name for day in days])} is left to evaluate "
                    "on.\nEach is malformed, or fails the schema's filter. Give other rows."
                )
            learned = evaluated.count_learned(scores)
            with session.progress.stage("rank", []):
                overall = overall_metrics(scores.rows)
                groups = group_metrics(scores.rows) if GROUP in columns else None
                slices = slice_metrics(scores.rows) if SLICE in columns else []

        _warn_of_learned_rows(session, evaluated, models, learned, overall.rows)
        if groups and not groups.groups:
            session.progress.warn(
                f"No value of {columns[GROUP].name} has both a click and an unclicked row, so "
                "there is no AUC within groups."
            )
        estimates = figures.named_estimates(overall, groups)
        workspace = None if options.input else evaluated.workspace
        result = EvaluateResult(
            rows=overall.rows,
            clicks=overall.clicks,
            days=tuple(day.name for day in days),
            part=options.part,
            rejected_rows=sum(each.rejected for each in scores.details) if options.input else 0,
            models={
                name: ModelMetrics(
                    rows=overall.rows,
                    learned_rows=learned[index],
                    path=models[name].folder,
                    **figures.model_fields(estimates, index),
                )
                for index, name in enumerate(names)
            },
            differences=figures.all_differences(estimates, names),
            experiments=tuple(summarize_experiments(models, estimates)),
            group_by=columns[GROUP].name if groups else None,
            groups=groups.groups if groups else None,
            slice=columns[SLICE].name if slices else None,
            slices=tuple(figures.describe_slice(each, names) for each in slices),
            path=out,
            synthetic=bool(workspace and workspace.prepared.table.synthetic),
            reused=False,
            seconds=time.monotonic() - started_at,
        )
        if out:
            table.write_table(out, result)
        return result


def _find_columns(session: Session[EvaluateOptions], schema: Schema) -> dict[str, RowColumn]:
    """Returns the columns of --group-by and --slice, by their roles in the files of scores."""
    options = session.options
    wanted = (GROUP, options.group_by, "--group-by"), (SLICE, options.slice, "--slice")
    return {
        role: find_column(session.layout.root, schema, name, flag)
        for role, name, flag in wanted
        if name
    }


def _warn_of_learned_rows(
    session: Session,
    evaluated: EvaluatedDays,
    models: Mapping[str, Model],
    learned: Sequence[int | None],
    row_count: int,
) -> None:
    names_by_count: dict[int | None, list[str]] = {}
    for (name, model), count in zip(models.items(), learned, strict=True):
        names_by_count.setdefault(count, []).append(name)
        if count is None and (days := evaluated.changed_days(model)):
            session.progress.warn(changed_days_warning(name, days))
        if not count and (days := evaluated.fitted_days(model)):
            session.progress.warn(
                f"The target encoding of {name} has learned from the labels of "
                f"{format_names(days)}, so its figures are too good."
            )
    for count, names in names_by_count.items():
        subject = f"{format_names(names)} {'has' if len(names) == 1 else 'have'}"
        if count:
            session.progress.warn(
                f"{subject} learned from {max(0.01, count / row_count):.0%} of these rows, so the "
                "figures are too good."
            )
        elif count is None:
            session.progress.info(f"It could not be checked whether {subject} seen these rows.")
