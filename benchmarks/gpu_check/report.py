"""This module formats the report that the GPU check prints at the end."""

import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.machine import library_versions
from benchmarks.gpu_check.running import FAILED, Outcome
from clickmill.backends.gpu.environment import ON_HOST, is_simulated

QUERY_SECONDS = 10
"""This is the time limit for nvidia-smi."""


def describe_setting() -> str:
    """Returns the GPU models and the Python and library versions, for the report's heading.

    The GPUs are queried with nvidia-smi, so that the report names them even if CuPy fails.
    """
    return f"{_cards()}\nPython {platform.python_version()}, {library_versions()}"


def format_report(setting: str, outcomes: Sequence[Outcome], figures: Path, seconds: float) -> str:
    """Returns the heading, one line for each section, the benchmark's tables and a summary.

    `figures` is the file that holds the tables, and `seconds` is the duration of the whole check.
    """
    lines, width = [setting, ""], max(len(each.name) for each in outcomes)
    for each in outcomes:
        taken = f"{each.seconds:.0f} s" if each.log else ""
        log = f" (log: {each.log})" if each.verdict == FAILED and each.log else ""
        lines.append(f"{each.name:{width}}  {each.verdict:7} {taken:>6}  {each.reason}{log}")
    if figures.exists() and (text := figures.read_text(errors="replace").strip()):
        lines += ["", text]
    failed = [each.name for each in outcomes if each.verdict == FAILED]
    summary = f"FAILED: {', '.join(failed)}." if failed else "No section failed."
    return "\n".join([*lines, "", f"{summary} The check took {seconds:.0f} s."])


def _cards() -> str:
    if is_simulated():
        return f"No GPU was used: {ON_HOST} is set, so the kernels ran as their host build."
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.check_output(query, text=True, timeout=QUERY_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        return f"nvidia-smi did not name the card ({error}). doctor's log may."
    return "\n".join(f"Card, memory and driver: {line}" for line in listed.strip().splitlines())
