"""Derives the space in which the rows are clustered from the settings and the prepared rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.counts.moments import FloatMoments
from clickmill.counts.runs import map_runs, merge_runs
from clickmill.errors import DataError, UsageError
from clickmill.jobs.cluster.options import FLAG, ClusterSettings
from clickmill.jobs.cluster.sample import read_cells, sample_indices
from clickmill.jobs.cluster.source import RowSource
from clickmill.jobs.cluster.vocabularies import CategoryIds
from clickmill.jobs.session import Session
from clickmill.transform.numbers import NumberEncoder
from clickmill.transform.segments.space import CategoryAxis, ClusterSpace, NumberAxis
from clickmill.transform.steps import Fill, Standardize
from clickmill.units import format_names

MAX_VALUES = 255
"""A category has a level of its own for this many of its commonest values."""
MIN_VARIANCE = 0.01
"""A category is scaled as if it varied at least this much, which bounds the weight of outliers."""


def build_space(session: Session, source: RowSource, settings: ClusterSettings) -> ClusterSpace:
    """Returns the space for the settings' columns. Categories take a look at a sample of rows."""
    dense = set(source.table.schema.dense)
    names = [name for name in settings.columns if name in dense]
    categories = [name for name in settings.columns if name not in dense]
    transform = source.transform
    if transform is None:
        if categories or settings.missing == FLAG:
            request = f"Clustering by {categories[0]}" if categories else "--missing flag"
            raise UsageError(
                f"{request} needs the raw values, and another tool prepared these rows.\n"
                "Prepare the raw logs in another --base-dir."
            )
        return ClusterSpace(numbers=[NumberAxis(name=name, rules=None) for name in names])
    numbers = [
        NumberAxis(name=name, rules=transform.rules.dense[name], learned=transform.dense[name])
        for name in names
    ]
    if settings.missing == FLAG and numbers:
        numbers = _with_flags(session, source, numbers)
    return ClusterSpace(numbers=numbers, categories=_category_axes(session, source, categories))


def missing_note(space: ClusterSpace) -> str:
    """Returns the sentences that say how the clustering treats missing cells."""
    treatments: dict[str, list[str]] = {}
    for axis in space.numbers:
        treatments.setdefault(_treatment(axis), []).append(axis.name)
    sentences = [
        f"A missing number{f' in {format_names(names)}' if len(treatments) > 1 else ''} {text}."
        for text, names in treatments.items()
    ]
    if space.categories:
        sentences.append("A missing category counts as a value of its own.")
    return " ".join(sentences)


def _treatment(axis: NumberAxis) -> str:
    if axis.present:
        return "is filled with its column's mean, and a flag marks it"
    steps = axis.rules.steps if axis.rules else ()
    for index, step in enumerate(steps):
        if isinstance(step, Fill):
            if index == 0:
                return f"counts as {step.value:g}, so the two cannot be told apart"
            if step.value == 0 and isinstance(steps[index - 1], Standardize):
                return "counts as its column's mean, with no flag to mark it"
            return f"counts as the normalized value {step.value:g}"
    if axis.rules and axis.rules.type == "category":
        return "counts as the id that the recipe gives it"
    return "counts as 0 in the prepared rows"


def _with_flags(session: Session, source: RowSource, axes: list[NumberAxis]) -> list[NumberAxis]:
    """Returns the axes standardized over their present cells, with a flag where any is missing."""
    if days := source.days_without_raw_numbers:
        raise DataError(
            f"--missing flag needs to know which cells of {format_names(days)} were missing. The "
            "prepared rows do not say, and the raw files are gone or have changed.\nPut the raw "
            "files back, or name their new location with `clickmill prepare INPUT`."
        )
    if source.count_files is None:
        raise DataError(
            "--missing flag needs the counts of the prepared days, which are damaged or now "
            "describe other rows.\nRun `clickmill prepare` first."
        )
    if ids := [axis.name for axis in axes if axis.rules and axis.rules.type == "category"]:
        raise UsageError(
            f"--missing flag takes means, and the recipe has turned {format_names(ids)} into "
            "ids.\nRun `clickmill prepare --recipe default` first."
        )
    runtime = session.runtime
    task_count = min(len(axes), runtime.capacity().slots)
    futures = [
        runtime.submit(
            _flagged_axes, tuple(axes[first::task_count]), source.count_files, source.table.rows
        )
        for first in range(task_count)
    ]
    by_name = {axis.name: axis for group in runtime.gather(futures) for axis in group}
    return [by_name[axis.name] for axis in axes]


def _flagged_axes(
    axes: Sequence[NumberAxis], count_files: Sequence[Path], row_count: int
) -> list[NumberAxis]:
    """Runs on a worker, and computes the exact moments of the present cells from their counts."""
    runs = map_runs(count_files, [axis.name for axis in axes])
    flagged = []
    for axis in axes:
        assert axis.rules
        encode = NumberEncoder(axis.rules, axis.learned)
        moments = FloatMoments()
        for counts in merge_runs(runs[axis.name]):
            moments.add(encode(counts.keys).astype(np.float32), counts.rows)
        flagged.append(
            NumberAxis(
                name=axis.name,
                rules=axis.rules,
                learned=axis.learned,
                present=(moments.mean() or 0.0, moments.std() or 1.0),
                has_flag=moments.rows < row_count,
            )
        )
    return flagged


def _category_axes(session: Session, source: RowSource, names: list[str]) -> list[CategoryAxis]:
    if not names:
        return []
    columns = [source.category_ids(name) for name in names]
    for ids in columns:
        if not ids.has_values or ids.missing_id is None:
            raise UsageError(
                f"--columns cannot take {ids.column}, because the recipe {ids.transform.recipe} "
                "does not give its values and its missing cells ids of their own.\nRun `clickmill "
                "prepare --recipe default` first."
            )
    indices = sample_indices(source.table)
    sample = read_cells(session, source.table, names, indices, np.int64)
    return [
        _category_axis(session, source, ids, cells)
        for ids, cells in zip(columns, sample.T, strict=True)
    ]


def _category_axis(
    session: Session, source: RowSource, ids: CategoryIds, sample: Array
) -> CategoryAxis:
    """Chooses the commonest values, and the weight at which the column has a variance of 1."""
    distinct, counts = np.unique(sample, return_counts=True)
    # Ties go to the lower id, which the default recipe gives to the value that is commoner overall.
    commonest = np.argsort(-counts, kind="stable")[: 2 * MAX_VALUES]
    values = ids.values_of(set(distinct[commonest].tolist()))
    # A level for such a value would put its older rows in another cluster than `assign` does.
    inexact = source.inexact_ids(ids.column, np.array(list(values), np.int64)).tolist()
    if names := [values.pop(id_) for id_ in inexact]:
        session.progress.info(
            f"{ids.column}: the clusters treat {format_names(names)} as rare, as some earlier days "
            "do. `clickmill prepare --refit` gives all days the same ids."
        )
    listed = [id_ for id_ in distinct[commonest].tolist() if id_ in values][:MAX_VALUES]
    shares = counts[np.isin(distinct, [*listed, ids.missing_id or 0])] / len(sample)
    # One-hot columns have a total variance of 1 - sum(p^2), to which rare values add little.
    variance = max(1 - float((shares**2).sum()), MIN_VARIANCE)
    weight = float(np.float32(variance**-0.5))
    return CategoryAxis(name=ids.column, values=[values[id_] for id_ in listed], weight=weight)
