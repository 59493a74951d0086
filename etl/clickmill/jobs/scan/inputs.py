"""Resolves a command's inputs to the workspace's days.

Days come from three sources: the workspace remembers those of earlier commands, crit_orig/ is
always searched, and the command may name more.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePosixPath

from clickmill.errors import DataError
from clickmill.jobs.options import ReadOptions
from clickmill.jobs.scan.matching import (
    adopt_if_same,
    follow_renames,
    may_be_same_without_checksum,
)
from clickmill.jobs.scan.retired import retire_days, without_retired
from clickmill.jobs.session import Session
from clickmill.sources.archives import ArchiveMember, read_members
from clickmill.sources.discovery.day import Day, check_no_file_twice, merge_days, name_clash_error
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.discovery.known_names import KnownDayNames, assign_day_as_in_v2
from clickmill.sources.discovery.names import sort_day_names
from clickmill.sources.file_format import RawFile
from clickmill.storage.files import stat_times
from clickmill.storage.remote.urls import Location, parse_location
from clickmill.units import format_names
from clickmill.workspace.layout import OUTPUTS, RAW
from clickmill.workspace.manifest import ArchiveListing, CountedDay, RequestedDay, schema_key
from clickmill.workspace.store import Workspace

CountedByName = Mapping[str, Sequence[CountedDay]]
"""The manifest's records of counted days by day name, each list with the newest first."""


def resolve_inputs(
    session: Session, inputs: Sequence[str], *, drop: str | None = None, keep_last: int = 0
) -> list[Day]:
    """Returns the days that the command works on, in order, and remembers them in the manifest.

    The inputs are added to the remembered days, or take their place with --replace. Days are then
    retired as `retire_days` describes.
    """
    workspace = session.workspace
    request = workspace.manifest.request
    day_finder = make_day_finder(session)
    replace_days = session.options.select(ReadOptions).replace
    # With --replace, the earlier days are not searched again, so that they cannot cause an error.
    days = _load_days(workspace) if replace_days else remembered_days(session)
    missing_days = [day for day in days.values() if not day.available]
    input_days = day_finder.find(inputs, missing_days)
    raw_folder_days = day_finder.days_in(session.layout.root / RAW)
    if replace_days:
        days = input_days or raw_folder_days
        request.dropped = [
            name
            for name, day in raw_folder_days.items()
            if name not in days or not merge_days(days[name], day)
        ]
    else:
        added_days = without_retired(workspace.manifest, input_days, inputs)
        if passed_over := [name for name in input_days if name not in added_days]:
            session.progress.info(
                f"Passing over what is retired: {format_names(passed_over)}. To add such a day "
                "again, name its own file as INPUT."
            )
        _add_days(workspace, days, without_retired(workspace.manifest, raw_folder_days), added_days)
        follow_renames(session, days)
    ordered = {name: days[name] for name in retire_days(session, days, drop, keep_last)}
    days = {name: day for name, day in days.items() if name in ordered}
    check_no_file_twice(days.values())
    request.days = {name: _as_requested_day(day, workspace) for name, day in days.items()}
    return list(ordered.values())


def available_files(session: Session, inputs: Sequence[str]) -> list[RawFile]:
    """Returns the existing files of the days that `resolve_inputs` will find."""
    finder = replace(make_day_finder(session), log=lambda _: None)
    known_days = _load_days(session.workspace)
    days = finder.find(inputs, [day for day in known_days.values() if not day.available])
    if not (days and session.options.select(ReadOptions).replace):
        found_days = finder.days_in(session.layout.root / RAW) | days
        days = known_days | without_retired(session.workspace.manifest, found_days, inputs)
    available = [days[name] for name in sort_day_names(days) if days[name].available]
    return [file for day in available for file in day.raw_files]


def remembered_days(session: Session) -> dict[str, Day]:
    """Returns the days of earlier commands by name, with any part files that were added since."""
    day_finder = make_day_finder(session)
    days_in_folder = cache(day_finder.part_file_days_in)  # Many days can share a folder or archive.

    @cache
    def days_in_archive(archive: Location) -> dict[str, Day]:
        members = day_finder.list_members(archive) or ()
        return {day.name: day for day in day_finder.days_of_archive(archive, members)}

    days = _load_days(session.workspace)
    for name, day in days.items():
        if day.whole_folder and day.location.is_dir():
            current = days_in_folder(day.location).get(name)
            if current and (merged := merge_days(day, current)):
                days[name] = merged
        elif day.members and day.available:  # The archive may have been rewritten.
            days[name] = days_in_archive(day.location).get(name, day)
    return days


def make_day_finder(session: Session) -> DayFinder:
    """Returns a `DayFinder` that skips the workspace's results and keeps its days' names."""
    workspace = session.workspace
    output_paths = [session.layout.root / name for name in OUTPUTS]
    known_names = KnownDayNames(_load_days(workspace).values())
    log_once = cache(session.progress.info)  # crit_orig/ may be searched twice, and be an input.
    list_members = partial(_list_members, workspace)
    return DayFinder(workspace.manifest.schema, output_paths, list_members, known_names, log_once)


