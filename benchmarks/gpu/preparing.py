"""These workloads time `prepare` from each input format, and with an already fitted transform."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.contenders import (
    BASELINE,
    CPU,
    GPU,
    NOT_IF_SHORT,
    Contender,
    Sample,
    Timed,
    judge_ratio,
    missing,
    take_turns,
    without_rapids,
)
from benchmarks.gpu.jobs import output_folder, prepared, run_job
from benchmarks.gpu.outputs import difference
from benchmarks.gpu.trial import TRIAL, prepare_by_trial, without_trial
from benchmarks.gpu.verdicts import Verdicts
from benchmarks.measure import emptied
from benchmarks.processes import CHECKOUT

PEERS = CHECKOUT / "benchmarks/peers"
DUCKDB, DASK_CUDF = "DuckDB", "dask-cudf"
TEXT_RATE, TRANSFORM_RATE, TEXT_RATIO = 20, 30, 1.5
"""These targets are two minimum rates, in RATE_UNIT, and the minimum speedup from text."""
RATE_UNIT = "million rows/s, start-up aside"
PEER_TOLERANCE = 1e-4
"""External programs get this absolute tolerance, as they round logarithms and sums differently."""


def bench_text(bench: Bench, verdicts: Verdicts) -> None:
    """Times `prepare` from text, and checks the GPU's rate and speedup against their targets."""
    timed = _race(bench, verdicts, "text", "prepare from text", _contenders(bench, "text"))
    verdicts.speed(_working_rate(bench, timed.get(GPU)), TEXT_RATE, RATE_UNIT)
    judge_ratio(bench, verdicts, timed, TEXT_RATIO)


def bench_transform(bench: Bench, verdicts: Verdicts) -> None:
    """Times `prepare --transform`, which fits nothing, and checks the GPU's rate."""
    flags = "--transform", prepared(bench, CPU) / "transform"
    contenders = _backends(bench, "transform", bench.raw_days("text"), *flags)
    timed = _race(bench, verdicts, "transform", "prepare --transform", contenders)
    verdicts.speed(_working_rate(bench, timed.get(GPU)), TRANSFORM_RATE, RATE_UNIT)


def bench_form(bench: Bench, verdicts: Verdicts, form: str) -> None:
    """Times `prepare` from gzip or Parquet input. The outputs are checked, but not the speed."""
    _race(bench, verdicts, form, f"prepare from {form}", _contenders(bench, form))


def _backends(bench: Bench, workload: str, *arguments: object) -> list[Contender]:
    """Returns the contenders that run clickmill: the GPU, the CPU and the baseline, if any."""

    def prepare(name: str) -> Sample:
        base = emptied(output_folder(bench, workload, name))
        return run_job(bench, name, base, ["prepare", *arguments])

    contenders = [
        Contender(GPU, partial(prepare, GPU), needs_warm_up=True),
        Contender(CPU, partial(prepare, CPU)),
    ]
    if bench.baseline:
        left_out = _beyond_short_form(bench, workload)
        contenders.append(Contender(BASELINE, partial(prepare, BASELINE), left_out=left_out))
    return contenders


def _contenders(bench: Bench, form: str) -> list[Contender]:
    """Returns clickmill's backends and the external programs that can read this input format."""
    raw = bench.raw_days(form)
    files = sorted(path for path in raw.rglob("[!.]*") if path.is_file())

    def peer(name: str, script: str, mode: str) -> Sample:
        out = emptied(output_folder(bench, form, name)) / "crit_parquet"
        return Sample(bench.run([sys.executable, PEERS / script, mode, out, *files]).seconds)

    contenders = _backends(bench, form, raw)
    on_gpu = partial(Contender, is_peer=True, needs_warm_up=True)
    if form == "text":
        out = output_folder(bench, form, TRIAL) / "crit_parquet"
        trial = partial(prepare_by_trial, bench, files, out)
        contenders.append(on_gpu(TRIAL, trial, left_out=without_trial(bench)))
    duckdb = partial(peer, DUCKDB, "prepare.py", "duckdb")
    left_out = missing("duckdb") or _beyond_short_form(bench, form)
    contenders.append(Contender(DUCKDB, duckdb, is_peer=True, left_out=left_out))
    if form != "gzip":
        dask_cudf = partial(peer, DASK_CUDF, "gpu.py", "prepare")
        left_out = without_rapids(bench, "dask_cudf", "cuml")
        contenders.append(on_gpu(DASK_CUDF, dask_cudf, left_out=left_out))
    return contenders


def _beyond_short_form(bench: Bench, workload: str) -> str | None:
    """Returns the reason to skip a slow contender, which --short runs only on text, or None."""
    return NOT_IF_SHORT if bench.options.short and workload != "text" else None


def _race(
    bench: Bench, verdicts: Verdicts, workload: str, title: str, contenders: list[Contender]
) -> Mapping[str, Timed]:
    """Times the contenders, checks their outputs, prints the table, and returns the timings."""
    timed = take_turns(bench, verdicts, contenders)
    verdicts.table(title, "whole process", "M rows/s", "start-up aside", "output", "stages, s")
    for each in contenders:
        if found := timed.get(each.name):
            working_rate = _working_rate(bench, found)
            verdicts.row(
                each.name,
                found,
                f"{bench.options.rows / found.median().seconds / 1e6:.2f}",
                "" if working_rate is None else f"{working_rate:.2f}",
                _check_output(bench, verdicts, workload, each, has_reference=CPU in timed),
                found.stages,
            )
    for each in contenders:
        if workload != "text" or each.name not in (CPU, BASELINE):  # Later jobs read those two.
            emptied(output_folder(bench, workload, each.name))
    return timed


def _working_rate(bench: Bench, timed: Timed | None) -> float | None:
    """Returns the median rate in millions of rows per second, excluding start-up, or None."""
    seconds = timed.median(lambda each: each.working_seconds or 0).working_seconds if timed else 0
    return bench.options.rows / seconds / 1e6 if seconds else None


def _check_output(
    bench: Bench, verdicts: Verdicts, workload: str, contender: Contender, *, has_reference: bool
) -> str:
    """Compares a contender's last output with the CPU's, and returns the status for the table."""
    if contender.name == CPU:
        return ""
    if not has_reference:
        return "not checked"

    def parquet(name: str) -> Path:
        return output_folder(bench, workload, name) / "crit_parquet"

    try:
        problem = difference(
            parquet(contender.name),
            parquet(CPU),
            tolerance=PEER_TOLERANCE if contender.is_peer else 0,
            is_ordered=contender.name != DUCKDB,  # Its joins may reorder the rows.
        )
    except (OSError, ValueError) as error:
        problem = f"it cannot be read ({error})"
    if problem:
        report = verdicts.note if contender.is_peer else verdicts.fail
        report(f"The output of {contender.name} is not the CPU's: {problem}.")
        return "DIFFERS"
    return "agrees" if contender.is_peer else "equal"
