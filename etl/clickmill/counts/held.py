"""The parts whose codes wait on this process's GPU, between counting and writing.

Their counts are in scratch files. So if the process ends, only the parsing has to be repeated.
"""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np

from clickmill.counts.parts import StagedPart
from clickmill.counts.runs import map_runs
from clickmill.schema import CRITEO

_NO_KEYS = np.empty(0, np.uint32)

_lock = threading.Lock()
_parts: dict[str, dict[Path, StagedPart]] = {}
"""By run, and then by the file that has the part's counts."""


def begin(run: str) -> None:
    """Drops the parts of other runs, whose client may have been killed."""
    with _lock:
        for other in _parts.keys() - {run}:
            del _parts[other]


def hold(run: str, counts: Path, part: StagedPart) -> None:
    # The features' keys would fill the host's memory, and the file has them anyway.
    without_keys = {name: replace(part[name], keys=_NO_KEYS) for name in CRITEO.features}
    with _lock:
        _parts.setdefault(run, {})[counts] = part | without_keys


def take(run: str, counts: Path) -> StagedPart | None:
    """Removes the part and returns it. It is None if this process does not hold it."""
    with _lock:
        part = _parts.get(run, {}).pop(counts, None)
    if part is None:
        return None
    runs = map_runs([counts], CRITEO.features)
    return part | {name: replace(part[name], keys=stored.keys) for name, [stored] in runs.items()}


def held_parts(run: str) -> list[Path]:
    with _lock:
        return list(_parts.get(run, {}))


def release_all() -> None:
    with _lock:
        _parts.clear()
