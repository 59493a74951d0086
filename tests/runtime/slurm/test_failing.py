"""Jobs on a real Slurm cluster survive or report each failure, and leave no process behind."""

import contextlib
import os
import time

import pytest

from tests.support.commands import kill, last_log, wait_until
from tests.support.rows import make_rows, with_cell, write

pytestmark = pytest.mark.slow

both_forms = pytest.mark.parametrize(
    "form", ["submit", pytest.param("srun", marks=pytest.mark.extended)]
)


@contextlib.contextmanager
def hidden_from(slurm, node, folder):
    """Hides a folder from one node, by mounting a tmpfs over it there."""
    folder.mkdir()
    slurm.manage("on", node, "mount", "-t", "tmpfs", "tmpfs", folder)
    yield
    slurm.manage("on", node, "umount", folder)


def assert_no_secret(base):
    wait_until(lambda: not list(base.glob("runs/*/private")), seconds=10)


@both_forms
def test_status_is_the_clients(slurm, base, tmp_path, form):
    day = write(tmp_path / "day_0", with_cell(make_rows(50), 40, "C7", b"zz"))
    job = getattr(slurm, form)(tmp_path, ["--nodes=2"], "run", day, "--base-dir", base).finish(1)
    assert job.output.count("line 40, column C7") == 1
    assert_no_secret(base)


@both_forms
def test_killed_workers_change_nothing(slurm, run, base, assert_right, tmp_path, form):
    job = getattr(slurm, form)(tmp_path, [], *run)
    job.await_steps(base)
    [worker], [parent] = job.on("node2", "worker"), job.on("node3", "supervisor")
    [orphan] = job.on("node3", "worker")  # Without its parent, it looks like a supervisor.
    with job.held():
        worker.kill()
        parent.kill()
        wait_until(lambda: job.on("node2", "worker") not in ([], [worker]))
        wait_until(lambda: {*job.on("node3", "supervisor")} - {parent, orphan})
    job.finish()
    assert_right()


@pytest.mark.extended
def test_lost_node_changes_nothing(slurm, run, base, assert_right, tmp_path):
    job = slurm.submit(tmp_path, [], *run)
    job.await_steps(base)
    number = job.id
    with job.held():
        slurm.manage("lose", "node3")
        slurm.call("scontrol", "update", "nodename=node3", "state=down", "reason=lost")
    job.finish()
    assert_right()
    wait_until(lambda: slurm.state(number) == "COMPLETED")


@both_forms
@pytest.mark.parametrize(("victim", "status"), [("rank", 137), ("scheduler", 1), ("scancel", None)])
def test_ended_job_leaves_no_process_and_no_secret(
    slurm, run, base, tmp_path, form, victim, status
):
    job = getattr(slurm, form)(tmp_path, ["--nodes=2"], *run)
    job.await_steps(base)
    with job.held():
        if victim == "scancel":
            slurm.call("scancel", job.id)
        else:
            [process] = job.on("node1", victim)
            process.kill()
    assert job.finish(status).process.returncode
    assert victim != "scheduler" or "The same command continues" in job.output
    assert_no_secret(base)


@pytest.mark.extended
def test_killed_client_on_a_node_of_its_own_ends_the_step(slurm, run, base, tmp_path):
    job = slurm.srun(tmp_path, ["--nodes=3"], *run, "--dedicated-client")
    job.await_steps(base)
    [client] = job.on("node2", "rank")
    client.kill()
    job.finish(137)
    assert_no_secret(base)


@pytest.mark.extended
def test_warning_to_every_process_stops_only_the_client(slurm, run, base, assert_right, tmp_path):
    job = slurm.srun(tmp_path, [], *run)
    job.await_steps(base)
    with job.held():
        slurm.call("scancel", "--signal=USR1", job.id)
    assert job.finish(75).stderr.count("Stopped. Finished work is kept") == 1
    assert_no_secret(base)
    slurm.srun(tmp_path, ["--nodes=2"], *run).finish()
    assert "steps were done before" in last_log(base)
    assert_right()


@pytest.mark.extended
def test_job_waits_out_the_lease_of_one_that_was_killed(slurm, run, base, assert_right, tmp_path):
    job = slurm.srun(tmp_path, ["--nodes=1", "--nodelist=node4"], *run)
    job.await_steps(base)
    kill(job.on("node4", "rank"))
    job.finish(137)
    [lease] = base.glob(".clickmill/lease-*")
    os.utime(lease, (time.time() - 33,) * 2)  # Backdating the lease skips most of the wait.
    assert "still alive" in slurm.srun(tmp_path, ["--nodes=2"], *run).finish().stderr
    assert_right()


@pytest.mark.extended
def test_job_stops_before_its_time_limit_and_goes_on(slurm, run, base, assert_right, tmp_path):
    job = slurm.submit(tmp_path, ["--nodes=2", "--time", 10, "--requeue"], *run)
    job.await_steps(base)
    number = job.id
    with job.held():
        slurm.call("scontrol", "update", f"jobid={number}", "TimeLimit=1")
        wait_until(lambda: slurm.state(number) == "PENDING")
    assert_no_secret(base)
    # Slurm waits two minutes before it restarts a job, so this shortens the wait. With no wait at
    # all, a node mistakes the new credential for the old one.
    slurm.call("scontrol", "update", f"jobid={number}", "TimeLimit=10", "StartTime=now+3")
    assert "status 75, out of time" in job.finish().stdout
    assert "steps were done before" in last_log(base)
    assert_right()


@pytest.mark.extended
@both_forms
def test_workers_that_never_join_are_reported(slurm, run, base, tmp_path, form):
    flags = "--interface", "lo", "--join-timeout", 12
    job = getattr(slurm, form)(tmp_path, ["--nodes=2"], *run, *flags).finish(1)
    for words in (
        "workers of node2 did not join",
        "within 12 s",
        "--interface",
        f"{base}/runs/slurm-",
    ):
        assert words in job.output
    assert not (base / ".clickmill").exists()
    assert_no_secret(base)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--interface", "ib0"], "node1 has no interface ib0"),
        (["--backend", "gpu"], "The GPU backend was asked for"),
    ],
)
def test_what_a_node_lacks_is_reported_at_once(slurm, run, base, tmp_path, flags, words):
    assert words in slurm.srun(tmp_path, ["--nodes=2"], *run, *flags).finish(1).stderr
    assert_no_secret(base)


@pytest.mark.extended
def test_workspace_that_a_node_cannot_see_is_reported_first(slurm, run, base, tmp_path):
    with hidden_from(slurm, "node2", base):
        job = slurm.submit(tmp_path, ["--nodes=2", "--join-timeout", 10], *run).finish(1)
    assert f"node2 did not report within 10 s, and may not see the workspace {base}" in job.output
    assert not (base / ".clickmill").exists()


@pytest.mark.extended
def test_scratch_that_a_node_cannot_see_is_reported_first(slurm, run, base, tmp_path):
    scratch = tmp_path / "scratch"
    with hidden_from(slurm, "node2", scratch):
        job = slurm.srun(tmp_path, ["--nodes=2"], *run, "--scratch-dir", scratch).finish(1)
    assert f"node2 cannot see {scratch}" in job.stderr
    assert "read:" not in job.stderr


def test_refusal_by_sbatch_is_shown(slurm, run, tmp_path):
    job = slurm.submit(tmp_path, ["--partition", "no such"], *run).finish(1)
    assert "invalid partition specified: no such" in job.stderr
    assert "--drop-sbatch" in job.stderr
