"""Works out a workspace's days: those that it remembers, and those that are named now."""

from collections.abc import Sequence
from functools import partial

from clickmill.errors import DataError
from clickmill.jobs.session import Session
from clickmill.remote.urls import Place, place_at
from clickmill.sources.days import (
    Day,
    Finder,
    days_of_archive,
    joined,
    name_clash,
    parts_in,
    read_members,
)
from clickmill.sources.forms import Member
from clickmill.sources.names import in_day_order
from clickmill.storage.files import UNREAD, Stamp, intact, times_of
from clickmill.workspace.layout import OUTPUTS, RAW
from clickmill.workspace.manifest import CountedDay, Listing, NamedDay
from clickmill.workspace.store import Workspace


def finder(session: Session) -> Finder:
    outputs = [session.layout.root / name for name in OUTPUTS]
    return Finder(outputs, partial(_members_of, session.workspace))


def named_days(session: Session) -> dict[str, Day]:
    """The days of earlier commands."""
    remembered = session.workspace.manifest.request.days
    return {name: _recall(name, named, session.workspace) for name, named in remembered.items()}


def workspace_days(session: Session, inputs: Sequence[str]) -> list[Day]:
    """The days in force, which the workspace then remembers."""
    workspace, days = session.workspace, named_days(session)
    request = workspace.manifest.request
    gone = [day for day in days.values() if not day.available]
    named = finder(session).find(inputs, gone)
    in_raw = finder(session).days_in(session.layout.root / RAW)
    if session.options.get("replace"):
        days = named or in_raw
        request.dropped = [n for n in in_raw if n not in days or not joined(days[n], in_raw[n])]
    else:
        for day in in_raw.values():
            if day.name not in request.dropped:
                days[day.name] = _updated(days.get(day.name), day, workspace)
        for day in named.values():
            # Naming a folder again accepts that parts have left it.
            known, day = days.get(day.name), _updated(days.get(day.name), day, workspace)
            shrunk = known and named[day.name].whole_folder and not day.available
            days[day.name] = named[day.name] if shrunk else day
        _follow_renames(session, days)
    stored = session.layout.stored
    request.days = {
        name: NamedDay(tuple(map(stored, day.files)), day.whole_folder, day.members)
        for name, day in days.items()
    }
    return [days[name] for name in in_day_order(days)]


def _members_of(workspace: Workspace, path: Place) -> Sequence[Member] | None:
    """Listing a compressed tar reads all of it, so the workspace remembers the outcome."""
    listings, name, status = workspace.manifest.listings, workspace.layout.stored(path), path.stat()
    if name not in listings or listings[name].of != (status.st_size, *times_of(status)):
        members = read_members(path)
        if members is None:
            return None
        listings[name] = Listing((status.st_size, *times_of(status)), members)
    return listings[name].members


def _recall(name: str, named: NamedDay, workspace: Workspace) -> Day:
    files = tuple(place_at(file, workspace.root) for file in named.files)
    day = Day(name, files, named.whole_folder, named.members)
    if named.whole_folder and day.location.is_dir() and (parts := parts_in(day.location)):
        return joined(day, Day(name, parts)) or day
    if named.members and day.available:  # The archive may have been packed anew.
        inside = days_of_archive(day.location, _members_of(workspace, day.location) or ())
        return next((each for each in inside if each.name == name), day)
    return day


def _updated(known: Day | None, found: Day, workspace: Workspace) -> Day:
    """The day that results when files are found under a name that may be taken."""
    if known is None:
        return found
    if both := joined(known, found):
        return both if both.available or both.location == found.location else found
    counted = find_counted(known, workspace)
    if counted and find_counted(found, workspace) is counted:  # The same files, moved or copied.
        return found
    if str(known) == str(found):  # A URL is remembered without its secrets.
        return found
    if known.available:
        raise name_clash(known, found, "Rename one, or name the days to keep with --replace.")
    if counted and known.location.parent != found.location.parent and not _may_be(counted, found):
        raise DataError(
            f'{found} would be the day "{found.name}", which came from {known}. That is gone, so '
            "its results could not be made again.\nRename the new one to add it, or name the days "
            "to keep with --replace."
        )
    return found


def _may_be(counted: CountedDay, day: Day) -> bool:
    """Archives and remote Parquet have no checksum, so in a new place they are read again."""
    stamps = [Stamp(path.stat().st_size, UNREAD) for path in day.files]
    return len(stamps) == len(counted.sources) and all(
        map(Stamp.same_content, stamps, counted.sources.values())
    )


def _follow_renames(session: Session, days: dict[str, Day]) -> None:
    """A file that was renamed must not count under both names."""
    workspace = session.workspace
    counted_names = {counted.name for counted in workspace.manifest.counted}
    new = [day for day in days.values() if day.name not in counted_names]
    for counted in workspace.manifest.counted if new else []:
        is_gone = counted.name in days and not days[counted.name].available
        if is_gone and (found := next((d for d in new if _adopt(counted, d, workspace)), None)):
            session.progress.say(f"{counted.name} was renamed, and is now {found.name}.")
            del days[counted.name]
            new.remove(found)
            counted.name = found.name


def find_counted(day: Day, workspace: Workspace) -> CountedDay | None:
    names = list(map(workspace.layout.stored, day.files))
    available = day.available
    for counted in reversed(workspace.manifest.counted):
        if counted.name == day.name and (
            _adopt(counted, day, workspace) if available else list(counted.sources) == names
        ):
            return counted
    return None


def _adopt(counted: CountedDay, day: Day, workspace: Workspace) -> bool:
    """Whether the day's files are those that were counted, or their unpacked copies."""
    for stamps in list(counted.sources.values()), [] if day.members else counted.contents:
        if len(stamps) == len(day.files):
            held = intact(dict(zip(day.files, stamps, strict=True)))
            if len(held) == len(stamps):
                counted.sources = {workspace.layout.stored(path): held[path] for path in day.files}
                return True
    return False