def counted_by_name(workspace: Workspace) -> CountedByName:
    """Returns the workspace's records of counted days by day name, the newest first."""
    by_name = defaultdict(list)
    for counted in reversed(workspace.manifest.counted):
        by_name[counted.name].append(counted)
    return by_name


def find_counted(day: Day, counted_days: CountedByName, workspace: Workspace) -> CountedDay | None:
    """Returns the newest counts that were made from the day's files, or None if there are none.

    Files are compared by their fingerprints, or by their paths alone if some of them are gone.
    """
    stored_paths = [workspace.layout.stored_path(path) for path in day.files]
    is_available = day.available
    for counted in counted_days.get(day.name, ()):
        if is_available:
            is_match = adopt_if_same(counted, day, workspace)
        else:
            has_schema = counted.schema == schema_key(workspace.manifest.schema)
            is_match = has_schema and list(counted.sources) == stored_paths
        if is_match:
            return counted
    return None


def _add_days(
    workspace: Workspace,
    days: dict[str, Day],
    raw_folder_days: Mapping[str, Day],
    input_days: Mapping[str, Day],
) -> None:
    """Adds the days in crit_orig/, and then those of the inputs, to the remembered `days`."""
    counted_days = counted_by_name(workspace)
    dropped_names = set(workspace.manifest.request.dropped)
    for day in raw_folder_days.values():
        if not _was_dropped(day, dropped_names):
            days[day.name] = _reconcile(days.get(day.name), day, counted_days, workspace)
    for day in input_days.values():
        known = days.get(day.name)
        reconciled = _reconcile(known, day, counted_days, workspace)
        # By naming a folder again, the user accepts that some of its files are gone.
        has_shrunk = known is not None and day.whole_folder and not reconciled.available
        days[day.name] = day if has_shrunk else reconciled


def _reconcile(
    known: Day | None, new: Day, counted_days: CountedByName, workspace: Workspace
) -> Day:
    """Returns the day that results when new files are found under the name of a known day.

    Raises a DataError if they are different days, and the known one would be lost.
    """
    if known is None:
        return new
    if merged := merge_days(known, new):
        return merged if merged.available or merged.location == new.location else new
    counted = find_counted(known, counted_days, workspace)
    if counted and find_counted(new, counted_days, workspace) is counted:
        return new  # These are the same files, moved or copied.
    if str(known) == str(new):  # A URL is remembered without its secrets.
        return new
    if known.available:
        raise name_clash_error(known, new, "Rename one, or name the days to keep with --replace.")
    is_in_other_folder = known.location.parent != new.location.parent
    if counted and is_in_other_folder and not may_be_same_without_checksum(counted, new):
        raise DataError(
            f'{new} would be the day "{new.name}", which came from {known}. That is gone, so '
            "its results could not be made again.\nRename the new one to add it, or name the days "
            "to keep with --replace."
        )
    return new


def _was_dropped(day: Day, dropped_names: set[str]) -> bool:
    """Returns whether an earlier --replace left out this day of crit_orig/."""
    if not dropped_names:
        return False
    if day.name in dropped_names:
        return True
    # A manifest of version 2 may have dropped the day's files under other names.
    paths = [PurePosixPath(member.name) for member in day.members] or day.files
    return all(assign_day_as_in_v2(path).name in dropped_names for path in paths)


def _load_days(workspace: Workspace) -> dict[str, Day]:
    """Returns the days exactly as the manifest remembers them, without looking at their files."""
    days = {}
    for name, requested in workspace.manifest.request.days.items():
        files = tuple(parse_location(file, workspace.root) for file in requested.files)
        folder = None
        if requested.folder:
            folder = parse_location(requested.folder, workspace.root)
        elif not requested.members:  # A manifest of version 2 does not record the folder.
            folder = assign_day_as_in_v2(files[0]).folder
        days[name] = Day(name, files, requested.whole_folder, requested.members, folder)
    return days


def _as_requested_day(day: Day, workspace: Workspace) -> RequestedDay:
    stored_path = workspace.layout.stored_path
    folder = None
    if day.folder:
        folder = "." if day.folder == workspace.root else stored_path(day.folder)
    return RequestedDay(tuple(map(stored_path, day.files)), day.whole_folder, day.members, folder)


def _list_members(workspace: Workspace, path: Location) -> Sequence[ArchiveMember] | None:
    """Returns the members of an archive, or None if the file is not an archive.

    Listing a compressed tar reads all of it, so the manifest caches each listing.
    """
    listings = workspace.manifest.listings
    name = workspace.layout.stored_path(path)
    status = path.stat()
    size_and_times = (status.st_size, *stat_times(status))
    listing = listings.get(name)
    if listing is None or listing.of != size_and_times or _lacks_offsets(listing.members):
        members = read_members(path)
        if members is None:
            return None
        listings[name] = ArchiveListing(size_and_times, members)
    return listings[name].members


def _lacks_offsets(members: Sequence[ArchiveMember]) -> bool:
    """Returns whether a tar's listing is from a manifest of version 2, which has no offsets."""
    return len(members) > 1 and members[-1].layers[-1] == "tar" and not members[-1].offset
