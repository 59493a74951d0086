"""This workload times `cluster -k 64`, and compares each fit's inertia with the CPU backend's."""

import json
import sys
from dataclasses import replace
from functools import partial

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.contenders import (
    BASELINE,
    CPU,
    GPU,
    NOT_IF_SHORT,
    Contender,
    Sample,
    judge_ratio,
    take_turns,
    without_rapids,
)
from benchmarks.gpu.jobs import prepared, run_job
from benchmarks.gpu.outputs import inertias
from benchmarks.gpu.verdicts import Verdicts
from benchmarks.processes import CHECKOUT

PEER = CHECKOUT / "benchmarks/peers/gpu.py"
CLUSTERS, RATIO, INERTIA_MARGIN = 64, 10, 0.01
"""RATIO is the minimum speedup, and INERTIA_MARGIN is the fraction by which inertias may differ."""
CUML_SOLVER, PLAIN_CUML = "GPU, --solver cuml", "plain cuML"


def bench_cluster(bench: Bench, verdicts: Verdicts) -> None:
    """Times KMeans on the GPU, on the CPU and in cuML, and checks the GPU's speedup and inertia.

    Every inertia is recomputed from the fitted centers over the same prepared rows.
    """
    parquet = prepared(bench, CPU) / "crit_parquet"
    timed = take_turns(bench, verdicts, _contenders(bench))
    fits = {name: each.median().result for name, each in timed.items()}
    centers = [fit["centers"] for fit in fits.values()]
    found = dict(zip(fits, inertias(parquet, centers), strict=True))
    reference = found.get(CPU) or found.get(BASELINE)
    excess = {name: each / reference - 1 for name, each in found.items()} if reference else {}
    verdicts.table(f"cluster -k {CLUSTERS}", "whole process", "iterations", "inertia", "stages, s")
    for name, each in timed.items():
        verdicts.row(name, each, fits[name]["iterations"], f"{found[name]:,.0f}", each.stages)
    judge_ratio(bench, verdicts, timed, RATIO)
    verdicts.within("The GPU's inertia", excess.get(GPU), INERTIA_MARGIN, ".2%")
    if CUML_SOLVER in timed:
        what = "The inertia of --solver cuml"
        verdicts.within(what, excess.get(CUML_SOLVER), INERTIA_MARGIN, ".2%")


def _contenders(bench: Bench) -> list[Contender]:
    def cluster(name: str, *flags: str) -> Sample:
        base = prepared(bench, BASELINE if name == BASELINE else CPU)
        fit = base / "clusters/kmeans.json"
        fit.unlink(missing_ok=True)
        sample = run_job(bench, name, base, ["cluster", "-k", CLUSTERS, *flags])
        centers = json.loads(fit.read_text())["centers"]
        return replace(sample, result={**sample.result, "centers": centers})

    def plain_cuml() -> Sample:
        parquet = prepared(bench, CPU) / "crit_parquet"
        ran = bench.run([sys.executable, PEER, "cluster", parquet, CLUSTERS])
        return Sample(ran.seconds, result=json.loads(ran.output.splitlines()[-1]))

    contenders = [Contender(GPU, partial(cluster, GPU), needs_warm_up=True)]
    if bench.baseline:
        contenders.append(Contender(BASELINE, partial(cluster, BASELINE)))
    is_spared = bench.options.short and bench.baseline
    by_solver = partial(cluster, GPU, "--solver", "cuml")
    with_cuml = partial(Contender, needs_warm_up=True)
    return [
        *contenders,
        Contender(CPU, partial(cluster, CPU), left_out=NOT_IF_SHORT if is_spared else None),
        with_cuml(CUML_SOLVER, by_solver, left_out=without_rapids(bench, "cuml", "raft_dask")),
        with_cuml(
            PLAIN_CUML,
            plain_cuml,
            is_peer=True,
            left_out=without_rapids(bench, "cuml", "raft_dask", "dask_cudf"),
        ),
    ]
