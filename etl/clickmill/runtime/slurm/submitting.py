"""This module submits a batch script and follows its job. It does not need Slurm's accounting."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from clickmill.errors import ResourceError
from clickmill.runtime.slurm.batch import STATUS_LINE_PREFIX

FAILED = 1
STOPPED = 75
"""The exit status of a job that was stopped, and that the same command continues."""
SIGNAL_STATUS_BASE = 128
"""As in a shell, a job that signal N killed has this status plus N."""

LOG_POLL_SECONDS = 0.25
LOG_TAIL_BYTES = 4096
"""How much of the end of a log is searched for the script's status line."""
MIN_QUERY_SECONDS = 1.0
MAX_QUERY_SECONDS = 15.0
QUERY_BACKOFF = 1.1
"""Slurm's controller serves a whole site, so the interval between queries grows by this factor."""
MAX_FAILED_QUERIES = 40

_STOPPED_STATES = "CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE"
_FINAL_STATES = *_STOPPED_STATES, "COMPLETED", "FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"


@dataclass(frozen=True)
class SlurmJob:
    """A job that sbatch has accepted."""

    id: str
    cluster: str | None = None
    """The cluster that took the job, if sbatch named one, as it does with --clusters."""

    def command(self, program: str, *arguments: str) -> list[str]:
        """Returns the command line that applies one of Slurm's programs to this job."""
        cluster_option = [f"--clusters={self.cluster}"] if self.cluster else []
        return [program, *cluster_option, *arguments, self.id]


def submit(script: str) -> SlurmJob:
    """Submits the text of a batch script. Raises ResourceError if sbatch is missing or refuses."""
    try:
        result = subprocess.run(
            ["sbatch", "--parsable"], input=script, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise ResourceError(
            "sbatch is not on the PATH.\nSubmit from a login node, or copy the output of "
            "`clickmill slurm script` there."
        ) from None
    match = re.search(r"^(\d+)(?:;(\S+))?$", result.stdout, re.MULTILINE)
    if result.returncode or not match:
        raise ResourceError(
            f"sbatch refused the job:\n{(result.stderr or result.stdout).strip()}\n"
            "`clickmill slurm script` shows the script. --drop-sbatch and --sbatch change its "
            "#SBATCH lines."
        )
    sys.stderr.write(result.stderr)
    return SlurmJob(id=match[1], cluster=match[2])


def describe(job: SlurmJob) -> dict[str, str] | None:
    """Returns what scontrol says about the job, or None if Slurm does not answer.

    The keys are "state", "reason", "status" and "signal", and the log paths "StdOut" and "StdErr"
    if Slurm gives them.
    """
    command = job.command("scontrol", "show", "job")
    output = subprocess.run(command, capture_output=True, text=True).stdout
    state = re.search(r"^\s*JobState=(\w+) Reason=(\S+)", output, re.MULTILINE)
    exit_code = re.search(r"Reboot=\d+ ExitCode=(\d+):(\d+)", output)
    if not state or not exit_code:
        return None
    info = {"state": state[1], "reason": state[2], "status": exit_code[1], "signal": exit_code[2]}
    for name, path in re.findall(r"^\s*(StdOut|StdErr)=(.*)$", output, re.MULTILINE):
        info[name] = path.replace("%j", job.id)
    return info


def follow(job: SlurmJob) -> int:
    """Copies the job's output as it appears, through any requeue, and returns its exit status."""
    logs = _JobLogs()
    query_seconds = MIN_QUERY_SECONDS
    failed_queries = 0
    shown_reason = None
    while True:
        info = describe(job)
        if info is None:
            failed_queries += 1
            if failed_queries > MAX_FAILED_QUERIES:
                raise ResourceError(f"Slurm no longer answers about job {job.id}.\nSee its log.")
            info = {}
        else:
            failed_queries = 0
        logs.add_paths(info)
        logged_statuses = logs.copy_new_output()

        state = info.get("state")
        if state in _FINAL_STATES:
            return _exit_status(info, job)
        if state == "COMPLETING":
            # A job with a lost node stays in this state until Slurm gives the node up, so the
            # script's own status counts. A stopped job may yet be requeued.
            for status in logged_statuses:
                if status is not None and status != STOPPED:
                    return status
        if state == "PENDING" and info["reason"] not in ("None", shown_reason):
            shown_reason = info["reason"]
            print(f"Job {job.id} is waiting: {shown_reason}.", file=sys.stderr, flush=True)

        for _ in range(int(query_seconds / LOG_POLL_SECONDS)):
            time.sleep(LOG_POLL_SECONDS)
            if logs.copy_new_output() != logged_statuses:  # The script may have just ended.
                query_seconds = MIN_QUERY_SECONDS
                break
        query_seconds = min(MAX_QUERY_SECONDS, query_seconds * QUERY_BACKOFF)


def _exit_status(info: dict[str, str], job: SlurmJob) -> int:
    """Returns the exit status for a job in a final state, and reports any state but success."""
    state = info["state"]
    if state != "COMPLETED":
        print(f"Job {job.id} ended as {state}.", file=sys.stderr)
    if state in _STOPPED_STATES:
        return STOPPED
    if status := int(info["status"]):
        return status
    if signal_number := int(info["signal"]):
        return SIGNAL_STATUS_BASE + signal_number
    return 0 if state == "COMPLETED" else FAILED


class _LogFollower:
    """An object that copies a growing log file to a stream, as `tail -f` does."""

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path = path
        self._stream = stream
        self._offset = 0
        self._tail = b""

    def copy_new_output(self) -> int | None:
        """Copies what is new. Returns the script's status, if one is near the end of the log."""
        if self._path.is_file():
            with self._path.open("rb") as file:  # Opening it again makes NFS ask its server.
                file.seek(self._offset)
                output = file.read()
            self._stream.write(output)
            self._stream.flush()
            self._offset += len(output)
            self._tail = (self._tail + output)[-LOG_TAIL_BYTES:]
        pattern = rb"^%s (\d+)" % STATUS_LINE_PREFIX.encode()
        statuses = re.findall(pattern, self._tail, re.MULTILINE)
        return int(statuses[-1]) if statuses else None


class _JobLogs:
    """The followers of a job's log files. If stdout and stderr share a file, it is copied once."""

    def __init__(self) -> None:
        self._follower_by_path: dict[str, _LogFollower] = {}

    def add_paths(self, info: dict[str, str]) -> None:
        """Starts to follow any new log that a result of `describe` names."""
        for name, stream in ("StdOut", sys.stdout.buffer), ("StdErr", sys.stderr.buffer):
            if path := info.get(name):
                self._follower_by_path.setdefault(path, _LogFollower(Path(path), stream))

    def copy_new_output(self) -> list[int | None]:
        """Copies what is new in every log, and returns the status that each log ends with."""
        return [follower.copy_new_output() for follower in self._follower_by_path.values()]
