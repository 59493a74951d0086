"""These helpers run a real four-node Slurm cluster on this machine, and jobs on it."""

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
"""The pause before each query of Slurm, so that polling leaves the cores to the job."""


class Slurm:
    """The test cluster whose state is kept in `folder`."""

    def __init__(self, folder):
        state = Path(folder, "mini-slurm.state")
        path = [state / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        self.env = {
            "MINI_SLURM_BASE": folder,
            "SLURM_CONF": str(state / "slurm.conf"),
            "PATH": os.pathsep.join(map(str, path)),
        }

    def call(self, *command, **options):
        """Runs a command in the cluster's environment, and returns its output."""
        options = {"env": os.environ | self.env, "text": True} | options
        return subprocess.check_output(list(map(str, command)), **options)

    def manage(self, *arguments):
        """Runs mini-slurm.sh with arguments such as "up" or "down"."""
        return self.call(SCRIPT, *arguments)

    def submit(self, folder, options, *command, env=()):
        """Starts `clickmill slurm submit` with one core per node, as the nodes share a machine."""
        arguments = "slurm", "submit", "--wait", "--nodes", 4, "--cpus-per-node", 1, *options, "--"
        return Job(self, *arguments, *command, cwd=folder, env=self.env | dict(env))

    def srun(self, folder, options, *command, env=()):
        """Starts a clickmill command with --slurm under `srun`, by default on all four nodes."""
        prefix = "srun", "--nodes=4", *options
        return Job(self, *command, "--slurm", prefix=prefix, cwd=folder, env=self.env | dict(env))

    def sbatch(self, folder, *arguments, env=()):
        """Submits a batch script, checks that its job completes, and returns the job's log."""
        options = {"cwd": folder, "env": os.environ | self.env | dict(env)}
        job = self.call("sbatch", "--parsable", *arguments, **options).strip()
        wait_until(lambda: not self.jobs())
        log = (folder / f"slurm-{job}.out").read_text()
        assert self.state(job) == "COMPLETED", log
        return log

    def jobs(self):
        """Returns the ids of the jobs in the queue."""
        time.sleep(ASK_SECONDS)
        return self.call("squeue", "--noheader", "--format=%i").split()

    def state(self, job):
        """Returns a job's state, such as RUNNING or COMPLETED."""
        time.sleep(ASK_SECONDS)
        return re.search(r"JobState=(\w+)", self.call("scontrol", "show", "job", job))[1]


class Job(Command):
    """A clickmill command that runs as the only job on the test cluster."""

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
        """Waits for the job, checks its status and output, and checks that no process is left."""
        super().finish(None)
        assert status is None or self.process.returncode == status, self.output
        assert "Traceback" not in self.output
        wait_until(lambda: not self.processes(), seconds=30)
        return self

    def on(self, node, role):
        """Returns a node's processes that have a role: rank, scheduler, supervisor or worker."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SLURMD_NODENAME") == node and _role(process) == role:
                    found.append(process)
        return found

    def await_steps(self, base, count=5):
        """Waits until the task journal of `prepare` holds `count` results."""
        self.await_state(lambda: finished_steps(base, "prepare") >= count)

    @contextlib.contextmanager
    def held(self):
        """Suspends all workers within the context, so that the job cannot finish."""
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
