"""Compares each day's shares of the clusters with those of the earlier days.

A clustering has the shares of the days that it was fitted on. Any other day is read from its raw
files once, and the result is cached.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import WorkspaceError
from clickmill.jobs.cluster.wording import percent, quoted
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session, Step
from clickmill.jobs.stats.document import Finding
from clickmill.jobs.stats.findings import psi_limit
from clickmill.jobs.stats.options import StatsSettings
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest, read_json
from clickmill.transform.segments.stored import SavedClustering, read_clustering
from clickmill.units import format_names
from clickmill.workspace.clusterings import clustering_files
from clickmill.workspace.layout import SEGMENT_DRIFT
from clickmill.workspace.store import StagedOutput, Workspace
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1
"""The format version of the file with the shares."""
USUAL_BINS = 11
"""`psi_limit` allows for the chance variation of this many bins."""
EMPTY_BIN_ROWS = 0.5
"""This is added to every bin, since the PSI of an empty one would be infinite."""


@dataclass(frozen=True)
class TrackedClustering:
    """A clustering whose shares are followed from day to day."""

    name: str
    saved: SavedClustering
    shares: dict[int, dict[str, float]]
    """The share of each day of the fit, for each cluster that has a profile."""

    def bins(self, sizes: Sequence[int], row_count: int) -> list[int]:
        """Returns the sizes of those clusters, and then the number of all other rows."""
        return [*sizes, row_count - sum(sizes)]

    def fitted_bins(self, day: DayState) -> list[int] | None:
        """Returns the bins of a day of the fit, or None for any other day."""
        rows = day.counted.rows
        for name, key in self.saved.day_keys.items():
            if key == day.counted.key:
                return self.bins([round(days[name] * rows) for days in self.shares.values()], rows)
        return None


def tracked_clusterings(session: Session, days: Sequence[DayState]) -> list[TrackedClustering]:
    """Returns the workspace's clusterings that can label its days, if there are days to compare."""
    workspace = session.workspace
    tracked = []
    for name, file in clustering_files(workspace.manifest).items() if len(days) > 1 else ():
        if not workspace.is_intact(file):
            continue
        with suppress(WorkspaceError):  # It cannot label raw rows.
            saved = read_clustering(workspace.root / file)
            saved.check_takes_raw_rows()
            if saved.day_keys and saved.suits(workspace.manifest.schema):
                profiles = read_json(saved.path)["profiles"]
                shares = {profile["cluster"]: profile["days"] for profile in profiles}
                tracked.append(TrackedClustering(name, saved, shares))
    return tracked


def check_segments(
    session: Session,
    work_dir: WorkDirectory,
    clusterings: Sequence[TrackedClustering],
    days: Sequence[DayState],
    limits: StatsSettings,
) -> tuple[StagedOutput, list[Finding]]:
    """Returns the staged file with the shares, and a finding for each day that drifts."""
    counted = _count_other_days(session, work_dir, clusterings, days)
    drift: dict[str, Any] = {}
    findings: list[Finding] = []
    for clustering in clusterings:
        bins = {
            day.day.name: clustering.fitted_bins(day) or counted.get(_cache_key(clustering, day))
            for day in days
        }
        if unknown := [name for name, sizes in bins.items() if sizes is None]:
            session.progress.warn(
                f"The drift check of the clusters {clustering.name} leaves out "
                f"{format_names(unknown)}, whose raw files are gone."
            )
        known = {name: np.array(sizes) for name, sizes in bins.items() if sizes and sum(sizes)}
        drift[clustering.name] = {"clusters": list(clustering.shares), "days": {}}
        for day, entry, finding in _compare_days(clustering, known, limits):
            drift[clustering.name]["days"][day] = entry
            findings += [finding] if finding else []
    document = {"format": FORMAT, "drift": drift, "sizes": counted}
    new_files = work_dir.stage_document(SEGMENT_DRIFT, document)
    return StagedOutput(digest(document), new_files=new_files), findings


