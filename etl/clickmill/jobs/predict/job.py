"""`predict` scores files with a model. It only reads the workspace, which remembers no input."""

import time
from pathlib import Path

from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.predict.options import PredictOptions
from clickmill.jobs.predict.result import PredictResult
from clickmill.jobs.predict.steps import plan_steps, refuse_lost_columns
from clickmill.jobs.predict.tasks import SCORE_FIELD
from clickmill.jobs.row_output import chunks
from clickmill.jobs.row_output.files import OutputFile
from clickmill.jobs.row_output.kept_columns import in_given_order, kept_steps, sort_kept_columns
from clickmill.models.hard_links import replace_hard_links
from clickmill.models.scoring import require_scoring_library
from clickmill.models.versions import find_model
from clickmill.workspace.layout import MODELS

MODEL_KEY = b"clickmill.model"
"""The key in the output's Parquet metadata whose value identifies the model."""


def execute(invocation: Invocation[PredictOptions]) -> PredictResult:
    """Scores the rows of the inputs, and writes the scores to one file."""
    with open_session(invocation) as session:
        require_scoring_library()
        started_at = time.monotonic()
        models_folder = session.layout.root / MODELS
        options = session.options
        model = find_model(models_folder, options.model).check()
        schema = model.transform_metadata.schema
        days = chunks.find_days(session, invocation.inputs, schema)
        own_columns, other_columns = sort_kept_columns(schema, options.keep)
        refuse_lost_columns(days, schema, [*own_columns, *other_columns])
        output = OutputFile(
            path=Path(options.out),
            columns=[*schema.ids, *in_given_order(options.keep, own_columns + other_columns)],
            result=SCORE_FIELD,
            key=MODEL_KEY,
            identity=model.identity,
        )
        output.check(session.workspace, days, model.folder)
        replace_hard_links(models_folder, session.progress.warn)

        folder = chunks.chunk_folder_for(output.path)
        settings = chunks.read_settings(options.bad_rows, options.pad_short_rows)
        with chunks.chunk_journal(session, folder) as journal:
            session.runtime.shared_folders = [folder, model.folder]
            steps = plan_steps(session, model, days, settings, tuple(own_columns), folder)
            other_steps = list(kept_steps(days, other_columns, folder))
            session.runtime.capacity(chunks.PART_ROWS)
            results = session.perform(journal, "predict", steps)
            other_results = session.perform(journal, "keep", other_steps)
            output.join_chunks(chunks.chunk_paths(results), chunks.chunk_paths(other_results))

        totals = chunks.count_rows(results)
        output.warn_of_nulls(totals.rejected, session.progress.warn)
        return PredictResult(
            rows=totals.rows,
            days=tuple(day.name for day in days),
            rejected_rows=totals.rejected,
            model=model.folder,
            path=output.path,
            synthetic_model=model.metadata.synthetic,
            reused=False,
            seconds=time.monotonic() - started_at,
        )
