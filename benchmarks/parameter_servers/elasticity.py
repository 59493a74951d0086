"""This benchmark kills and adds the workers of a Dask cluster on loopback, while a model trains."""

import json
import random
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.measure import Report
from benchmarks.parameter_servers.runs import prepared, train_command

EVENTS = 20
FLAGS = "--strategy=ps --workers=2 --epochs=3 --patience=100"
CLOSED = "--host 127.0.0.1 --no-dashboard --preload clickmill.runtime.without_http"
DASK = [sys.executable, "-m", "dask"]


class Cluster:
    """A scheduler, two workers for servers, and a changing number for trainers."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._stack = stack
        self.file = folder / "scheduler.json"
        self.file.unlink(missing_ok=True)
        self._start("scheduler", "--port=0 --dashboard-address=127.0.0.1:0")
        self.servers = [self.add("--resources=parameter-server=1") for _ in range(2)]
        self.trainers = [self.add() for _ in range(2)]

    def add(self, flags: str = "") -> subprocess.Popen:
        """Starts a worker."""
        own = "--no-nanny --nthreads=1 --memory-limit=0 --dashboard-address=127.0.0.1:0"
        return self._start("worker", f"{own} {flags}")

    def _start(self, role: str, flags: str) -> subprocess.Popen:
        command = [*DASK, role, "--scheduler-file", self.file, *f"{CLOSED} {flags}".split()]
        process = self._stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self._stack.callback(process.kill)
        return process


def steps_done(base: Path) -> int:
    """Returns the step of the run's last checkpoint."""
    for path in base.glob(".clickmill/training/*/state.json"):
        with suppress(OSError):
            return json.loads(path.read_text())["step"]
    return 0


def train_on_cluster(base: Path, event_count: int) -> tuple[dict, list[str]]:
    """Returns the result of a run, and the events that happened during it."""
    generator, events = random.Random(0), []
    with ExitStack() as stack:
        cluster = Cluster(base, stack)
        while not cluster.file.exists():
            time.sleep(0.1)
        time.sleep(5)  # The workers for servers get the time to join.
        command = train_command(base, f"{FLAGS} --scheduler={cluster.file}")
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        while not steps_done(base) and process.poll() is None:
            time.sleep(0.2)
        while event_count and len(events) <= event_count and process.poll() is None:
            trainers = cluster.trainers
            if len(events) == event_count // 2:
                cluster.servers.pop().kill()
                events.append("server")
            elif len(trainers) < 2 or (len(trainers) < 4 and generator.random() < 0.5):
                trainers.append(cluster.add())
                events.append("added")
            else:
                trainers.pop(generator.randrange(len(trainers))).kill()
                events.append("killed")
            time.sleep(generator.uniform(1, 4))
        return json.loads(process.stdout.read()), events


def elasticity(data: Path, report: Report) -> None:
    """Compares a calm run to one with twenty kills and additions of trainers, and a lost server."""
    base = prepared(data, 500_000)
    calm, _ = train_on_cluster(base, 0)
    shaken, events = train_on_cluster(base, EVENTS)
    log = max(base.glob("runs/*/log.txt"), key=lambda path: path.stat().st_mtime).read_text()
    lost = len(re.findall(r"Trainer \d+ on \S+ was lost", log))
    report.table("Run", "Killed", "Noticed", "Added", "Servers killed", "AUC", "Seconds")
    report.row("calm", 0, 0, 0, 0, f"{calm['auc']:.4f}", f"{calm['seconds']:.0f}")
    report.row(
        "shaken",
        events.count("killed"),
        lost,
        report.judge(str(events.count("added")), met=len(events) > EVENTS),
        events.count("server"),
        report.judge(f"{shaken['auc']:.4f}", met=abs(shaken["auc"] - calm["auc"]) <= 0.003),
        f"{shaken['seconds']:.0f}",
    )
