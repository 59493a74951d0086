"""Works out a workspace's days, and what is already known about each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from clickmill.errors import DataError
from clickmill.jobs.session import Session
from clickmill.sources.days import Day, days_in, find_days, joined, name_clash, parts_in
from clickmill.sources.names import in_day_order
from clickmill.sources.stretches import Stretch, cut_day
from clickmill.sources.synthetic.files import read_marker
from clickmill.workspace.layout import OUTPUTS, RAW
from clickmill.workspace.manifest import CountedDay, NamedDay
from clickmill.workspace.store import Workspace


@dataclass
class Source:
    """A day, with its counts if they still describe its files."""

    day: Day
    known: CountedDay | None
    needs_counting: bool
    part_rows: int

    @property
    def counted(self) -> CountedDay:
        assert self.known
        return self.known

    @cached_property
    def stretches(self) -> list[Stretch]:
        self.require_files()
        return cut_day(self.day, self.part_rows)

    @property
    def rows(self) -> int:
        """An estimate, until the day is counted."""
        return self.known.rows if self.known else sum(s.expected_rows for s in self.stretches)

    @property
    def labelled(self) -> bool:
        if self.known:
            return self.known.labelled
        return next(stretch.labelled for stretch in self.stretches if stretch.expected_rows)

    @cached_property
    def synthetic(self) -> bool:
        return self.known.synthetic if self.known else read_marker(self.day) is not None

    def require_files(self) -> None:
        for path in self.day.files:
            if not path.is_file():
                raise DataError(
                    f"{self.day.name} has to be read again, and {path} is gone.\nPut it back, name "
                    "its new place, or name the days to keep with --replace. Finished results are "
                    "unchanged."
                )


def workspace_days(session: Session, inputs: Sequence[str]) -> list[Day]:
    """The days in force, which the workspace then remembers."""
    workspace, root = session.workspace, session.layout.root
    request = workspace.manifest.request
    days = {name: _recall(name, named, workspace) for name, named in request.days.items()}
    gone = [day for day in days.values() if not day.available]
    named = find_days(inputs, [root / name for name in OUTPUTS], gone)
    in_raw = days_in(root / RAW)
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
    stored = session.layout.stored
    request.days = {
        name: NamedDay(tuple(map(stored, day.files)), day.whole_folder)
        for name, day in days.items()
    }
    return [days[name] for name in in_day_order(days)]


def survey(session: Session, days: Sequence[Day]) -> list[Source]:
    if not days:
        raise DataError(
            f"There are no days in {session.layout.root}.\nName click logs as INPUT, put them in "
            f"{RAW}/, or try `clickmill demo`."
        )
    sources = [_source(session, day) for day in days]
    kinds = {source.synthetic: source.day.name for source in sources}
    if len(kinds) > 1:
        raise DataError(
            f"{kinds[True]} is synthetic and {kinds[False]} is not, and the two kinds are never "
            "mixed.\nUse another --base-dir, or name the days to keep with --replace."
        )
    return sources


def _source(session: Session, day: Day) -> Source:
    workspace, chosen_rows = session.workspace, session.options.get("part_rows")
    known = _find_counted(day, workspace)
    if known is None:
        source = Source(day, None, True, chosen_rows or 0)
        source.require_files()
        source.part_rows = chosen_rows or session.runtime.capacity().part_rows
        return source
    if not day.available:
        if any(path.exists() for path in day.files):
            session.progress.warn(
                f"Some parts of {day.name} are gone, and its results still include them. To leave "
                f"them out, name {day.location} as INPUT."
            )
        chosen_rows = None
    whole = len(workspace.intact(known.files)) == len(known.files)
    part_rows = chosen_rows or known.part_rows
    return Source(
        day, known, day.available and not (whole and part_rows == known.part_rows), part_rows
    )


def _recall(name: str, named: NamedDay, workspace: Workspace) -> Day:
    day = Day(name, tuple(workspace.root / file for file in named.files), named.whole_folder)
    if named.whole_folder and day.location.is_dir() and (parts := parts_in(day.location)):
        return joined(day, Day(name, parts)) or day
    return day


def _updated(known: Day | None, found: Day, workspace: Workspace) -> Day:
    """The day that results when files are found under a name that may be taken."""
    if known is None:
        return found
    if both := joined(known, found):
        return both if both.available or both.location == found.location else found
    counted = _find_counted(known, workspace)
    if counted is None and not known.available:
        return found
    if counted and _find_counted(found, workspace) is counted:  # The same files, moved or copied.
        return found
    raise name_clash(known, found, "Rename one of them, or name the days to keep with --replace.")


def _find_counted(day: Day, workspace: Workspace) -> CountedDay | None:
    names = list(map(workspace.layout.stored, day.files))
    available = day.available
    for counted in reversed(workspace.manifest.counted):
        if counted.name != day.name or len(counted.sources) != len(names):
            continue
        sources = dict(zip(names, counted.sources.values(), strict=True))
        if not available and sources == counted.sources:
            return counted
        if available and len(workspace.intact(sources)) == len(names):
            counted.sources = sources
            return counted
    return None
