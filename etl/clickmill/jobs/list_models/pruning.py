"""Deletes a model's old versions, so that a kill at any point leaves no part of one in view."""

import itertools
import shutil
import uuid
from pathlib import Path

from clickmill.jobs.requirements import bytes_in
from clickmill.models.states import VersionStates, locked, read_states, write_states
from clickmill.models.versions import intact_active_versions
from clickmill.storage.files import flush_to_disk

_DELETED_PREFIX = ".deleted-"


def prune(model_folder: Path, keep: int) -> dict[int, int]:
    """Deletes all but the newest `keep` versions and those in use, and returns the sizes."""
    while True:
        before = read_states(model_folder)
        # This verifies checksums, which takes too long for the lock.
        doomed = _versions_to_delete(model_folder, before, keep)
        if not doomed:
            sizes = {}
            break
        with locked(model_folder) as states:
            if states == before:
                sizes = _hide(model_folder, states, doomed)
                break
    for folder in model_folder.glob(f"{_DELETED_PREFIX}*"):
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder, ignore_errors=True)
    return sizes


def _versions_to_delete(model_folder: Path, states: VersionStates, keep: int) -> frozenset[int]:
    old = set(states.existing[: max(0, len(states.existing) - keep)]) - set(states.active[-2:])
    if old.intersection(states.active):
        # If one of the last two is damaged, servers and a rollback fall back on an earlier one.
        in_use = itertools.islice(intact_active_versions(model_folder, states), 2)
        old -= {int(model.folder.name) for model in in_use}
    return frozenset(old)


def _hide(model_folder: Path, states: VersionStates, doomed: frozenset[int]) -> dict[int, int]:
    """Renames the versions to hidden folders, and returns their sizes."""
    highest = states.next_number - 1
    if highest in doomed and highest not in states.withheld:
        # The record has to keep this number from being used again, even after a kill.
        write_states(model_folder, states.with_candidate(highest))
    sizes = {}
    for number in sorted(doomed):
        folder = model_folder / str(number)
        sizes[number] = bytes_in(folder)
        folder.rename(model_folder / f"{_DELETED_PREFIX}{uuid.uuid4().hex}")
    flush_to_disk(model_folder)  # A candidate must be gone before its record is.
    write_states(model_folder, states.without(doomed))
    return sizes
