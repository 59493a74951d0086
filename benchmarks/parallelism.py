"""These benchmarks show how well a job uses the machine's cores."""

import argparse
import json
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from isal import igzip

from benchmarks.inputs import DAYS, all_rows
from benchmarks.measure import (
    CLICKMILL,
    Report,
    Run,
    check_same_rows,
    emptied,
    run,
    side_by_side,
    usable_cores,
)

MAX_SERIAL_SHARE = 0.05
"""Start-up, exit and a job's serial time must add up to less than this share of the process."""
MIN_BUSY_CORES = 1.6
"""One gzip day must keep this many cores busy. On two cores, that is out of reach if the day is
read by one of them.
"""
RESULT_FOLDERS = "crit_parquet", "transform"


@dataclass(frozen=True)
class SerialTime:
    """One run's wall-clock time, and the parts of it that more cores would not shorten."""

    seconds: float
    outside_job: float
    """These seconds pass before the session opens and after it ends: start-up and exit."""
    within_job: float
    """During these seconds of the session, fewer than two tasks ran."""
    idle_share: float
    """The cores had no work for this share of their time. It does not rely on the run record."""

    @property
    def share(self) -> float:
        """Returns the serial share of the whole process."""
        return (self.outside_job + self.within_job) / self.seconds


def serial_time(timed: Run, base: Path, cores: int) -> SerialTime:
    """Combines a run's measurements with its record, which must be the only one in `base`."""
    [path] = base.glob("runs/*/run.json")
    record = json.loads(path.read_text())
    if record["serial_seconds"] is None:
        sys.exit(f"{path} has no serial time, because the tasks ran in other processes.")
    return SerialTime(
        seconds=timed.seconds,
        outside_job=timed.seconds - record["total_seconds"],
        within_job=record["serial_seconds"],
        idle_share=1 - timed.cpu_seconds / (cores * timed.seconds),
    )


def _prepare(raw: Path, base: Path, watch: bool, flags: tuple[object, ...] = ()) -> Run:
    command = [*CLICKMILL, "prepare", raw, "--base-dir", emptied(base), *flags, "--quiet"]
    return run(command, watch=watch)


def _cluster(base: Path, watch: bool) -> Run:
    emptied(base / "clusters")
    emptied(base / "runs")
    return run([*CLICKMILL, "cluster", "-k", 64, "--base-dir", base, "--quiet"], watch=watch)


def bench_serial(options: argparse.Namespace, report: Report) -> None:
    """Reports the serial share of `prepare` and `cluster`, with start-up and exit counted in.

    Each row of the table shows one run, the one with the median share, so that its figures add up.
    """
    report.table(
        "serial time of",
        "whole process",
        "start-up and exit",
        "within the job",
        "share of both",
        f"idle share of {usable_cores()} cores",
    )
    base = options.data / "out-clickmill"
    jobs = {
        "prepare from text": partial(_prepare, all_rows(options, "text"), base),
        "prepare from parquet": partial(_prepare, all_rows(options, "parquet"), base),
        "cluster -k 64": partial(_cluster, base),  # It clusters what the last `prepare` left.
    }
    for name, job in jobs.items():
        job(watch=False)  # This warms the caches.
        runs = [serial_time(job(watch=False), base, usable_cores()) for _ in range(options.repeats)]
        median = sorted(runs, key=lambda each: each.share)[len(runs) // 2]
        share = f"{median.share:.1%} (target under {MAX_SERIAL_SHARE:.0%})"
        report.row(
            name,
            f"{median.seconds:.2f} s",
            f"{median.outside_job:.2f} s",
            f"{median.within_job:.2f} s",
            report.judge(share, met=median.share < MAX_SERIAL_SHARE),
            f"{median.idle_share:.1%}",
        )


def joined(raw: Path, folder: Path) -> Path:
    """Writes the gzip days in `raw` to a new folder as one day, and returns its path.

    The text is compressed again, because joined archives could be decompressed side by side.
    """
    folder.mkdir(parents=True)
    with igzip.open(folder / "day_0.gz", "wb") as whole:
        for path in sorted(raw.glob("day_*.gz")):
            with igzip.open(path, "rb") as day:
                shutil.copyfileobj(day, whole)
    return folder


def bench_gzip_day(options: argparse.Namespace, report: Report) -> None:
    """Times `prepare` on one gzip day, and on the same rows in several gzip days.

    Both inputs must give identical prepared rows.
    """
    cores = usable_cores()
    split = all_rows(options, "gzip")
    whole = joined(split, emptied(options.data / "gzip-day"))
    outputs = options.data / "out-one-day", options.data / "out-clickmill"
    contenders = {
        "one": partial(_prepare, whole, outputs[0]),
        "several": partial(_prepare, split, outputs[1]),
    }
    one, several = side_by_side(contenders, options.repeats).values()
    check_same_rows(*(base / "crit_parquet" for base in outputs), tolerance=0)
    busy = f"{one.busy_cores:.2f} (target {MIN_BUSY_CORES})"
    report.table("prepare from", "time", f"CPU time / wall time, on {cores} cores", "peak GB")
    report.row(
        "1 gzip day",
        one,
        report.judge(busy, met=one.busy_cores >= MIN_BUSY_CORES),
        report.judge_memory(one),
    )
    report.row(
        f"{DAYS} gzip days", several, f"{several.busy_cores:.2f}", report.judge_memory(several)
    )
    emptied(whole)
    emptied(outputs[0])


def check_same_files(first: Path, second: Path) -> None:
    """Asserts that two folders hold files with the same names and the same bytes."""
    names, other_names = (
        {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
        for folder in (first, second)
    )
    assert names, f"{first} has no files."
    assert names == other_names, f"Only one folder has {min(names ^ other_names)}."
    for name in sorted(names):
        assert (first / name).read_bytes() == (second / name).read_bytes(), f"{name} differs."


def bench_threads(options: argparse.Namespace, report: Report) -> None:
    """Times `prepare` on the threads of one process, and on one Dask process for each core.

    Both must write the same bytes. There is no speed target.
    """
    cores = usable_cores()
    report.table("prepare from", "threads", f"--workers {cores}", "ratio", "peak GB", "files")
    raw = all_rows(options, "text")
    outputs = options.data / "out-clickmill", options.data / "out-workers"
    contenders = {
        "threads": partial(_prepare, raw, outputs[0]),
        "workers": partial(_prepare, raw, outputs[1], flags=("--workers", cores)),
    }
    threads, workers = side_by_side(contenders, options.repeats).values()
    for name in RESULT_FOLDERS:
        check_same_files(outputs[0] / name, outputs[1] / name)
    ratio = f"{workers.seconds / threads.seconds:.2f}x"
    report.row("text", threads, workers, ratio, report.judge_memory(threads, workers), "identical")
    emptied(outputs[1])
