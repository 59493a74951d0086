"""Recognises the raw files of a counted day after they were moved, renamed or decompressed.

A day that is recognised keeps its counts, and does not have to be read again.
"""

from collections import defaultdict

from clickmill.jobs.session import Session
from clickmill.sources.discovery.day import Day
from clickmill.storage.files import NO_CHECKSUM, FileFingerprint, find_intact_files
from clickmill.workspace.manifest import CountedDay, schema_key
from clickmill.workspace.store import Workspace


def adopt_if_same(counted: CountedDay, day: Day, workspace: Workspace) -> bool:
    """Returns whether the day's files are the counted ones, or decompressed copies of them.

    If they are, it records their current paths and times in `counted.sources`.
    """
    schema = workspace.manifest.schema
    if (counted.schema, counted.partitions) != (schema_key(schema), day.partitions_key(schema)):
        return False
    candidates = [list(counted.sources.values())]
    if not day.members:
        candidates.append(counted.contents)
    for fingerprints in candidates:
        if len(fingerprints) != len(day.files):
            continue
        intact = find_intact_files(dict(zip(day.files, fingerprints, strict=True)))
        if len(intact) == len(fingerprints):
            stored_path = workspace.layout.stored_path
            counted.sources = {stored_path(path): intact[path] for path in day.files}
            return True
    return False


def may_be_same_without_checksum(counted: CountedDay, day: Day) -> bool:
    """Returns whether the counted files have no checksums, and the day's files have their sizes.

    Archives and remote Parquet files have no checksum, so they are read again at a new path.
    """
    fingerprints = [FileFingerprint(path.stat().st_size, NO_CHECKSUM) for path in day.files]
    if len(fingerprints) != len(counted.sources):
        return False
    return all(map(FileFingerprint.same_content, fingerprints, counted.sources.values()))


def follow_renames(session: Session, days: dict[str, Day]) -> None:
    """Removes the old name of each renamed day from `days`, and moves its counts to the new name.

    Otherwise the day's rows would count under both names.
    """
    workspace = session.workspace
    all_counted = workspace.manifest.counted
    missing = [
        counted
        for counted in all_counted
        if counted.name in days and not days[counted.name].available
    ]
    if not missing:
        return
    counted_names = {counted.name for counted in all_counted}
    new_days_by_sizes: dict[tuple[int, ...], list[Day]] = defaultdict(list)
    for day in days.values():
        if day.name not in counted_names and day.available:
            new_days_by_sizes[tuple(path.stat().st_size for path in day.files)].append(day)
    for counted in missing:
        if counted.name not in days:  # Another record of the same day has been matched.
            continue
        renamed = _take_renamed_day(counted, days[counted.name], new_days_by_sizes, workspace)
        if renamed:
            session.progress.info(f"{counted.name} was renamed, and is now {renamed.name}.")
            del days[counted.name]
            counted.name = renamed.name


def _take_renamed_day(
    counted: CountedDay,
    old_day: Day,
    new_days_by_sizes: dict[tuple[int, ...], list[Day]],
    workspace: Workspace,
) -> Day | None:
    """Removes and returns the new day that has the counted files, if there is one."""
    stored_sizes = tuple(fingerprint.size for fingerprint in counted.sources.values())
    decompressed_sizes = tuple(fingerprint.size for fingerprint in counted.contents)
    for sizes in stored_sizes, decompressed_sizes:
        candidates = new_days_by_sizes.get(sizes, [])
        for day in candidates:
            if adopt_if_same(counted, day, workspace) or _is_same_archive(counted, old_day, day):
                candidates.remove(day)
                return day
    return None


def _is_same_archive(counted: CountedDay, old_day: Day, new_day: Day) -> bool:
    """Compares two archives by what a rename keeps: the members and the modification time."""
    if not new_day.members or new_day.members != old_day.members:
        return False
    modified = new_day.location.stat().st_mtime_ns
    return all(
        fingerprint.times and fingerprint.times[0] == modified
        for fingerprint in counted.sources.values()
    )
