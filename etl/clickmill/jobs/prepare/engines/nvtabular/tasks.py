"""The tasks that convert rows for NVTabular and read its vocabularies."""

from dataclasses import replace
from pathlib import Path

from clickmill.jobs.prepare.engines.nvtabular import exchange
from clickmill.jobs.prepare.tasks import fit_result
from clickmill.jobs.tasks import begin_activity
from clickmill.schema import Schema
from clickmill.transform.fitting import ColumnFit
from clickmill.transform.keys import KeyMapper
from clickmill.transform.vocabulary import build_vocabulary
from clickmill.workspace.journal import TaskResult


def renumber(categories: Path, fit: ColumnFit, rows: int) -> TaskResult:
    """NVTabular's values and counts, with our order of ties and our cap."""
    assert fit.categorical
    ranges = list(exchange.read_categories(categories, fit.column)) if fit.nulls < rows else []
    key_mapper = KeyMapper(fit.categorical, None, {})
    built = build_vocabulary(ranges, fit.nulls, key_mapper, fit.paths, fit.scratch)
    below_threshold = rows - fit.nulls - sum(int(counts.rows.sum()) for counts in ranges)
    return fit_result(fit, {}, replace(built, rare_rows=built.rare_rows + below_threshold))


def write_raw_part(staged: Path, path: Path, schema: Schema) -> TaskResult:
    begin_activity("convert")
    return TaskResult({path: exchange.write_raw_part(staged, path, schema)})
