"""This helper runs clickmill as a user would."""

import json
from pathlib import Path

from benchmarks.measure import CLICKMILL, run


def clickmill(base: Path, words: str, *paths: object, watch: bool = False) -> dict:
    """Returns a command's result, with its wall time and, if it is watched, its peak memory."""
    command = [*CLICKMILL, *words.split(), *paths, "--base-dir", base, "--json", "--quiet"]
    done = run(command, watch=watch)
    return json.loads(done.output) | {"wall": done.seconds, "peak": done.peak_memory}
