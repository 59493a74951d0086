"""Finds the categorical values that are more frequent in a cluster than in the rows as a whole."""

from pathlib import Path

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.jobs.cluster.profile_sample import COMMON_IDS, Sample, submit_id_counts
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable
from clickmill.sources.parquet.files import open_parquet
from clickmill.transform.metadata import TransformMetadata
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
    if not transform.schema.scalar_categorical:
        return {}
    futures = submit_id_counts(session, table, sample, clusters)
    # The vocabularies are read while the workers count.
    folder = session.layout.root / TRANSFORM
    values_by_column = {
        column: _common_values(folder, transform, column)
        for column in transform.schema.scalar_categorical
    }
    id_counts = np.asarray(sum(session.runtime.gather(futures)))
    is_known = np.zeros(id_counts.shape[1:], np.bool_)
    for index, values in enumerate(values_by_column.values()):
        is_known[index, list(values)] = True
    overall_shares = id_counts.sum(axis=0) / len(sample.labels)
    return {
        cluster: _over_represented(id_counts[index], overall_shares, is_known, values_by_column)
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
        with open_parquet(folder / transform.vocabulary_files(column).table) as file:
            batches = file.iter_batches(COMMON_IDS, columns=["value"], use_threads=False)
            first_batch = next(batches, None)
        if first_batch is not None:
            values.update(enumerate(first_batch[0].to_pylist(), rules.first_value_id))
    return {id_: value for id_, value in values.items() if id_ < COMMON_IDS}


def _over_represented(
    id_counts: Array,
    overall_shares: Array,
    is_known: Array,
    values_by_column: dict[str, ValuesById],
) -> list[TypicalValue]:
    """Returns the values whose share in one cluster most exceeds their overall share.

    The arrays are indexed by column and id. Each column contributes at most one value.
    """
    size = max(int(id_counts[:1].sum()), 1)  # Any one column counts each row once.
    shares = id_counts / size
    gains = shares - overall_shares
    is_significant = gains > MIN_Z * np.sqrt(overall_shares * (1 - overall_shares) / size)
    gains = np.where(is_significant & is_known, gains, 0)
    best_gains = gains.max(axis=1, initial=0)
    columns = list(values_by_column)
    typical_values = []
    for index in np.argsort(-best_gains, kind="stable")[:MAX_TYPICAL_VALUES].tolist():
        if best_gains[index] > 0:
            best_id = int(gains[index].argmax())
            typical_value = TypicalValue(
                column=columns[index],
                value=values_by_column[columns[index]][best_id],
                share=float(shares[index, best_id]),
                lift=float(shares[index, best_id] / overall_shares[index, best_id]),
            )
            typical_values.append(typical_value)
    return typical_values
