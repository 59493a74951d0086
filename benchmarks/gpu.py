"""The GPU backend beside our CPU backend, plain dask-cudf and plain cuML: `make bench-gpu`.

A peer whose library is not installed is left out, and the table says so.
"""

import argparse
import json
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.measure import (
    CLICKMILL,
    Report,
    Run,
    check_same_rows,
    describe_machine,
    emptied,
    inertia,
    run,
    side_by_side,
    synthetic_days,
)

PEER = [sys.executable, Path(__file__).parent / "peers/gpu.py"]
DENSE = [f"I{n}" for n in range(1, 14)]
DAYS, CLUSTERS = 4, (8, 64)
RECORD_ROWS_PER_SECOND = 5e6
"""NVTabular's, on each A100, from Parquet."""
INERTIA_MARGIN = 0.01
ABSENT = "not installed"


def bench_prepare(options: argparse.Namespace, report: Report, gpus: int) -> Path:
    """Returns a prepared workspace."""
    report.table("prepare from", "GPU", "CPU", "dask-cudf", "million rows/s a GPU")
    names = "gpu", "cpu", *["dask-cudf"] * bool(find_spec("dask_cudf") and find_spec("cuml"))
    outputs = {name: options.data / f"out-{name}" for name in names}

    def prepare(name: str, raw: Path, watch: bool) -> Run:
        out = emptied(outputs[name])
        if name == "dask-cudf":
            files = sorted(path for path in raw.rglob("[!.]*") if path.is_file())
            return run([*PEER, "prepare", out / "crit_parquet", *files])
        return run([*CLICKMILL, "prepare", raw, "--base-dir", out, "--backend", name, "--quiet"])

    for form in "text", "parquet":
        raw = synthetic_days(options.data, form, DAYS, options.rows // DAYS)
        timings = side_by_side({n: partial(prepare, n, raw) for n in names}, options.repeats)
        for name in names[1:]:
            check_same_rows(outputs["gpu"] / "crit_parquet", outputs[name] / "crit_parquet", 1e-5)
        speed = options.rows / timings["gpu"].seconds / gpus
        met = form == "text" or speed >= RECORD_ROWS_PER_SECOND
        cells = [timings.get(name, ABSENT) for name in ("gpu", "cpu", "dask-cudf")]
        report.row(form, *cells, report.judge(f"{speed / 1e6:.1f}", met=met))
    return outputs["gpu"]


def bench_cluster(options: argparse.Namespace, report: Report, base: Path) -> None:
    flags = {"CPU": ["--backend", "cpu"], "GPU, native": ["--backend", "gpu", "--solver", "native"]}
    titles = *flags, "GPU, cuml", "plain cuML"
    report.table("cluster", *titles, "inertia, to the CPU's")
    flags |= (
        {"GPU, cuml": ["--backend", "gpu", "--solver", "cuml"], "plain cuML": []}
        if find_spec("cuml")
        else {}
    )
    rows = pq.read_table(base / "crit_parquet", columns=DENSE).to_pandas().to_numpy()
    result = base / "clusters" / "kmeans.json"

    def fit(name: str, k: int, watch: bool) -> Run:
        if not flags[name]:
            return run([*PEER, "cluster", base / "crit_parquet", k])
        result.unlink(missing_ok=True)
        ran = run([*CLICKMILL, "cluster", "-k", k, "--base-dir", base, "--quiet", *flags[name]])
        return Run(ran.seconds, result.read_text())

    for k in CLUSTERS:
        timings = side_by_side({name: partial(fit, name, k) for name in flags}, options.repeats)
        cpu, *others = (
            inertia(rows, json.loads(each.runs[-1].output)["centers"]) for each in timings.values()
        )
        excesses = [other / cpu - 1 for other in others]
        met = max(map(abs, excesses[:2])) <= INERTIA_MARGIN
        shown = report.judge(" / ".join(f"{each:+.2%}" for each in excesses), met=met)
        report.row(f"k = {k}", *(timings.get(name, ABSENT) for name in titles), shown)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path("bench-data"))
    options, report = parser.parse_args(), Report()
    machine = json.loads(run([*CLICKMILL, "doctor", "--backend", "gpu", "--json"]).output)
    print(describe_machine([]), {name: v for name, v in machine["versions"].items() if v})
    print(*(gpu["model"] for gpu in machine["gpus"]), machine["driver"], sep=", ")
    print(f"{options.rows:,} synthetic rows. Median (range) of {options.repeats} runs.")
    bench_cluster(options, report, bench_prepare(options, report, len(machine["gpus"])))
    report.finish()


if __name__ == "__main__":
    main()
