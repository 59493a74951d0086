"""Submits a batch script, and follows its job. Nothing here needs Slurm's accounting."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from clickmill.errors import ResourceError
from clickmill.runtime.slurm.batch import ENDING

FAILED, STOPPED, SIGNALLED = 1, 75, 128
FOLLOW_SECONDS = 0.25
FIRST_ASK_SECONDS, LAST_ASK_SECONDS = 1.0, 15.0
"""A controller serves a whole site, so it is asked less and less often."""
MAX_SILENCES = 40

_STOPPED_STATES = "CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE"
_ENDED_STATES = *_STOPPED_STATES, "COMPLETED", "FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"


@dataclass(frozen=True)
class Job:
    id: str
    cluster: str | None = None
    """The cluster that took the job, if sbatch named one, as it does with --clusters."""

    def command(self, program: str, *words: str) -> list[str]:
        """Returns the command line that applies one of Slurm's programs to this job."""
        where = [f"--clusters={self.cluster}"] if self.cluster else []
        return [program, *where, *words, self.id]


def submit(script: str) -> Job:
    try:
        ended = subprocess.run(
            ["sbatch", "--parsable"], input=script, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise ResourceError(
            "sbatch is not on the PATH.\nSubmit from a login node, or carry the output of "
            "`clickmill slurm script` there."
        ) from None
    found = re.search(r"^(\d+)(?:;(\S+))?$", ended.stdout, re.MULTILINE)
    if ended.returncode or not found:
        raise ResourceError(
            f"sbatch refused the job:\n{(ended.stderr or ended.stdout).strip()}\n`clickmill slurm "
            "script` shows the script. --drop-sbatch and --sbatch change its #SBATCH lines."
        )
    sys.stderr.write(ended.stderr)
    return Job(found[1], found[2])


def describe(job: Job) -> dict[str, str] | None:
    """None where Slurm does not answer."""
    shown = subprocess.run(
        job.command("scontrol", "show", "job"), capture_output=True, text=True
    ).stdout
    state = re.search(r"^\s*JobState=(\w+) Reason=(\S+)", shown, re.MULTILINE)
    code = re.search(r"Reboot=\d+ ExitCode=(\d+):(\d+)", shown)
    if not state or not code:
        return None
    paths = re.findall(r"^\s*(StdOut|StdErr)=(.*)$", shown, re.MULTILINE)
    facts = {"state": state[1], "reason": state[2], "status": code[1], "signal": code[2]}
    return facts | {name: path.replace("%j", job.id) for name, path in paths}


def follow(job: Job) -> int:
    """Copy the job's output as it comes, through any requeue, and return its status."""
    logs: dict[str, _Log] = {}
    pause, silences, waiting_for = FIRST_ASK_SECONDS, 0, None
    while True:
        facts = describe(job)
        silences = 0 if facts else silences + 1
        if silences > MAX_SILENCES:
            raise ResourceError(f"Slurm no longer answers about job {job.id}.\nSee its log.")
        for name, stream in ("StdOut", sys.stdout.buffer), ("StdErr", sys.stderr.buffer):
            if facts and name in facts:
                logs.setdefault(facts[name], _Log(Path(facts[name]), stream))
        endings = [log.copy() for log in logs.values()]
        if facts and facts["state"] in _ENDED_STATES:
            return _status(facts, job.id)
        # A job with a lost node stays in this state until Slurm gives the node up.
        for status in endings if facts and facts["state"] == "COMPLETING" else ():
            if status not in (None, STOPPED):
                return status
        if facts and facts["state"] == "PENDING" and facts["reason"] not in ("None", waiting_for):
            waiting_for = facts["reason"]
            print(f"Job {job.id} is waiting: {waiting_for}.", file=sys.stderr, flush=True)
        for _ in range(int(pause / FOLLOW_SECONDS)):
            time.sleep(FOLLOW_SECONDS)
            if [log.copy() for log in logs.values()] != endings:
                pause = FIRST_ASK_SECONDS
                break
        pause = min(LAST_ASK_SECONDS, pause * 1.1)


def _status(facts: dict[str, str], job: str) -> int:
    state, status, signal = facts["state"], int(facts["status"]), int(facts["signal"])
    if state != "COMPLETED":
        print(f"Job {job} ended as {state}.", file=sys.stderr)
    if state in _STOPPED_STATES:
        return STOPPED
    return status or (SIGNALLED + signal if signal else FAILED * (state != "COMPLETED"))


class _Log:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path, self._stream, self._copied, self._tail = path, stream, 0, b""

    def copy(self) -> int | None:
        """Pass on what is new. Returns the status, if the script has lately written one."""
        if self._path.is_file():
            with self._path.open("rb") as file:  # Opened anew, so that NFS asks its server.
                file.seek(self._copied)
                news = file.read()
            self._stream.write(news)
            self._stream.flush()
            self._copied, self._tail = self._copied + len(news), (self._tail + news)[-4096:]
        statuses = re.findall(rb"^%s (\d+)" % ENDING.encode(), self._tail, re.MULTILINE)
        return int(statuses[-1]) if statuses else None
