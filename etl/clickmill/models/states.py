"""This module records which of a model's versions are candidates, rolled back, or live.

The record is models/NAME/withdrawn.json. The versions that it does not withhold are called active.
The last of those is live, and a rollback returns to the one before it. So a version that is copied
in from elsewhere needs no record, and any change of state is one atomic write.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from clickmill.errors import WorkspaceError
from clickmill.storage import documents
from clickmill.storage.files import write_file
from clickmill.workspace.lease import EXPIRY_SECONDS, HEARTBEAT_SECONDS, Lease

FORMAT = 2
"""The newest version of the record. It is needed only once the active versions are out of order."""
RECORD_FILE = "withdrawn.json"
VERSION_NAME = re.compile(r"[1-9][0-9]{0,17}")
"""A folder is a version only if its name matches this."""
LOCK_POLL_SECONDS = 0.05

LIVE = "live"
EARLIER = "earlier"
CANDIDATE = "candidate"
ROLLED_BACK = "rolled back"

_REMEDY = (
    "Restore it. Or stop the servers, delete it, and name the version to serve with "
    "`clickmill rollback --to N`, because every version counts as active without it."
)


class _Record(msgspec.Struct, omit_defaults=True):
    """The contents of withdrawn.json. The field names are a stored format."""

    format: int
    versions: list[int]
    """The versions that are withheld, as candidates or by a rollback."""
    candidates: list[int] = []
    order: list[int] = []
    """The active versions in the order in which they went live, unless that is ascending."""


@dataclass(frozen=True)
class VersionStates:
    """The states of one model's versions. A method that changes one returns a new object."""

    existing: list[int]
    """All versions on disk, in ascending order."""
    active: list[int]
    """The versions that went live and were not rolled back, in the order in which they did."""
    withheld: frozenset[int]
    """The candidates and the rolled-back versions. It may have numbers whose folders are gone."""
    candidates: frozenset[int]

    @property
    def live(self) -> int | None:
        """Returns the version that stands for the model's name, if there is one."""
        return self.active[-1] if self.active else None

    @property
    def next_number(self) -> int:
        """Returns the number for a new version. It reuses none that is withheld."""
        return max([0, *self.existing, *self.withheld]) + 1

    def state_of(self, number: int) -> str:
        """Returns `LIVE`, `EARLIER`, `CANDIDATE` or `ROLLED_BACK`."""
        if number in self.withheld:
            return CANDIDATE if number in self.candidates else ROLLED_BACK
        return LIVE if number == self.live else EARLIER

    def with_candidate(self, number: int) -> "VersionStates":
        """Returns the states with a new version as a candidate."""
        return replace(
            self, withheld=self.withheld | {number}, candidates=self.candidates | {number}
        )

    def promoted(self, number: int) -> "VersionStates":
        """Returns the states with this version live, and the one that was live just before it."""
        return replace(
            self,
            active=[*(each for each in self.active if each != number), number],
            withheld=self.withheld - {number},
            candidates=self.candidates - {number},
        )

    def rolled_back_to(self, number: int) -> "VersionStates":
        """Returns the states with this version live, and those that followed it rolled back."""
        if number in self.active:
            later = self.active[self.active.index(number) + 1 :]
        else:
            later = [each for each in self.active if each > number]
        remaining = [each for each in self.active if each not in later]
        return replace(self, active=remaining, withheld=self.withheld | {*later}).promoted(number)

    def without(self, numbers: frozenset[int]) -> "VersionStates":
        """Returns the states once these versions are deleted. No number will be used again."""
        highest = self.next_number - 1
        withheld = self.withheld - numbers
        if highest in numbers:
            withheld |= {highest}
        return VersionStates(
            existing=[each for each in self.existing if each not in numbers],
            active=[each for each in self.active if each not in numbers],
            withheld=withheld,
            candidates=self.candidates - numbers,
        )


def list_versions(model_folder: Path) -> list[int]:
    """Returns a model's version numbers in ascending order, whatever their states."""
    paths = model_folder.iterdir() if model_folder.is_dir() else ()
    return sorted(
        int(path.name) for path in paths if VERSION_NAME.fullmatch(path.name) and path.is_dir()
    )


def read_states(model_folder: Path) -> VersionStates:
    """Returns the states of a model's versions. It needs no lock."""
    # A candidate is recorded before its folder appears, and forgotten after its folder has gone.
    # So a folder that is there both before and after the record is read has the right state.
    before = list_versions(model_folder)
    record = _read_record(model_folder / RECORD_FILE)
    existing = sorted(set(before).intersection(list_versions(model_folder)))
    positions = {number: index for index, number in enumerate(record.order)}
    highest_ordered = max(record.order, default=0)

    def position(number: int) -> int:
        """Puts a version that the record lacks last if it is new, and first if it is old."""
        return positions.get(number, len(positions) if number > highest_ordered else -1)

    withheld = frozenset(record.versions)
    active = sorted((number for number in existing if number not in withheld), key=position)
    return VersionStates(existing, active, withheld, frozenset(record.candidates))


def write_states(model_folder: Path, states: VersionStates) -> None:
    """Records the states. The caller must have read them inside `locked`."""
    record = _Record(1, sorted(states.withheld), sorted(states.candidates))
    if states.active != sorted(states.active):
        record = msgspec.structs.replace(record, format=FORMAT, order=states.active)
    write_file(model_folder / RECORD_FILE, [documents.encode_indented(record)], durable=True)


@contextmanager
def locked(model_folder: Path) -> Iterator[VersionStates]:
    """Yields a model's states, which no other command changes until the block ends.

    This lock is held only briefly, so a rollback never has to wait for training to end.
    """
    deadline = time.monotonic() + EXPIRY_SECONDS + HEARTBEAT_SECONDS
    while True:
        try:
            lease = Lease(model_folder)
            break
        except WorkspaceError:
            if time.monotonic() > deadline:
                raise
            time.sleep(LOCK_POLL_SECONDS)
    try:
        for unfinished_record in model_folder.glob(".*.tmp"):  # A killed command has left it.
            unfinished_record.unlink()
        yield read_states(model_folder)
    finally:
        lease.release()


def require_version(model_folder: Path, states: VersionStates, number: int) -> None:
    """Raises a WorkspaceError if another command has deleted the version since it was checked."""
    if number not in states.existing:
        raise WorkspaceError(
            f"{model_folder / str(number)} was deleted meanwhile, so nothing was changed.\n"
            "`clickmill models` lists the versions that are left."
        )


def _read_record(path: Path) -> _Record:
    if not path.exists():
        return _Record(FORMAT, [])
    return documents.decode(path.read_bytes(), _Record, newest=FORMAT, path=path, remedy=_REMEDY)
