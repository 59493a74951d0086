"""Works out a workspace's days: those that it remembers, and those that are named now."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import PurePosixPath

from clickmill.errors import DataError
from clickmill.jobs.options import ReadOptions
from clickmill.jobs.session import Session
from clickmill.sources.archives import ArchiveMember, read_members
from clickmill.sources.discovery.day import Day, check_no_file_twice, merge_days, name_clash_error
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.discovery.known_names import KnownDayNames, assign_day_as_in_v2
from clickmill.sources.discovery.names import sort_day_names
from clickmill.storage.files import NO_CHECKSUM, FileFingerprint, find_intact_files, stat_times
from clickmill.storage.remote.urls import Location, parse_location
from clickmill.workspace.layout import OUTPUTS, RAW
from clickmill.workspace.manifest import CountedDay, Listing, NamedDay
from clickmill.workspace.store import Workspace

CountedByName = Mapping[str, Sequence[CountedDay]]


def finder(session: Session) -> DayFinder:
    outputs = [session.layout.root / name for name in OUTPUTS]
    kept_names = KnownDayNames(_remembered_days(session.workspace).values())
    say = cache(session.progress.info)  # crit_orig/ may be searched twice, and be an input too.
    return DayFinder(
        session.workspace.manifest.schema,
        outputs,
        partial(_members_of, session.workspace),
        kept_names,
        say,
    )


def named_days(session: Session) -> dict[str, Day]:
    """The days of earlier commands, with the parts that have arrived since."""
    search = finder(session)
    parts_in = cache(search.part_file_days_in)  # Many days can share one folder or archive.

    @cache
    def days_inside(archive: Location) -> dict[str, Day]:
        days = search.days_of_archive(archive, search.list_members(archive) or ())
        return {day.name: day for day in days}

    days = _remembered_days(session.workspace)
    for name, day in days.items():
        if day.whole_folder and day.location.is_dir():
            found = parts_in(day.location).get(name)
            days[name] = (found and merge_days(day, found)) or day
        elif day.members and day.available:  # The archive may have been packed anew.
            days[name] = days_inside(day.location).get(name, day)
    return days


def workspace_days(session: Session, inputs: Sequence[str]) -> list[Day]:
    """The days in force, which the workspace then remembers."""
    workspace, search = session.workspace, finder(session)
    request, counted = workspace.manifest.request, counted_by_name(workspace)
    replaces = session.options.select(ReadOptions).replace
    # A day that is about to be dropped is not searched again, so it cannot be in the way.
    days = _remembered_days(workspace) if replaces else named_days(session)
    gone = [day for day in days.values() if not day.available]
    named = search.find(inputs, gone)
    in_raw = search.days_in(session.layout.root / RAW)
    if replaces:
        days = named or in_raw
        request.dropped = [n for n in in_raw if n not in days or not merge_days(days[n], in_raw[n])]
    else:
        dropped = set(request.dropped)
        for day in in_raw.values():
            if not _was_dropped(day, dropped):
                days[day.name] = _updated(days.get(day.name), day, counted, workspace)
        for day in named.values():
            # Naming a folder again accepts that parts have left it.
            known, day = days.get(day.name), _updated(days.get(day.name), day, counted, workspace)
            shrunk = known and named[day.name].whole_folder and not day.available
            days[day.name] = named[day.name] if shrunk else day
        _follow_renames(session, days)
    check_no_file_twice(days.values())
    ordered = [days[name] for name in sort_day_names(days)]
    request.days = {name: _as_named(day, workspace) for name, day in days.items()}
    return ordered


def counted_by_name(workspace: Workspace) -> CountedByName:
    """Returns the counts that the workspace has of each day, the newest first."""
    found = defaultdict(list)
    for counted in reversed(workspace.manifest.counted):
        found[counted.name].append(counted)
    return found


def _members_of(workspace: Workspace, path: Location) -> Sequence[ArchiveMember] | None:
    """Listing a compressed tar reads all of it, so the workspace remembers the outcome."""
    listings, name, status = (
        workspace.manifest.listings,
        workspace.layout.stored_path(path),
        path.stat(),
    )
    version, listing = (status.st_size, *stat_times(status)), listings.get(name)
    if listing is None or listing.of != version or _lacks_offsets(listing.members):
        members = read_members(path)
        if members is None:
            return None
        listings[name] = Listing(version, members)
    return listings[name].members


def _lacks_offsets(members: Sequence[ArchiveMember]) -> bool:
    """A manifest of version 2 does not tell where a tar's members are."""
    return len(members) > 1 and members[-1].layers[-1] == "tar" and not members[-1].offset


def _as_named(day: Day, workspace: Workspace) -> NamedDay:
    stored, folder = workspace.layout.stored_path, None
    if day.folder:
        folder = "." if day.folder == workspace.root else stored(day.folder)
    return NamedDay(tuple(map(stored, day.files)), day.whole_folder, day.members, folder)


