"""The daily loop, for cron or a Kubernetes CronJob: python daily_loop.py LOGS WORKSPACE

LOGS has one file or folder for each day, and their names sort by time, such as 2026-03-01.csv. The
model learns from each day once the next one is there to judge the result, so a day with wrong
labels cannot vouch for itself. It is safe to kill this script at any point and to run it again.

The exit status is 3 if a day was refused or a version was held back.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import clickmill

MODEL = "deepfm"
KEPT_DAYS = 7
KEPT_VERSIONS = 5
DRIFT_LIMITS: dict[str, Any] = {}
"""Set limits of `clickmill.stats` here, such as max_psi, if your days vary more than they allow."""


def add_day(day: Path, work: Path, schema: str | None, grow: bool) -> bool:
    """Takes one day through the loop, and returns whether all went well."""
    try:
        stats = clickmill.stats(day, base_dir=work, schema=schema, quiet=True, **DRIFT_LIMITS)
    except clickmill.DataError as error:
        print(f"{day.name} is refused. {error}")
        return False
    try:
        if stats.crossed:
            raise clickmill.DataError(" ".join(stats.crossed))
        days = clickmill.prepare(base_dir=work, grow=grow, keep_last=KEPT_DAYS, quiet=True).days
        is_sound = len(days) == 1 or train(work, train_day=days[-2], valid_day=days[-1])
    except clickmill.DataError as error:  # `train` refuses a copy of the day before, for example.
        clickmill.prepare(base_dir=work, drop=stats.days[-1], quiet=True)
        print(f"{day.name} is refused. {error}")
        return False
    return is_sound


def train(work: Path, train_day: str, valid_day: str) -> bool:
    """Continues the live model, unless that was done before a kill. Returns if it went live."""
    listed = clickmill.list_models(base_dir=work).models.values()
    versions = [each for each in listed if each.name == MODEL]
    done = [each for each in versions if each.valid_days == (valid_day,)]
    is_held_back = any(each.held_back for each in done)
    if not done:
        trained = clickmill.train(
            base_dir=work,
            model=MODEL,
            from_model=MODEL if any(each.state == "live" for each in versions) else None,
            train_days=train_day,
            valid_days=valid_day,
            quiet=True,
        )
        is_held_back = trained.held_back
        print(f"{MODEL}/{trained.version} is {trained.state}. {trained.comparison or ''}")
    clickmill.list_models(base_dir=work, model=MODEL, keep=KEPT_VERSIONS)
    return not is_held_back


def time_order(path: Path) -> str:
    """Returns a sort key under which day_10 follows day_9."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), path.name)


def main() -> int:
    """Adds each day that is not finished yet, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--schema", help="Read the logs with this schema instead of Criteo's.")
    parser.add_argument("--frozen", action="store_true", help="Keep the first day's vocabulary.")
    arguments = parser.parse_args()

    finished = arguments.workspace / "finished_days"
    finished.mkdir(parents=True, exist_ok=True)
    newest = max(map(time_order, finished.iterdir()), default="")
    status = 0
    for day in sorted(arguments.logs.glob("[!._]*"), key=time_order):
        if (finished / day.name).exists():
            continue
        if time_order(day) < newest:
            print(f"{day.name} is refused. It came after a later day.")
            status = 3
        elif not add_day(day, arguments.workspace, arguments.schema, not arguments.frozen):
            status = 3
        (finished / day.name).touch()
    return status


if __name__ == "__main__":
    sys.exit(main())
