"""This module runs the sections of the GPU check, each with its own time limit.

A section that fails or hangs does not stop the others.
"""

import re
import shlex
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import run_within

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
MAX_LINE_CHARACTERS = 300

_FIRST_ERROR = re.compile(r"(FAILED|ERROR) \S+\.py|(Error|Invalid|Race|Program hit)\b")
"""This matches the start of an error from pytest or compute-sanitizer. Their last lines give only
the number of errors.
"""
_ONLY_SKIPS = re.compile(r"\d+ skipped(, \d+ (deselected|warnings?))* in \d")
"""This matches pytest's summary if it skipped every test, in which case it still exits with 0."""


@dataclass(frozen=True)
class Section:
    """One command of the GPU check, with its time limit and the sections that it waits for."""

    name: str
    command: Sequence[object]
    seconds: float
    """This is the time limit."""
    after: Sequence[str] = ()
    """These earlier sections must have ended, successfully or not, before this one starts."""
    skip: str | None = None
    """This is the reason why the section cannot run on this machine, or None if it can."""
    figures: Path | None = None
    """If this is set, the command's stdout goes to this file for the report, and not to the log."""


@dataclass(frozen=True)
class Outcome:
    """The result of one section, which becomes one line of the report."""

    name: str
    verdict: str
    """The status is PASSED, FAILED or SKIPPED."""
    reason: str
    """This explains the status, usually with the last line of the log."""
    seconds: float = 0
    log: Path | None = None


def run_sections(
    sections: Sequence[Section], *, seconds: float, logs: Path, environment: Mapping[str, str]
) -> list[Outcome]:
    """Runs the sections within `seconds` in total, and returns their outcomes in order.

    Sections run concurrently, except that each waits for those in its `after`.
    """
    deadline, stop = time.monotonic() + seconds, threading.Event()

    def run(section: Section, earlier: list[Future[Outcome]]) -> Outcome:
        if section.skip:
            return Outcome(section.name, SKIPPED, section.skip)
        wait(earlier)
        limit = min(section.seconds, deadline - time.monotonic())
        if limit <= 0 or stop.is_set():
            return Outcome(section.name, FAILED, "No time was left to start it.")
        log = logs / f"{section.name.replace(' ', '-')}.log"
        try:
            outcome = _run(section, limit, log, environment, stop)
        except OSError as error:
            outcome = Outcome(section.name, FAILED, f"It did not start ({error}).", log=log)
        print(f"{section.name}: {outcome.verdict} after {outcome.seconds:.0f} s", file=sys.stderr)
        return outcome

    futures: dict[str, Future[Outcome]] = {}
    with ThreadPoolExecutor(len(sections)) as threads:
        try:
            for each in sections:
                futures[each.name] = threads.submit(run, each, [futures[n] for n in each.after])
            wait(futures.values())
        except KeyboardInterrupt:  # The results so far are still reported.
            stop.set()
    return [future.result() for future in futures.values()]


def _run(
    section: Section, limit: float, log: Path, environment: Mapping[str, str], stop: threading.Event
) -> Outcome:
    """Runs one section's command, and derives the outcome from its exit status and its log."""
    heading = f"$ {shlex.join(map(str, section.command))}\n"
    log.write_text(heading)
    with ExitStack() as stack:
        stderr = stack.enter_context(log.open("a"))
        stdout = stack.enter_context(section.figures.open("w")) if section.figures else stderr
        ended = run_within(
            limit, section.command, environment=environment, stdout=stdout, stderr=stderr, stop=stop
        )
    printed = log.read_text(errors="replace").removeprefix(heading)
    stripped = (line.strip("= \t")[:MAX_LINE_CHARACTERS] for line in printed.splitlines())
    lines = list(filter(None, stripped)) or ["(no output)"]
    if ended.status is None:
        cause = "It was interrupted." if stop.is_set() else f"It did not end within {limit:.0f} s."
        verdict, reason = FAILED, f"{cause} Its log ends: {lines[-1]}"
    elif ended.status:
        telling = [*list(filter(_FIRST_ERROR.match, lines[:-1]))[:1], lines[-1]]
        verdict, reason = FAILED, f"Status {ended.status}: {'; '.join(telling)}"
    elif _ONLY_SKIPS.match(lines[-1]):
        verdict, reason = SKIPPED, "; ".join(lines[-2:])
    else:
        verdict, reason = PASSED, lines[-1]
    return Outcome(section.name, verdict, reason, ended.seconds, log)
