"""The command line gives the right output and exit status, and keeps to its resource limits."""

import contextlib
import json
import os
import pkgutil
import pty
import re
import subprocess
import sys

import pytest

import clickmill
from benchmarks.measure import memory_of
from clickmill.jobs.prepare.options import PrepareOptions
from clickmill.sources.reading import ReadSettings
from clickmill.transform import recipe
from tests.support import oracle
from tests.support.commands import CLICKMILL, Command, clickmill_command, contents
from tests.support.rows import make_rows, with_cell, write, write_gzip, write_text

ROWS = make_rows(500)


@pytest.mark.slow
def test_demo_runs_the_whole_job_and_says_that_it_is_synthetic(tmp_path):
    demo = clickmill_command("demo", cwd=tmp_path)
    assert "900,000 synthetic rows in 3 days" in demo.stdout
    assert re.search(r"prepare +[\d.]+ s +clickmill-demo/crit_parquet/", demo.stdout)
    assert re.search(r"^read: 900,000 rows, [\d,]+ rows/s", demo.stderr, re.MULTILINE)
    assert "\x1b" not in demo.stdout + demo.stderr
    assert not demo.processes()
    sizes = json.loads((tmp_path / "clickmill-demo/clusters/kmeans.json").read_text())["sizes"]
    assert sum(sizes) == 900_000
    assert clickmill_command("demo", cwd=tmp_path).stdout.count("up to date") == 4


@pytest.mark.slow
def test_json_variables_and_a_named_scheduler(base, tmp_path, client):
    path = write_text(tmp_path / "[red]day_0", ROWS)
    # `write_scheduler_file` fails on the metrics of a cluster that has just run tasks.
    (tmp_path / "scheduler.json").write_text(json.dumps(client.scheduler_info() | {"workers": {}}))
    variables = {"CLICKMILL_MIN_COUNT": "3", "CLICKMILL_K": "2", "CLICKMILL_BASE_DIR": str(base)}
    found = clickmill_command(
        "run", path, "--json", "--scheduler", client.scheduler.address, env=variables
    )
    result = json.loads(found.stdout)
    assert (result["rows"], result["prepare"]["min_count"], result["cluster"]["k"]) == (500, 3, 2)
    assert "1 day: [red]day_0" in found.stderr
    oracle.assert_workspace(base, ROWS, min_count=3)
    quiet = clickmill_command(
        "cluster", "-k", 4, "--quiet", "--scheduler", tmp_path / "scheduler.json", env=variables
    )
    assert quiet.stdout + quiet.stderr == ""
    assert len(client.nthreads()) == 2
    record = json.loads(next(base.glob("runs/*-run/run.json")).read_text())
    assert record["outcome"] == "done"
    assert list(record["seconds"]) == ["prepare", "stats", "cluster", "report"]


def test_stats_prints_a_table_that_fits_a_terminal_with_progress_bars(base):
    write_text(base / "crit_orig/day_0", ROWS.assign(I1=7))
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(
        [*CLICKMILL, "stats"], cwd=base, stdout=theirs, stderr=theirs, env=environment
    ):
        os.close(theirs)
        shown = b""
        # Reading past the end of a terminal's output raises OSError.
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode())
    assert re.search(r"read [━╸╺]+", text)
    assert re.search(r"I1 +0\.0% +1 +7 +7 +7 +7 +7\.00 +0\.00", text)
    assert re.search(rf"C1 .* {oracle.ranked(ROWS['C1'])[0][0]}", text)


def test_output_survives_a_terminal_that_is_not_utf_8(mill, base):
    mill.run(write_text(base / "crit_orig/день", ROWS))
    for command in "run", "stats":
        shown = clickmill_command(command, "--base-dir", base, env={"PYTHONIOENCODING": "ascii"})
        assert (shown.stdout + shown.stderr).isascii()
        assert "день".encode("ascii", "backslashreplace").decode() in shown.stdout


@pytest.mark.parametrize("option", ["base_dir", "scratch_dir", "transform"])
def test_path_that_is_not_text_is_refused(mill, tmp_path, option):
    day = write_text(tmp_path / "day_0", ROWS)
    with pytest.raises(clickmill.UsageError, match="UTF-8 text"):
        mill.prepare(day, **{option: tmp_path / os.fsdecode(b"caf\xe9")})
    assert list(tmp_path.iterdir()) == [day]


