"""What every worker has to show before any of them gets work."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from clickmill.backends import BackendSettings
from clickmill.errors import ResourceError
from clickmill.runtime.executors.external import first_unseen

OnEach = Callable[..., dict[str, Any]]
"""Runs a function on every worker, and gives the outcomes by address."""


def check_sight(on_each: OnEach, folders: Sequence[Path]) -> None:
    """By a new file, since a node's own disk may have a folder of the same name."""
    with ExitStack() as stack:
        marks = [folder / f".{uuid.uuid4().hex}.tmp" for folder in folders]
        for mark in marks:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
            stack.callback(mark.unlink, missing_ok=True)
        for node, unseen in on_each(first_unseen, marks).values():
            if unseen:
                raise ResourceError(
                    f"{node} cannot see {unseen.parent}.\nThe workspace and --scratch-dir must be "
                    "on a filesystem that all nodes share, and be mounted in the container."
                )


def check_backends_agree(
    on_each: OnEach, settings: BackendSettings, steps: tuple[str, ...]
) -> None:
    from clickmill.backends import parity

    for worker, differences in on_each(parity.compare, settings, steps).items():
        for step in filter(differences.get, differences):
            raise ResourceError(
                f'The GPU of {worker} does not agree with the CPU in "{step}": {differences[step]}.'
                "\nNo row was touched. Use --backend cpu, and please report what `clickmill doctor`"
                " prints."
            )