def _remembered_days(workspace: Workspace) -> dict[str, Day]:
    days = {}
    for name, named in workspace.manifest.request.days.items():
        files = tuple(parse_location(file, workspace.root) for file in named.files)
        folder = None if named.members else assign_day_as_in_v2(files[0]).folder
        if named.folder:
            folder = parse_location(named.folder, workspace.root)
        days[name] = Day(name, files, named.whole_folder, named.members, folder)
    return days


def _was_dropped(day: Day, dropped: set[str]) -> bool:
    """A manifest of version 2 may have dropped the day's files under other names."""
    if day.name in dropped or not dropped:
        return bool(dropped)
    paths = [PurePosixPath(member.name) for member in day.members] or day.files
    return all(assign_day_as_in_v2(path).name in dropped for path in paths)


def _updated(known: Day | None, found: Day, counts: CountedByName, workspace: Workspace) -> Day:
    """The day that results when files are found under a name that may be taken."""
    if known is None:
        return found
    if both := merge_days(known, found):
        return both if both.available or both.location == found.location else found
    counted = find_counted(known, counts, workspace)
    if counted and find_counted(found, counts, workspace) is counted:
        return found  # These are the same files, moved or copied.
    if str(known) == str(found):  # A URL is remembered without its secrets.
        return found
    if known.available:
        raise name_clash_error(known, found, "Rename one, or name the days to keep with --replace.")
    if counted and known.location.parent != found.location.parent and not _may_be(counted, found):
        raise DataError(
            f'{found} would be the day "{found.name}", which came from {known}. That is gone, so '
            "its results could not be made again.\nRename the new one to add it, or name the days "
            "to keep with --replace."
        )
    return found


def _may_be(counted: CountedDay, day: Day) -> bool:
    """Archives and remote Parquet have no checksum, so in a new place they are read again."""
    file_fingerprints = [FileFingerprint(path.stat().st_size, NO_CHECKSUM) for path in day.files]
    return len(file_fingerprints) == len(counted.sources) and all(
        map(FileFingerprint.same_content, file_fingerprints, counted.sources.values())
    )


def _follow_renames(session: Session, days: dict[str, Day]) -> None:
    """A file that was renamed must not count under both names."""
    workspace = session.workspace
    gone = [c for c in workspace.manifest.counted if c.name in days and not days[c.name].available]
    counted_names = {counted.name for counted in workspace.manifest.counted}
    new_by_sizes: dict[tuple[int, ...], list[Day]] = defaultdict(list)
    for day in days.values() if gone else ():
        if day.name not in counted_names and day.available:
            new_by_sizes[tuple(path.stat().st_size for path in day.files)].append(day)
    for counted in (each for each in gone if each.name in days):
        stored = counted.sources.values(), counted.contents
        alike = [
            new_by_sizes[tuple(file_fingerprint.size for file_fingerprint in file_fingerprints)]
            for file_fingerprints in stored
        ]
        for found, group in ((day, each) for each in alike for day in each):
            if _adopt(counted, found, workspace) or _is_same_archive(counted, days, found):
                session.progress.info(f"{counted.name} was renamed, and is now {found.name}.")
                del days[counted.name]
                group.remove(found)
                counted.name = found.name
                break


def _is_same_archive(counted: CountedDay, days: Mapping[str, Day], found: Day) -> bool:
    """An archive has no checksum, but renaming it keeps its members and its modification time."""
    if not found.members or found.members != days[counted.name].members:
        return False
    modified = found.location.stat().st_mtime_ns
    return all(
        file_fingerprint.times and file_fingerprint.times[0] == modified
        for file_fingerprint in counted.sources.values()
    )


def find_counted(day: Day, counts: CountedByName, workspace: Workspace) -> CountedDay | None:
    names = list(map(workspace.layout.stored_path, day.files))
    available = day.available
    for counted in counts.get(day.name, ()):
        if _adopt(counted, day, workspace) if available else list(counted.sources) == names:
            return counted
    return None


def _adopt(counted: CountedDay, day: Day, workspace: Workspace) -> bool:
    """Whether the day's files are those that were counted, or their unpacked copies."""
    if counted.partitions != day.partitions_key(workspace.manifest.schema):
        return False
    for file_fingerprints in (
        list(counted.sources.values()),
        [] if day.members else counted.contents,
    ):
        if len(file_fingerprints) == len(day.files):
            held = find_intact_files(dict(zip(day.files, file_fingerprints, strict=True)))
            if len(held) == len(file_fingerprints):
                counted.sources = {
                    workspace.layout.stored_path(path): held[path] for path in day.files
                }
                return True
    return False