def stored_field(workspace: Workspace, name: str) -> dict[str, Any]:
    """Returns "drift" or "sizes" from the committed file, or nothing if that is not intact."""
    if not workspace.is_intact(SEGMENT_DRIFT):
        return {}
    return dict(read_json(workspace.root / SEGMENT_DRIFT)[name])


def _compare_days(
    clustering: TrackedClustering, bins_by_day: dict[str, Array], limits: StatsSettings
) -> Iterator[tuple[str, dict[str, Any], Finding | None]]:
    earlier = np.zeros(len(clustering.shares) + 1, np.int64)
    for day, bins in bins_by_day.items():
        shares = bins / bins.sum()
        psi = finding = None
        if earlier.any():
            is_used = bins + earlier > 0
            new, old = (each[is_used] + EMPTY_BIN_ROWS for each in (bins, earlier))
            new, old = new / new.sum(), old / old.sum()
            psi = float(((new - old) * np.log(new / old)).sum())
            # More bins vary more by chance, as fewer rows would.
            scale = max(1, len(new) / USUAL_BINS)
            limit = psi_limit(bins.sum() / scale, earlier.sum() / scale, limits)
            if psi > limit:
                finding = _finding(clustering, day, shares, earlier / earlier.sum(), psi, limit)
        yield day, {"shares": shares[:-1].tolist(), "psi": psi}, finding
        earlier += bins


def _finding(
    clustering: TrackedClustering, day: str, new: Array, old: Array, psi: float, limit: float
) -> Finding:
    index = int(np.abs(new - old).argmax())
    subject = "The share of the noise and of small clusters"
    if index < len(clustering.shares):
        cluster = list(clustering.shares)[index]
        name = clustering.saved.names.get(cluster)
        subject = f"The share of cluster {cluster}" + (f", {quoted(name)}," if name else "")
    text = (
        f"{day}: drift from the earlier days in the segments of {clustering.name}. {subject} went "
        f"from {percent(old[index])} to {percent(new[index])}. The population stability index "
        f"(PSI) is {psi:.2f}, and has the limit {limit:.2f}."
    )
    return Finding(kind="segments", day=day, columns=[], text=text)


def _cache_key(clustering: TrackedClustering, day: DayState) -> str:
    return digest(clustering.saved.key, list(clustering.shares), day.counted.key)


def _count_other_days(
    session: Session,
    work_dir: WorkDirectory,
    clusterings: Sequence[TrackedClustering],
    days: Sequence[DayState],
) -> dict[str, list[int]]:
    """Returns the bins of the days that the clusterings were not fitted on, by cache key."""
    from clickmill.jobs.assign.tasks import count_clusters

    stored = stored_field(session.workspace, "sizes")
    counted: dict[str, list[int]] = {}
    steps: list[Step] = []
    pending: list[tuple[DayState, list[TrackedClustering], slice]] = []
    for day in days:
        others = {_cache_key(each, day): each for each in clusterings if not each.fitted_bins(day)}
        counted |= {key: stored[key] for key in others if key in stored}
        others = {key: clustering for key, clustering in others.items() if key not in stored}
        if others and day.day.available:
            pending.append(
                (day, [*others.values()], slice(len(steps), len(steps) + len(day.splits)))
            )
            saved = tuple(clustering.saved for clustering in others.values())
            for index, split in enumerate(day.splits):
                call = partial(count_clusters, saved, day.counted.reading, split)
                key = digest(list(others), day.day.name, day.parts_key, index)
                steps.append(Step(key, Task(call, split.expected_rows), split.file.reading_order))

    results = session.perform(work_dir.journal, "assign", steps) if steps else []
    for day, day_clusterings, span in pending:
        for index, clustering in enumerate(day_clusterings):
            sizes = np.sum([result.details[index] for result in results[span]], axis=0)
            bins = clustering.bins(sizes[list(clustering.shares)].tolist(), int(sizes.sum()))
            counted[_cache_key(clustering, day)] = bins
    return counted
