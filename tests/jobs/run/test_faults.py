"""Each fault is injected for real, and the outcome is compared with an undisturbed run."""

import contextlib
import json
import random
import re
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import clickmill
from tests.support import oracle
from tests.support.commands import (
    Command,
    clickmill_command,
    contents,
    finished_steps,
    kill,
    wait_until,
)
from tests.support.rows import make_rows, write, write_gzip, write_text

FORMS = "text", "gzip", "parquet"
ROWS, PART_ROWS, ITERATIONS = 80_000, 10_000, 25
PARTS = len(FORMS) * ROWS // PART_ROWS
LATE_ITERATION = ITERATIONS - 5
"""A command that is seen at this iteration is still running when a signal reaches it."""
OPTIONS = [f"--part-rows={PART_ROWS}", "--workers=2", "--labels", "-k20", "--tol=0"]
OPTIONS += [f"--max-iter={ITERATIONS}"]


@pytest.fixture(scope="module")
def raw(tmp_path_factory, client):
    base = tmp_path_factory.mktemp("raw")
    for day, form in enumerate(FORMS):
        clickmill.synth(base_dir=base, client=client, days=day, rows=ROWS, format=form)
    return base / "crit_orig"


@pytest.fixture(scope="module")
def undisturbed(raw, tmp_path_factory):
    base = tmp_path_factory.mktemp("undisturbed")
    clickmill_command("run", raw, "--base-dir", base, *OPTIONS)
    return contents(base)


@pytest.fixture
def start(raw, base):
    def start_run(*more, on_threads=False, **options):
        flags = [flag for flag in OPTIONS if not (on_threads and flag.startswith("--workers"))]
        return Command("run", raw, "--base-dir", base, *flags, *more, **options)

    return start_run


def parts_written(base):
    return finished_steps(base, "prepare", containing=".draft")


def await_random_moment(command, base, seed):
    """Waits until the command has reached a random point in its work.

    The point is counted in finished steps, so it does not depend on the machine's speed.
    """
    chance = random.Random(seed)
    # Each phase is a job, the text that marks its steps, and a lower bound on their number.
    phases = [("prepare", "", PARTS)] * 2
    phases += [("prepare", ".draft", PARTS), ("stats", "", 2), ("cluster", "", LATE_ITERATION)]
    job, containing, steps = chance.choice(phases)
    wanted = chance.randint(1, steps)
    command.await_state(
        lambda: (
            finished_steps(base, job, containing) >= wanted
            or finished_steps(base, "cluster") > LATE_ITERATION
        )
    )
    time.sleep(chance.random() * 0.02)


def assert_nothing_partial(base, undisturbed):
    for result in (
        "crit_parquet",
        "transform",
        "stats.json",
        "clusters/kmeans.json",
        "clusters/kmeans-labels",
    ):
        whole = {name: digest for name, digest in undisturbed.items() if name.startswith(result)}
        assert contents(base, [result]) in ({}, whole)


def assert_finished(base, undisturbed):
    assert contents(base) == undisturbed
    assert {path.name for path in (base / ".clickmill").iterdir()} == {
        "counts",
        "described.json",
        "manifest.json",
        "residuals",
        "segment-drift.json",
    }


SEEDS = [
    pytest.param(0, marks=pytest.mark.slow),
    *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 31)),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_rerun_after_kill_gives_identical_results(start, base, undisturbed, seed):
    """The two runs use threads and worker processes in every combination."""
    command = start(on_threads=seed % 4 < 2)
    await_random_moment(command, base, seed)
    kill(command.processes() if seed % 2 else [command.process])
    command.finish(-signal.SIGKILL)
    wait_until(lambda: not command.processes())
    assert_nothing_partial(base, undisturbed)
    start(on_threads=seed % 3 < 2).finish()
    assert_finished(base, undisturbed)


