"""Runs `export`: splits the prepared rows, writes them in a trainer's format, and commits them."""

from dataclasses import replace

from clickmill.jobs.command import Invocation
from clickmill.jobs.destination import Destination
from clickmill.jobs.export.checks import check_holds_no_input, check_rows_fit_format
from clickmill.jobs.export.options import TRITON, ExportOptions
from clickmill.jobs.export.result import ExportResult
from clickmill.jobs.export.row_export import JOB_NAME, RowExport
from clickmill.jobs.export.splitting import UNSPLIT, choose_split
from clickmill.jobs.export.staging import stage_export
from clickmill.jobs.holdout.refit import Refit
from clickmill.jobs.holdout.segments import open_segments, with_segments
from clickmill.jobs.holdout.split import PreparedDayCounts
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.prepared_rows import find_prepared_rows
from clickmill.jobs.session import Session
from clickmill.workspace.layout import UNLABELLED_PARQUET


def execute(invocation: Invocation[ExportOptions]) -> ExportResult:
    """Writes the prepared rows, or a model for Triton, to the output folder."""
    with open_session(invocation) as session:
        if session.options.format == TRITON:
            from clickmill.jobs.export.triton import export_model

            return export_model(session)
        return _export_rows(session)


def _export_rows(session: Session[ExportOptions]) -> ExportResult:
    """Writes the rows, unless the output folder already holds exactly this export."""
    export = _plan_export(session)
    destination = export.destination
    key = export.cache_key()
    is_up_to_date = session.workspace.current_result(destination.result, key) is not None

    if not is_up_to_date:
        check_holds_no_input(session, destination.folder)
    destination.check_free(export.file_names)

    with session.job(JOB_NAME) as work_dir:
        if not is_up_to_date:
            staged_files = stage_export(session, work_dir, export, key)
            destination.commit(key, staged_files)
        destination.clear()
        export.refit.clear(JOB_NAME)

    if (session.layout.root / UNLABELLED_PARQUET).exists():
        session.progress.warn(f"The days in {UNLABELLED_PARQUET}/ are not exported.")
    return _result(export, reused=is_up_to_date, seconds=session.seconds[JOB_NAME])


def _plan_export(session: Session[ExportOptions]) -> RowExport:
    """Finds the prepared rows and splits them. It reads no rows and writes nothing."""
    settings = session.options.export_settings()
    destination = Destination(session.workspace, session.options.out, JOB_NAME)
    prepared = find_prepared_rows(session)
    segments = open_segments(session.layout.root, session.options.segments, prepared.fit.schema)
    exported = prepared
    if segments:
        fit = with_segments(prepared.fit, segments)
        columns = prepared.columns[:-1] if prepared.fit.segments else prepared.columns
        exported = replace(prepared, fit=fit, columns=[*columns, fit.columns[-1]])
    check_rows_fit_format(exported, settings)

    split = choose_split(prepared.table.rows_by_day, settings)
    day_counts = PreparedDayCounts(session.workspace, prepared)
    day_counts.refuse_copies(split.holdout)
    refit = Refit(session, prepared, day_counts, split.holdout, segments=segments)
    return RowExport(settings, destination, exported, prepared, split, day_counts, refit)


def _result(export: RowExport, *, reused: bool, seconds: float) -> ExportResult:
    folder = export.destination.folder
    return ExportResult(
        rows=export.table.rows,
        days=tuple(export.table.rows_by_day),
        format=export.settings.format,
        recipe=export.prepared.fit.recipe,
        folder=folder,
        files=tuple(folder / name for name in export.file_names),
        split=export.split.name,
        split_rows={name: rows for name, rows in export.split.sizes.items() if name != UNSPLIT},
        shuffle=export.settings.shuffle,
        seed=export.settings.seed,
        synthetic=export.table.synthetic,
        reused=reused,
        seconds=seconds,
    )
