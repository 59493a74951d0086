"""Runs the sections, each within its time limit, whatever becomes of the others."""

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
"""This is how pytest and compute-sanitizer begin a finding. Their last lines only count them."""
_ONLY_SKIPS = re.compile(r"\d+ skipped(, \d+ (deselected|warnings?))* in \d")
"""pytest exits with 0 even if it skipped every test."""


@dataclass(frozen=True)
class Section:
    name: str
    command: Sequence[object]
    seconds: float
    """The time limit."""
    after: Sequence[str] = ()
    """The earlier sections that must have ended, in whatever way, before this one starts."""
    skip: str | None = None
    """The reason why it cannot run here."""
    figures: Path | None = None
    """The file that takes the command's stdout, if that belongs in the report."""


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    reason: str
    seconds: float = 0
    log: Path | None = None


def run_sections(
    sections: Sequence[Section], *, seconds: float, logs: Path, environment: Mapping[str, str]
) -> list[Outcome]:
    """Runs sections side by side unless `after` forbids it, and ends them all within `seconds`."""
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
        except KeyboardInterrupt:  # What has been found so far is still reported.
            stop.set()
    return [future.result() for future in futures.values()]


def _run(
    section: Section, limit: float, log: Path, environment: Mapping[str, str], stop: threading.Event
) -> Outcome:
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