@pytest.mark.parametrize("seed", SEEDS[:16])
def test_stop_in_the_middle_of_threads_exits_cleanly(start, base, undisturbed, seed):
    command = start(on_threads=True)
    await_random_moment(command, base, seed)
    command.process.terminate()
    assert command.finish(75).stderr.endswith("the same command continues.\n")
    assert_nothing_partial(base, undisturbed)
    start(on_threads=True).finish()
    assert_finished(base, undisturbed)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1, marks=pytest.mark.slow),
        *(pytest.param(n, marks=pytest.mark.soak) for n in range(2, 12)),
    ],
)
def test_lost_workers_change_nothing(start, base, undisturbed, seed):
    command = start()
    for job, steps in ("prepare", PARTS), ("cluster", ITERATIONS // 2):
        wanted = random.Random(seed).randrange(1, steps)
        command.await_state(lambda job=job, wanted=wanted: finished_steps(base, job) >= wanted)
        kill(command.workers()[: 1 + seed % 2])
    command.finish()
    assert_finished(base, undisturbed)


def test_outcome_that_is_lost_just_after_it_finished_is_no_failure(mill, base, monkeypatch):
    """The loss is simulated, because a real kill hits this moment only now and then."""
    monkeypatch.setattr("distributed.Future.status", "lost")
    rows = make_rows(300)
    write_text(base / "crit_orig/day_0", rows)
    mill.prepare(part_rows=30)
    oracle.assert_workspace(base, rows)


@pytest.mark.slow
def test_signals_stop_with_75_and_each_rerun_does_only_what_is_missing(start, base, undisturbed):
    def stopped(command, condition, number):
        command.await_state(condition)
        command.process.send_signal(number)
        assert "the same command continues" in command.finish(75).stderr
        assert not command.processes()
        assert_nothing_partial(base, undisturbed)
        return command.stderr

    stopped(start(), lambda: finished_steps(base, "prepare") >= 5, signal.SIGINT)
    log = stopped(start(), lambda: parts_written(base) >= PARTS // 4, signal.SIGTERM)
    assert re.search(r"read: \d+ of \d+ steps were done", log)
    clickmill_command("stats", "--base-dir", base)  # Another job must leave that work alone.
    bare_run = Command("run", "--base-dir", base)
    log = stopped(bare_run, lambda: finished_steps(base, "cluster") >= 9, signal.SIGUSR1)
    assert int(re.search(r"write: (\d+) of \d+ steps were done", log)[1]) >= PARTS // 4
    assert "read:" not in log
    assert int(re.search(r"going on from iteration (\d+)", start().finish().stderr)[1]) >= 8
    assert_finished(base, undisturbed)


@pytest.mark.slow
def test_stop_within_a_gzip_day_keeps_its_parts_and_their_size(base):
    rows = make_rows(6000)
    damaged = rows.assign(label=rows["label"].mask(rows.index % 1000 == 5, 2))
    write_gzip(base / "crit_orig/day_0.gz", damaged)
    command = Command("prepare", "--base-dir", base, "--part-rows", 40, "--bad-rows", "skip")
    command.await_state(lambda: len(list(base.glob(".clickmill/scratch/*/*/*.part"))) > 50)
    command.process.terminate()
    command.finish(75)
    kept = len(list(base.glob(".clickmill/scratch/*/*/*.part")))
    log = clickmill_command("prepare", "--base-dir", base).stderr
    assert int(re.search(r"read: ([\d,]+) rows", log)[1].replace(",", "")) <= 5994 - 40 * (kept - 1)
    assert len(list((base / "crit_parquet").iterdir())) == 150
    oracle.assert_workspace(base, rows[rows.index % 1000 != 5])
    rejected = next(base.glob("runs/*/rejected/day_0.jsonl")).read_text().splitlines()
    assert [json.loads(line)["line"] for line in rejected] == list(range(6, 6000, 1000))


@pytest.mark.slow
def test_files_that_a_power_cut_garbled_are_made_again(start, base, undisturbed):
    command = start()
    command.await_state(lambda: parts_written(base) >= PARTS // 4)
    command.process.kill()
    command.finish(-signal.SIGKILL)
    wait_until(lambda: not command.processes())
    unflushed = [path for path in sorted(base.glob(".clickmill/*/**/*")) if path.is_file()]
    for path in unflushed[::3]:
        write(path, bytes(path.stat().st_size))
    with (base / ".clickmill/drafts/prepare/ledger.jsonl").open("ab") as journal:
        journal.write(b'\n{"format":1,"key":"to\0\0')
    start().finish()
    assert_finished(base, undisturbed)


@pytest.mark.extended
def test_file_size_limit_leaves_the_earlier_result_and_the_rerun_finishes(start, base, undisturbed):
    start("--min-count", 2).finish()
    earlier = contents(base)
    failed = start("--min-count", 15, prefix=["prlimit", "--fsize=300000"]).finish(1)
    assert re.search(r"Error: .*: File too large\.\nMake room", failed.stderr)
    assert contents(base) == earlier
    start().finish()
    assert_finished(base, undisturbed)


@pytest.mark.slow
def test_small_disk_is_refused_and_one_that_fills_up_is_survived(
    raw, other_filesystem, undisturbed
):
    base, filler = other_filesystem / "work", other_filesystem / "filler"
    arguments = "run", raw, "--base-dir", base, *OPTIONS
    write(filler, bytes(95_000_000))
    refused = clickmill_command(*arguments, status=1)
    assert re.search(r"prepare needs about [\d.]+ MB .* and [\d.]+ MB is free", refused.stderr)
    filler.unlink()
    command = Command(*arguments)
    command.await_state(lambda: finished_steps(base, "prepare") >= 3)
    command.process.send_signal(signal.SIGSTOP)
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=64k"], capture_output=True)
    command.process.send_signal(signal.SIGCONT)
    assert "No space left on device" in command.finish(1).stderr
    assert_nothing_partial(base, undisturbed)
    filler.unlink()
    assert "steps were done before" in clickmill_command(*arguments).stderr
    assert_finished(base, undisturbed)


@pytest.mark.slow
def test_second_writer_is_refused_and_the_first_is_unharmed(start, base, undisturbed):
    first = start()
    first.await_state(lambda: finished_steps(base, "prepare") >= 1)
    first.process.send_signal(signal.SIGSTOP)
    try:
        second = start("--min-count", 1).finish(1)
    finally:
        first.process.send_signal(signal.SIGCONT)
    assert f"is in use by process {first.process.pid}" in second.stderr
    first.finish()
    assert_finished(base, undisturbed)


@pytest.mark.slow
def test_lost_scheduler_is_an_error_and_not_a_hang(start, base, tmp_path, undisturbed):
    address = tmp_path / "scheduler.json"
    local = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", f"--scheduler-file={address}"]
    roles = [["scheduler", "--port", "0"], ["worker", "--no-nanny", "--nthreads", "2"]]
    with contextlib.ExitStack() as stack:
        processes = []
        for role in roles:
            launch = [sys.executable, "-m", "dask", *role, *local]
            processes.append(
                stack.enter_context(subprocess.Popen(launch, stderr=subprocess.DEVNULL))
            )
            stack.callback(processes[-1].kill)
            wait_until(lambda: address.exists() and address.stat().st_size)
        command = start("--scheduler", address, "--workers", 1)
        command.await_state(lambda: finished_steps(base, "prepare") >= 5)
        processes[0].kill()
        assert "connection to the Dask scheduler was lost" in command.finish(1).stderr
    start().finish()
    assert_finished(base, undisturbed)


@pytest.mark.soak
def test_scheduler_copes_with_as_many_parts_as_the_full_set_has(base):
    rows, days, part_rows = make_rows(8400), 24, 20
    for day in range(days):
        write_text(
            base / f"crit_orig/day_{day}", rows.sample(frac=1, random_state=day)[: 7000 + day]
        )
    clickmill_command("run", "--base-dir", base, "--part-rows", part_rows, "--labels")
    parts = len(list((base / "crit_parquet").iterdir()))
    assert 8000 <= parts <= 10_500
    assert sum(path.is_file() for path in base.rglob("*")) < 2.1 * parts
    expected = [oracle.read_text(base / f"crit_orig/day_{day}") for day in range(days)]
    oracle.assert_stats(base, {f"day_{day}": rows for day, rows in enumerate(expected)})
    oracle.assert_workspace(base, pd.concat(expected))
    assert clickmill_command("run", "--base-dir", base).stdout.count("up to date") == 4
