"""Runs clickmill as users do, and watches its processes and files."""

import contextlib
import hashlib
import os
import subprocess
import sys
import time
import uuid

import psutil

CLICKMILL = [sys.executable, "-m", "clickmill"]
PATIENCE_SECONDS = 120


class Command:
    """Its processes carry a mark in their environment, so they are found even when orphaned."""

    def __init__(self, *arguments, prefix=(), program=CLICKMILL, env=(), **options):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*map(str, prefix), *program, *map(str, arguments)],
            env=os.environ | {"TEST_MARK": self._mark} | dict(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def finish(self, status=0):
        try:
            self.stdout, self.stderr = self.process.communicate(timeout=10 * PATIENCE_SECONDS)
        finally:
            self.process.kill()
        assert status is None or self.process.returncode == status, self.stderr
        assert "Traceback" not in self.stderr
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def listening_hosts(self):
        hosts = set()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections()
                hosts |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        return hosts

    def workers(self):
        with contextlib.suppress(psutil.Error):
            supervisors = psutil.Process(self.process.pid).children()
            return [worker for supervisor in supervisors for worker in supervisor.children()]
        return []

    def await_state(self, condition):
        """Returns while the command is still running."""
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.finish(None).stderr


def clickmill_command(*arguments, status=0, **options):
    return Command(*arguments, **options).finish(status)


def kill(processes):
    """One may end by itself once another is killed."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.003)


def contents(base, names=("crit_parquet", "transform", "stats.json", "clusters")):
    paths = [path for name in names for path in (base / name, *(base / name).rglob("*"))]
    return {
        str(path.relative_to(base)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
        if path.is_file()
    }


def write_times(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def finished_steps(base, job, containing=""):
    """Returns how many results an unfinished job has in its task journal, or 0 if it has none.

    With `containing`, only results with that text count, such as the suffix of a file they wrote.
    """
    try:
        journal = (base / ".clickmill/drafts" / job / "ledger.jsonl").read_bytes()
    except FileNotFoundError:
        return 0
    return sum(containing.encode() in line for line in journal.splitlines() if line)


def last_log(base):
    return max(base.glob("runs/*/log.txt"), key=lambda path: path.stat().st_mtime_ns).read_text()
