"""`make bench-gpu` checks results and speed targets correctly, and runs on the host build."""

import os
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.gpu import machine
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.contenders import Contender, Sample, take_turns
from benchmarks.gpu.jobs import stage_seconds
from benchmarks.gpu.options import parse_options
from benchmarks.gpu.outputs import difference
from benchmarks.gpu.verdicts import Verdicts
from benchmarks.processes import CHECKOUT

LOG = """\
2026-01-01 00:00:00 day_0: tab-separated text, no header, with labels
2026-01-01 00:00:01 compare with the CPU: 1.1 s
2026-01-01 00:00:02 compare with the CPU: 0.4 s
2026-01-01 00:00:12 read: 16,384 rows, 1,638 rows/s, 29%, 0:00:25 left
2026-01-01 00:00:13 read: 32,000,000 rows, 50,000,000 rows/s, 0.6 s
2026-01-01 00:00:14 kmeans: iteration 7, 1,000 rows, 4,000 rows/s, 0.2 s
"""


def bench_with(folder, *arguments):
    return Bench(parse_options(list(map(str, arguments))), folder)


def parquet_folder(folder, *files):
    folder.mkdir()
    for number, values in enumerate(files):
        pq.write_table(pa.table({"I1": np.float32(values)}), folder / f"{number}.parquet")
    return folder


def test_stages_are_read_from_a_log_as_exactly_as_it_allows():
    expected = {"compare with the CPU": 1.5, "read": 0.64, "kmeans": 0.25}
    assert stage_seconds(LOG) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ([[1], [2, 3]], {}, None),
        ([[1, 2]], {}, "2 rows instead of 3"),
        ([], {}, "no files"),
        ([[1, 2, 3.00001]], {}, "column I1 differs in 1 of its rows"),
        ([[1, 2, 3.00001]], {"tolerance": 1e-4}, None),
        ([[1, 2, np.nan]], {"tolerance": 1e-4}, "row 2 has nan instead of 3.0"),
        ([[3, 2, 1]], {}, "row 0 has 3.0 instead of 1.0"),
        ([[3, 2, 1]], {"is_ordered": False}, None),
    ],
)
def test_outputs_are_compared_in_every_value(tmp_path, files, options, expected):
    ours, theirs = parquet_folder(tmp_path / "a", *files), parquet_folder(tmp_path / "b", [1, 2, 3])
    found = difference(ours, theirs, **options)
    assert found is None if expected is None else expected in found


@pytest.mark.parametrize("judges_speed", [True, False])
def test_a_speed_is_checked_only_where_asked_and_a_result_always(judges_speed):
    verdicts = Verdicts(judges_speed=judges_speed)
    verdicts.speed(20, 20, "million rows/s")
    verdicts.within("The AUC", -0.002, 0.002, ".4f")
    assert not verdicts.problems
    verdicts.speed(19.9, 20, "million rows/s")
    assert bool(verdicts.problems) == judges_speed
    verdicts.problems.clear()
    verdicts.within("The AUC", -0.003, 0.002, ".4f")
    verdicts.within("The AUC", None, 0.002, ".4f")
    verdicts.speed(None, 20, "million rows/s")
    assert len(verdicts.problems) == 3


def test_speed_targets_apply_to_the_stated_machine_only(tmp_path, monkeypatch):
    monkeypatch.delenv("CLICKMILL_CUDA_ON_HOST", raising=False)
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)
    monkeypatch.setattr(machine, "is_in_memory", lambda _: True)
    assert not machine.reasons_not_to_judge(bench_with(tmp_path), ["NVIDIA H100 80GB HBM3"])
    assert machine.reasons_not_to_judge(bench_with(tmp_path, "--rows", 10**6), ["Tesla T4"]) == [
        "they are for one H100 or H200",
        "they are for 32,000,000 rows or more",
    ]


def test_contenders_take_turns_and_only_our_own_failure_counts(tmp_path, capsys):
    bench, verdicts = bench_with(tmp_path, "--repeats", 2), Verdicts(judges_speed=True)
    order = []

    def contender(name, code="", **options):
        def run():
            order.append(name)
            return Sample(bench.run([sys.executable, "-c", code]).seconds)

        return Contender(name, run, **options)

    contenders = [
        contender("ours", "raise SystemExit('No kernel.')"),
        contender("peer", "raise SystemExit(2)", is_peer=True),
        contender("plain"),
        contender("warmed", needs_warm_up=True),
        contender("absent", left_out="duckdb is not installed"),
    ]
    timed = take_turns(bench, verdicts, contenders)
    verdicts.end()
    assert order == ["warmed", "ours", "peer", "plain", "warmed", "plain", "warmed"]
    assert {name: len(each.samples) for name, each in timed.items()} == {"plain": 2, "warmed": 2}
    [problem] = verdicts.problems
    assert "ours failed with status 1 (No kernel.)" in problem
    printed = capsys.readouterr().out
    assert "peer failed with status 2" in printed
    assert "Left out: absent, as duckdb is not installed." in printed


def test_nothing_starts_after_the_deadline(tmp_path, capsys):
    bench, verdicts = bench_with(tmp_path, "--deadline", time.time()), Verdicts(judges_speed=True)
    late = Contender("late", lambda: Sample(bench.run([sys.executable, "-c", ""]).seconds))
    assert take_turns(bench, verdicts, [late]) == {}
    verdicts.end()
    assert "late was not run, as the time was up." in capsys.readouterr().out


@pytest.mark.extended
def test_the_host_build_runs_every_target_and_checks_no_speed(tmp_path):
    pytest.importorskip("torch", reason="needs the train extra")
    options = ["--rows", "20000", "--short", "--no-warm-up", "--no-baseline", "--data", tmp_path]
    options += ["--only", "text", "transform", "cluster", "train"]
    ended = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *options],
        cwd=CHECKOUT,
        env=os.environ | {"CLICKMILL_CUDA_ON_HOST": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    lines = ended.stdout.splitlines()
    assert "these figures are not a GPU's" in ended.stdout
    assert "times as fast as this checkout's CPU backend" in ended.stdout
    assert sum(line.startswith("- Not judged: ") for line in lines) == 5
    assert [line.split()[4] for line in lines if line.startswith("- Met: ")] == ["inertia", "AUC"]
    text, transform, *_ = (line for line in lines if line.startswith("| GPU |"))
    assert "| equal | compare with the CPU" in text
    assert "read and write" in transform
