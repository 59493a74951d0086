"""Prints a command's result, either for people or as JSON."""

import dataclasses
import json
from typing import Any


def show(result: Any, *, as_json: bool, quiet: bool) -> None:
    """Prints the summary of a result.

    With `as_json`, the whole result goes to stdout as JSON, and the summary goes to stderr.
    `quiet` leaves out the summary, unless `doctor` has found a fault.
    """
    if as_json:
        print(json.dumps(dataclasses.asdict(result), default=str, indent=1), flush=True)
    if not quiet or not getattr(result, "healthy", True):
        from clickmill.cli.summary import show_summary  # This imports every job's result.

        show_summary(result, on_stderr=as_json)
