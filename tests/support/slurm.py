"""A real four-node Slurm on this machine, and the jobs that tests give it."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.commands import Command, finished_steps, wait_until

SCRIPT = Path(__file__).parent.parent / "runtime/slurm/mini-slurm.sh"
NODES = [f"node{n}" for n in range(1, 5)]
ASK_SECONDS = 0.2
"""Tests ask in loops, which must leave the cores to the job."""


class Slurm:
    def __init__(self, folder):
        state = Path(folder, "mini-slurm.state")
        path = [state / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        self.env = {
            "MINI_SLURM_BASE": folder,
            "SLURM_CONF": str(state / "slurm.conf"),
            "PATH": os.pathsep.join(map(str, path)),
        }

    def call(self, *command, **options):
        options = {"env": os.environ | self.env, "text": True} | options
        return subprocess.check_output(list(map(str, command)), **options)

    def manage(self, *arguments):
        return self.call(SCRIPT, *arguments)

    def submit(self, folder, options, *command, env=()):
        """One core a node, as four nodes share this machine's."""
        arguments = "slurm", "submit", "--wait", "--nodes", 4, "--cpus-per-node", 1, *options, "--"
        return Job(self, *arguments, *command, cwd=folder, env=self.env | dict(env))

    def srun(self, folder, options, *command, env=()):
        prefix = "srun", "--nodes=4", *options
        return Job(self, *command, "--slurm", prefix=prefix, cwd=folder, env=self.env | dict(env))

    def sbatch(self, folder, *arguments, env=()):
        """Returns the log of the job, which must succeed."""
        options = {"cwd": folder, "env": os.environ | self.env | dict(env)}
        job = self.call("sbatch", "--parsable", *arguments, **options).strip()
        wait_until(lambda: not self.jobs())
        log = (folder / f"slurm-{job}.out").read_text()
        assert self.state(job) == "COMPLETED", log
        return log

    def jobs(self):
        time.sleep(ASK_SECONDS)
        return self.call("squeue", "--noheader", "--format=%i").split()

    def state(self, job):
        time.sleep(ASK_SECONDS)
        return re.search(r"JobState=(\w+)", self.call("scontrol", "show", "job", job))[1]


class Job(Command):
    def __init__(self, slurm, *arguments, **options):
        super().__init__(*arguments, **options)
        self._slurm = slurm

    @property
    def id(self):
        [job] = self._slurm.jobs()
        return job

    @property
    def output(self):
        return self.stdout + self.stderr

    def finish(self, status=0):
        super().finish(None)
        assert status is None or self.process.returncode == status, self.output
        assert "Traceback" not in self.output
        wait_until(lambda: not self.processes(), seconds=30)
        return self

    def on(self, node, role):
        """The processes of a role: rank, scheduler, supervisor or worker."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SLURMD_NODENAME") == node and _role(process) == role:
                    found.append(process)
        return found

    def await_steps(self, base, count=5):
        """Returns once the job is well under way."""
        self.await_state(lambda: finished_steps(base, "prepare") >= count)

    @contextlib.contextmanager
    def held(self):
        """While this lasts, the job cannot finish."""
        workers = [worker for node in NODES for worker in self.on(node, "worker")]
        for worker in workers:
            worker.suspend()
        time.sleep(0.1)
        try:
            yield
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.resume()


def _role(process):
    command = process.cmdline()
    if not command or "python" not in command[0]:
        return None
    if command[-1].startswith("clickmill.") and "clickmill.runtime.supervisor" in command:
        return "worker" if process.parent().cmdline() == command else "supervisor"
    return "scheduler" if "clickmill.runtime.slurm.scheduler" in command else "rank"
