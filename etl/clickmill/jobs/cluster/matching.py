"""Gives the clusters of a new fit the ids and the names of the earlier clusters that they match."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import WorkspaceError
from clickmill.jobs.cluster.sample import Sample, label_on_workers, read_rows
from clickmill.jobs.cluster.source import RowSource
from clickmill.jobs.cluster.space_reader import SpaceReader
from clickmill.jobs.session import Session
from clickmill.transform.segments.model import NOISE, SegmentModel
from clickmill.transform.segments.space import ClusterSpace
from clickmill.transform.segments.stored import SavedClustering, read_clustering
from clickmill.units import format_names


@dataclass(frozen=True)
class Numbering:
    """The ids and the names of a new fit's clusters."""

    ids: Array
    """The id of each cluster, in the order of the fit. It is a permutation."""
    names: dict[int, str] = field(default_factory=dict)
    """The names by id."""

    def renumber(self, labels: Array) -> Array:
        """Returns the ids of the fit's labels. Noise stays noise."""
        return np.append(self.ids, NOISE).astype(np.int32)[labels]


def number_clusters(
    session: Session,
    source: RowSource,
    space: ClusterSpace,
    sample: Sample,
    cluster_count: int,
    path: Path,
) -> Numbering:
    """Matches the sample's clusters with those of the clustering at `path`, if there is one."""
    try:
        earlier = read_clustering(path)
        earlier.check_files()
    except WorkspaceError as error:
        if path.exists():
            session.progress.warn(
                "The new clusters do not keep the ids or the names of the earlier ones: "
                + str(error).splitlines()[0]
            )
        return Numbering(np.arange(cluster_count))
    numbering = Numbering(np.arange(cluster_count))
    earlier_space = earlier.model.space
    rows = (
        sample.rows if earlier_space == space else _read_in(session, source, earlier.model, sample)
    )
    if rows is not None:
        earlier_labels = label_on_workers(session, rows, partial(_label_rows, earlier))
        numbering = match_labels(earlier_labels, sample.labels, cluster_count, earlier.names)
    if lost := [
        repr(name) for name in earlier.names.values() if name not in numbering.names.values()
    ]:
        session.progress.warn(
            f"No new cluster matches the earlier {format_names(lost)}, so no cluster has that name."
        )
    return numbering


def match_labels(
    earlier: Array, labels: Array, cluster_count: int, earlier_names: dict[int, str]
) -> Numbering:
    """Numbers the clusters so that many rows keep their ids, which must stay below the count.

    Pairs of clusters are taken in the order of their common rows. A name passes on only if those
    are more than half of both clusters, since it would otherwise describe other rows.
    """
    in_both = (earlier != NOISE) & (labels != NOISE)
    pairs = earlier[in_both].astype(np.int64) * cluster_count + labels[in_both]
    pairs, overlaps = np.unique(pairs, return_counts=True)
    earlier_sizes, sizes = np.bincount(earlier - NOISE)[1:], np.bincount(labels - NOISE)[1:]
    ids = np.full(cluster_count, NOISE)
    is_taken = np.zeros(cluster_count, np.bool_)
    names = {}
    for index in np.argsort(-overlaps, kind="stable").tolist():
        old, new = divmod(int(pairs[index]), cluster_count)
        if old in earlier_names and 2 * overlaps[index] > max(earlier_sizes[old], sizes[new]):
            names[new] = earlier_names[old]
        if ids[new] == NOISE and old < cluster_count and not is_taken[old]:
            ids[new], is_taken[old] = old, True
    ids[ids == NOISE] = np.flatnonzero(~is_taken)
    return Numbering(ids, {int(ids[new]): name for new, name in names.items()})


def _read_in(
    session: Session, source: RowSource, model: SegmentModel, sample: Sample
) -> Array | None:
    """Returns the sampled rows in an earlier space, or None if the rows lack what it needs."""
    space = model.space
    is_external = any(axis.rules is None for axis in space.numbers)
    if is_external != source.table.is_external or not model.fits(source.table.schema):
        return None
    reader = SpaceReader.of(space, source)
    if any(decode.rules.type == "category" for decode in reader.decoders.values()):
        return None
    if reader.decoders and source.days_without_raw_numbers:
        return None
    return read_rows(session, source.table, reader, sample.indices)


def _label_rows(clustering: SavedClustering, rows: Array) -> Array:
    return clustering.labeller().label(rows)
