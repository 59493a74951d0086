"""These helpers run clickmill as users do, and watch its processes and files."""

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
    """A command that runs in the background.

    Its processes carry a marker in their environment, so that they can be found even when orphaned.
    """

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
        """Waits for the command, and checks that it exited with `status` and printed no traceback.

        A `status` of None accepts any exit status.
        """
        try:
            self.stdout, self.stderr = self.process.communicate(timeout=10 * PATIENCE_SECONDS)
        finally:
            self.process.kill()
        assert status is None or self.process.returncode == status, self.stderr
        assert "Traceback" not in self.stderr
        return self

    def processes(self):
        """Returns the command's running processes, including orphans."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def listening_hosts(self):
        """Returns the IP addresses on which the command's processes listen."""
        hosts = set()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections()
                hosts |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        return hosts

    def workers(self):
        """Returns the worker processes, which are the children of the command's supervisors."""
        with contextlib.suppress(psutil.Error):
            supervisors = psutil.Process(self.process.pid).children()
            return [worker for supervisor in supervisors for worker in supervisor.children()]
        return []

    def await_state(self, condition):
        """Waits until `condition()` is true, and fails if the command ends first."""
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.finish(None).stderr


def clickmill_command(*arguments, status=0, **options):
    """Runs clickmill to its end, checks the exit status, and returns the finished `Command`."""
    return Command(*arguments, **options).finish(status)


def kill(processes):
    """Kills the processes, and ignores any that has already ended because another was killed."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def wait_until(condition, seconds=PATIENCE_SECONDS):
    """Polls until `condition()` is true, and fails after `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.003)


def contents(base, names=("crit_parquet", "transform", "stats.json", "clusters")):
    """Returns the SHA-256 of each file at or below `names`, by its path relative to `base`."""
    paths = [path for name in names for path in (base / name, *(base / name).rglob("*"))]
    return {
        str(path.relative_to(base)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
        if path.is_file()
    }


def write_times(folder):
    """Returns the inode and modification time of each file below `folder`, by file name."""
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
    """Returns the text of the workspace's most recently written log."""
    return max(base.glob("runs/*/log.txt"), key=lambda path: path.stat().st_mtime_ns).read_text()
