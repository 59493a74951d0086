"""Finds the categorical values that are more frequent in a cluster than in the rows as a whole."""

from pathlib import Path

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.jobs.cluster.profile_sample import COMMON_IDS, Sample, count_sampled_ids
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable
from clickmill.sources.parquet.files import open_parquet
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.vocabulary import vocabulary_files
from clickmill.workspace.layout import TRANSFORM

MAX_TYPICAL_VALUES = 5
"""A profile lists at most this many values, each from another column."""
MIN_Z = 4
"""A value must be over-represented by more than this many standard errors."""

ValuesById = dict[int, str | None]
"""The raw value that each id of a column stands for. None stands for a missing cell."""


class TypicalValue(msgspec.Struct, frozen=True, kw_only=True):
    """A value that is over-represented in a cluster. The field names are keys in the JSON."""

    column: str
    value: str | None
    """The raw value, or None for a missing cell."""
    share: float
    """The fraction of the cluster's sampled rows that have the value."""
    lift: float
    """That fraction divided by the same fraction of all sampled rows."""


def find_typical_values(
    session: Session,
    table: ParquetTable,
    transform: TransformMetadata,
    sample: Sample,
    clusters: Array,
) -> dict[int, list[TypicalValue]]:
    """Returns the over-represented values of each of these clusters, which must be ascending."""
    id_counts = count_sampled_ids(session, table, sample, clusters)
    folder = session.layout.root / TRANSFORM
    values_by_column = {
        column: _common_values(folder, transform, column) for column in transform.schema.categorical
    }
    overall_shares = id_counts.sum(axis=0) / len(sample.labels)
    return {
        cluster: _over_represented(id_counts[index], overall_shares, values_by_column)
        for index, cluster in enumerate(clusters.tolist())
    }


def _common_values(folder: Path, transform: TransformMetadata, column: str) -> ValuesById:
    """Returns the values behind a column's ids below COMMON_IDS, as far as they are known.

    The id for rare values is left out, because what counts as rare changes with the vocabulary.
    """
    rules = transform.rules.categorical[column]
    values: ValuesById = {}
    if isinstance(rules.missing, int) and (rules.has_vocabulary or rules.modulus):
        values[rules.missing] = None
    if rules.has_vocabulary and not rules.modulus:
        with open_parquet(folder / vocabulary_files(column)[0]) as file:
            batches = file.iter_batches(COMMON_IDS, columns=["value"], use_threads=False)
            first_batch = next(batches, None)
        if first_batch is not None:
            values.update(enumerate(first_batch[0].to_pylist(), rules.first_value_id))
    return {id_: value for id_, value in values.items() if id_ < COMMON_IDS}


def _over_represented(
    id_counts: Array, overall_shares: Array, values_by_column: dict[str, ValuesById]
) -> list[TypicalValue]:
    """Returns the values whose share in one cluster most exceeds their overall share.

    Both arrays are indexed by column and id. Each column contributes at most one value.
    """
    size = max(int(id_counts[:1].sum()), 1)  # Any one column counts each row once.
    shares = id_counts / size
    gains = shares - overall_shares
    is_significant = gains > MIN_Z * np.sqrt(overall_shares * (1 - overall_shares) / size)
    candidates = []
    for index, (column, values) in enumerate(values_by_column.items()):
        significant_ids = [id_ for id_ in values if is_significant[index, id_]]
        if not significant_ids:
            continue
        best_id = significant_ids[int(gains[index, significant_ids].argmax())]
        typical_value = TypicalValue(
            column=column,
            value=values[best_id],
            share=float(shares[index, best_id]),
            lift=float(shares[index, best_id] / overall_shares[index, best_id]),
        )
        candidates.append((gains[index, best_id], typical_value))
    candidates.sort(key=lambda candidate: -candidate[0])
    return [typical_value for _, typical_value in candidates[:MAX_TYPICAL_VALUES]]