@pytest.mark.slow
def test_exit_status_tells_bad_data_from_bad_usage(base, tmp_path):
    bad = write(tmp_path / "day_3", with_cell(ROWS, 7, "C7", b"2.87E+05"))
    failed = clickmill_command("run", bad, "--base-dir", base, status=1)
    assert failed.stderr.splitlines()[2].startswith(
        f'Error: {bad}, line 7, column C7: "2.87E+05" is not a hex value'
    )
    assert not failed.processes()
    for usage in ["--min-count", "0"], ["--no-such-flag"], ["-k", "x"], ["--scheduler", "nowhere"]:
        assert (
            "Error: " in clickmill_command("run", bad, "--base-dir", base, *usage, status=2).stderr
        )
    assert "is a file" in clickmill_command("run", "--base-dir", bad, status=1).stderr


@pytest.mark.slow
def test_dry_run_writes_nothing_and_is_near_the_truth(mill, base, tmp_path):
    raw = mill.synth(base_dir=tmp_path / "raw", days=0, rows=400_000, format="gzip").folder
    shown = clickmill_command(
        "run", raw, "--base-dir", base, "--dry-run", "--json", "--part-rows", 300_000
    )
    plan = json.loads(shown.stdout)
    assert not base.exists()
    assert re.search(r"day_0 +[\d,]+ +2 +count, write", shown.stderr)
    assert plan["rows"] == pytest.approx(400_000, rel=0.1)
    mill.prepare(raw, part_rows=300_000)
    written = sum(path.stat().st_size for path in base.rglob("*") if path.is_file())
    assert plan["output_bytes"] == pytest.approx(written, rel=0.25)
    after = mill.plan(job="prepare")
    assert (after.days[0].work, after.output_bytes, after.workers) == ("done", 0, 0)


def test_too_little_memory_is_refused_before_any_work(base):
    write_text(base / "crit_orig/day_0", ROWS)
    refused = clickmill_command("run", "--base-dir", base, "--memory-limit", "50MB", status=1)
    assert re.search(r"would need \d+ MB of memory, and the limit is 50\.0 MB", refused.stderr)
    assert not contents(base)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "workers_and_hosts"), [([], (0, set())), (["--workers", 1], (1, {"127.0.0.1"}))]
)
def test_gzip_of_five_times_the_limit_streams_and_listens_at_most_on_loopback(
    flags, workers_and_hosts, base, tmp_path
):
    limit, path = 400_000_000, write_gzip(tmp_path / "day_0.gz", make_rows(10_000))
    copies = 5 * limit // int.from_bytes(path.read_bytes()[-4:], "little") + 1
    write(path, path.read_bytes() * copies)
    clickmill_command(
        "synth", "--rows", 1, "--base-dir", tmp_path / "warm"
    )  # This run compiles the kernels.
    one_core = ["taskset", "-c", min(os.sched_getaffinity(0))]
    command = Command(
        "stats",
        path,
        "--base-dir",
        base,
        "--memory-limit",
        limit,
        "--json",
        *flags,
        prefix=one_core,
    )
    peak, workers, hosts = 0, 0, set()
    while command.process.poll() is None:
        peak, workers = (
            max(peak, memory_of(command.process.pid)),
            max(workers, len(command.workers())),
        )
        hosts |= command.listening_hosts()
    assert json.loads(command.finish().stdout)["rows"] == copies * 10_000
    assert (workers, hosts) == workers_and_hosts
    assert 0 < peak < limit
    path.unlink()


def test_help_imports_nothing_heavy():
    traced = clickmill_command("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)", traced.stderr))
    assert "click" in imported
    assert not imported & {"numpy", "pyarrow", "numba", "dask", "distributed", "rich"}
    assert "clickmill.jobs" not in traced.stderr


def test_help_of_prepare_shows_the_true_defaults_without_importing_them():
    traced = clickmill_command("prepare", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not set(re.findall(r"\| +(\w+)", traced.stderr)) & {"numpy", "pyarrow", "asyncio"}
    declared = PrepareOptions.declared()
    shown = declared["recipe"].default_text, declared["bad_rows"].default_text
    assert shown == (recipe.DEFAULT, ReadSettings.bad_rows)


@pytest.mark.slow
def test_script_without_a_main_guard_runs_once(base, tmp_path):
    write_text(base / "crit_orig/day_0", ROWS)
    script = write(tmp_path / "job.py", b"import clickmill\nprint(clickmill.prepare().rows)\n")
    assert subprocess.check_output([sys.executable, script], cwd=base) == b"500\n"


def test_public_names_exist_and_no_subpackage_shares_one():
    assert all(getattr(clickmill, name).__doc__ for name in clickmill.__all__)
    assert not {module.name for module in pkgutil.iter_modules(clickmill.__path__)} & {
        *clickmill.__all__
    }
