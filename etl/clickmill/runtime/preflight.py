"""This module holds the checks that every worker must pass before any worker gets tasks."""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from clickmill.backends import BackendSettings
from clickmill.errors import ResourceError
from clickmill.runtime.allocation import node_name

OnEachWorker = Callable[..., dict[str, Any]]
"""A function that runs a call on every worker, and returns the outcomes by worker address."""

NEW_FILE_SECONDS = 10
"""How long a network filesystem may take to show a new file to another node."""
POLL_SECONDS = 0.1


def check_shared_folders(on_each_worker: OnEachWorker, folders: Sequence[Path]) -> None:
    """Raises ResourceError unless every worker sees all of the folders.

    Workers look for a new file in each, since a node's own disk may have a folder of the same name.
    """
    with ExitStack() as stack:
        markers = [folder / f".{uuid.uuid4().hex}.tmp" for folder in folders]
        for marker in markers:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
            stack.callback(marker.unlink, missing_ok=True)
        for node, missing in on_each_worker(_first_missing, markers).values():
            if missing:
                raise ResourceError(
                    f"{node} cannot see {missing.parent}.\nThe workspace, --scratch-dir and any "
                    "output folder must be on a filesystem that all nodes share, and be mounted in "
                    "the container."
                )


def _first_missing(paths: Sequence[Path]) -> tuple[str, Path | None]:
    """Returns this worker's node, and the first of the paths that does not appear there in time."""
    deadline = time.monotonic() + NEW_FILE_SECONDS
    for path in paths:
        while not path.exists():
            if time.monotonic() > deadline:
                return node_name(), path
            with suppress(OSError):  # Listing makes NFS forget that the name was missing.
                os.listdir(path.parent)
            time.sleep(POLL_SECONDS)
    return node_name(), None


def check_backends_agree(
    on_each_worker: OnEachWorker, settings: BackendSettings, steps: tuple[str, ...]
) -> None:
    """Raises ResourceError unless every worker's GPU gives the CPU's results in these steps."""
    from clickmill.backends import parity

    for worker, differences in on_each_worker(parity.compare, settings, steps).items():
        for step, difference in differences.items():
            if difference:
                raise ResourceError(
                    f'The GPU of {worker} does not agree with the CPU in "{step}": {difference}.\n'
                    "This step has not processed any of your rows. Use --backend cpu, and please "
                    "report the output of `clickmill doctor`."
                )
