"""Runs examples/daily_loop.py for two synthetic weeks, under a server that takes requests.

The catalogue of the log drifts: every day some items appear and others fade. One day is corrupt.
The same days also go through the loop with a frozen vocabulary, and both final models are judged on
a day that neither has seen. With --kills, the growing loop is killed at random moments too.

    python -m benchmarks.daily_loop --data DIR
"""

import argparse
import datetime
import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

import clickmill

SCRIPT = Path(__file__).parents[1] / "examples/daily_loop.py"
MODEL = "deepfm"
SCHEMA = """\
format = 1

[columns]
clicked = { role = "label" }
price = { role = "numeric" }
user = { role = "category" }
item = { role = "category" }
"""
USERS = 300
LIVE_ITEMS = 300
NEW_ITEMS_PER_DAY = 20
REQUEST = {
    "inputs": [
        {"name": "price", "datatype": "FP64", "shape": [1], "data": [9.5]},
        {"name": "user", "datatype": "BYTES", "shape": [1], "data": ["u1"]},
        {"name": "item", "datatype": "BYTES", "shape": [1], "data": ["i400"]},
    ]
}


def day_name(number):
    return (datetime.date(2026, 3, 1) + datetime.timedelta(number)).isoformat()


def make_day(number, row_count, corruption=None):
    """Returns a day's rows. The drift check sees the corruption "columns", but not "labels"."""
    effects = np.random.default_rng(0).normal(size=100_000)
    generator = np.random.default_rng([1, number])
    users = generator.integers(USERS, size=row_count)
    items = generator.integers(LIVE_ITEMS, size=row_count) + NEW_ITEMS_PER_DAY * number
    prices = generator.lognormal(2, 0.7, row_count).round(2)
    logits = -1 + 0.5 * effects[-1 - users] + 1.2 * effects[items] - 0.4 * np.log(prices)
    clicked = (generator.random(row_count) < 1 / (1 + np.exp(-logits))).astype(int)
    rows = pd.DataFrame({"clicked": clicked, "price": prices})
    rows["user"] = np.char.add("u", users.astype(str))
    rows["item"] = np.char.add("i", items.astype(str))
    if corruption == "labels":
        rows["clicked"] = generator.permutation(clicked)
    elif corruption == "columns":
        rows = rows.rename(columns={"user": "item", "item": "user"})
    return rows


@dataclass
class Traffic:
    """What the clients of the server have seen since a model was first ready."""

    statuses: Counter = field(default_factory=Counter)
    versions: set = field(default_factory=set)


