"""The daily loop, for cron or a Kubernetes CronJob: python daily_loop.py LOGS WORKSPACE

LOGS has one file or folder for each day, and their names sort by time, such as 2026-03-01.csv. The
model learns from each day once the next one is there to judge the result, so a day with wrong
labels cannot vouch for itself. It is safe to kill this script at any point and to run it again.

The exit status is 3 if a day was refused or a version was held back.
"""

import argparse
import sys
from pathlib import Path

import clickmill

MODEL = "deepfm"
KEPT_DAYS = 7
KEPT_VERSIONS = 5


def add_day(day: Path, work: Path, schema: str | None, grow: bool) -> bool:
    """Takes one day through the loop, and returns whether all went well."""
    try:
        stats = clickmill.stats(day, base_dir=work, schema=schema, quiet=True)
    except clickmill.DataError as error:
        print(f"{day.name} is refused. {error}")
        return False
    if stats.crossed:
        clickmill.prepare(base_dir=work, drop=stats.days[-1], quiet=True)
        print(f"{day.name} is refused. {' '.join(stats.crossed)}")
        return False

    days = clickmill.prepare(base_dir=work, grow=grow, keep_last=KEPT_DAYS, quiet=True).days
    if len(days) == 1:
        return True
    listed = clickmill.list_models(base_dir=work).models.values()
    versions = [each for each in listed if each.name == MODEL]
    done = [each for each in versions if each.valid_days == days[-1:]]  # That is so after a kill.
    is_held_back = any(each.held_back for each in done)
    if not done:
        trained = clickmill.train(
            base_dir=work,
            model=MODEL,
            from_model=MODEL if any(each.state == "live" for each in versions) else None,
            train_days=days[-2],
            valid_days=days[-1],
            quiet=True,
        )
        is_held_back = trained.held_back
        print(f"{MODEL}/{trained.version} is {trained.state}. {trained.comparison or ''}")
    clickmill.list_models(base_dir=work, model=MODEL, keep=KEPT_VERSIONS)
    return not is_held_back


def main() -> int:
    """Adds each day that follows the last finished one, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--schema", help="Read the logs with this schema instead of Criteo's.")
    parser.add_argument("--frozen", action="store_true", help="Keep the first day's vocabulary.")
    arguments = parser.parse_args()

    finished = arguments.workspace / "finished_days"
    finished.mkdir(parents=True, exist_ok=True)
    last_name = max((path.name for path in finished.iterdir()), default="")
    status = 0
    for day in sorted(arguments.logs.glob("[!._]*")):
        if day.name > last_name:
            if not add_day(day, arguments.workspace, arguments.schema, not arguments.frozen):
                status = 3
            (finished / day.name).touch()
    return status


if __name__ == "__main__":
    sys.exit(main())
