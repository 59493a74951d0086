"""The tasks that convert rows for NVTabular and read its vocabularies."""

from dataclasses import replace
from pathlib import Path

from clickmill.jobs.prepare.engines.nvtabular import exchange
from clickmill.jobs.prepare.tasks import FittedColumn, column_task_result
from clickmill.jobs.tasks import begin_activity
from clickmill.schema import Schema
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.keys import KeyMapper
from clickmill.transform.vocabulary import build_vocabulary
from clickmill.workspace.journal import TaskResult


def write_raw_part(staged_path: Path, output_path: Path, schema: Schema) -> TaskResult:
    """Converts a staged part into a Parquet file that NVTabular can read."""
    begin_activity("convert")
    return TaskResult({output_path: exchange.write_raw_part(staged_path, output_path, schema)})


def import_vocabulary(categories_path: Path, fit: ColumnFit, row_count: int) -> TaskResult:
    """Writes a column's vocabulary from the values and the counts that Categorify found.

    The ids are assigned again, to break ties as the native engine does and to apply --max-vocab.
    """
    assert fit.categorical
    non_null_rows = row_count - fit.nulls
    kept_counts = []
    if non_null_rows:  # Categorify was not run on a column that has only nulls.
        kept_counts = list(exchange.read_categories(categories_path, fit.column))
    key_mapper = KeyMapper(fit.categorical, None, {})
    vocabulary = build_vocabulary(kept_counts, fit.nulls, key_mapper, fit.paths, fit.scratch)
    rows_below_min_count = non_null_rows - sum(int(counts.rows.sum()) for counts in kept_counts)
    vocabulary = replace(vocabulary, rare_rows=vocabulary.rare_rows + rows_below_min_count)
    return column_task_result(fit, FittedColumn(learned={}, vocabulary=vocabulary))