@contextmanager
def served(workspace, pause_seconds=0.02):
    """Serves the workspace on loopback, sends it requests, and yields the growing `Traffic`."""
    workspace.mkdir(parents=True)
    command = [sys.executable, "-m", "clickmill", "serve", "--base-dir", workspace, "--port", "0"]
    log = workspace.with_name(f"{workspace.name}-server.log")
    traffic, over = Traffic(), threading.Event()
    with log.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as server:
        while not (match := re.search(r"Listening on http://(\S+)", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.05)

        def ask():
            while not over.wait(pause_seconds):
                try:
                    with closing(http.client.HTTPConnection(match[1], timeout=30)) as connection:
                        connection.request("POST", f"/v2/models/{MODEL}/infer", json.dumps(REQUEST))
                        reply = connection.getresponse()
                        status, content = reply.status, json.loads(reply.read())
                except (OSError, http.client.HTTPException) as error:
                    status = type(error).__name__
                if status == 200:
                    traffic.versions.add(int(content["model_version"]))
                if traffic.versions:
                    traffic.statuses[status] += 1

        client = threading.Thread(target=ask)
        client.start()
        try:
            yield traffic
        finally:
            over.set()
            client.join()
            server.terminate()


def run_script(folder, workspace, flags, kill_after=None):
    """Runs the loop once, and returns its status, or None if it was killed after those seconds."""
    command = [sys.executable, SCRIPT, folder / "logs", workspace, *flags]
    command += ["--schema", folder / "schema.toml"]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return process.wait(kill_after)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            return None


@dataclass
class Outcome:
    """What one loop did."""

    statuses: list = field(default_factory=list)
    """The script's exit status on each day."""
    seconds: list = field(default_factory=list)
    kills: int = 0
    learned_days: dict = field(default_factory=dict)
    """The days that each version, with its ancestors, has learned from."""
    traffic: Traffic = None


def run_loop(folder, name, days, *, frozen=False, kills_per_day=0):
    """Feeds the days to the script one at a time, under a server, and returns the `Outcome`."""
    shutil.rmtree(folder / "logs", ignore_errors=True)
    (folder / "logs").mkdir(parents=True)
    (folder / "schema.toml").write_text(SCHEMA)
    workspace, flags = folder / name, ["--frozen"] if frozen else []
    outcome, generator = Outcome(), random.Random(0)
    with served(workspace) as outcome.traffic:
        for number, rows in enumerate(days):
            rows.to_csv(folder / "logs" / f"{day_name(number)}.csv", index=False)
            status = None
            for _ in range(kills_per_day):
                longest = max(outcome.seconds, default=2)
                status = run_script(folder, workspace, flags, generator.uniform(0.3, longest))
                if status is not None:
                    break
                outcome.kills += 1
            if status is None:
                started_at = time.monotonic()
                status = run_script(folder, workspace, flags)
                outcome.seconds.append(time.monotonic() - started_at)
            outcome.statuses.append(status)
            for path in workspace.glob(f"models/{MODEL}/[0-9]*/model.json"):
                days_by_key = json.loads(path.read_text())["days"]
                outcome.learned_days[int(path.parent.name)] = set(days_by_key.values())
        time.sleep(1)  # The server gets the time to switch once more.
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("bench-data"))
    parser.add_argument("--days", type=int, default=14)
    parser.add_argument("--rows", type=int, default=50_000, help="The rows of each day.")
    parser.add_argument("--corruption", choices=["labels", "columns"], default="labels")
    parser.add_argument(
        "--kills", type=int, default=0, help="Kill each day's run up to this often."
    )
    arguments = parser.parse_args()
    folder = arguments.data.absolute() / "daily-loop"
    shutil.rmtree(folder, ignore_errors=True)
    corrupt = arguments.days // 2
    days = [
        make_day(number, arguments.rows, arguments.corruption if number == corrupt else None)
        for number in range(arguments.days)
    ]
    outcomes = {
        "growing": run_loop(folder, "growing", days, kills_per_day=arguments.kills),
        "frozen": run_loop(folder, "frozen", days, frozen=True),
    }

    next_day = folder / "next.csv"
    make_day(arguments.days, arguments.rows).to_csv(next_day, index=False)
    models = [folder / name / "models" / MODEL for name in ("frozen", "growing")]
    result = clickmill.evaluate(models, base_dir=folder / "growing", input=next_day, quiet=True)
    aucs = dict(zip(["frozen", "growing"], result.models.values(), strict=True))
    print(
        "\n| Loop | Requests | Failed | Versions served | With the corrupt day | Kills | Next AUC |"
    )
    print("|---|---|---|---|---|---|---|")
    is_sound = True
    for name, outcome in outcomes.items():
        traffic = outcome.traffic
        failed = traffic.statuses.total() - traffic.statuses[200]
        tainted = sum(day_name(corrupt) in outcome.learned_days[each] for each in traffic.versions)
        cells = (
            name,
            traffic.statuses.total(),
            failed,
            len(traffic.versions),
            tainted,
            outcome.kills,
        )
        print(f"| {' | '.join(map(str, cells))} | {aucs[name].auc:.4f} |")
        is_sound &= not failed and not tainted and set(outcome.statuses) <= {0, 3}
    for name, outcome in outcomes.items():
        seconds = " ".join(f"{each:.1f}" for each in outcome.seconds)
        print(f"\n{name}: exit statuses {outcome.statuses}, seconds {seconds}")
    [difference] = result.differences
    low, high = difference.auc_interval
    print(f"\nGrowing gains {difference.auc:.4f} of AUC ({low:.4f} to {high:.4f}).")
    return 0 if is_sound and low > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
