"""These tests train on two nodes of a real Slurm cluster."""

import pytest

import clickmill
from tests.support.commands import kill
from tests.support.graphs import write_graph
from tests.support.training import checkpointed_step, flags, metrics_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torchrec")]


@pytest.mark.extended
def test_two_nodes_train_and_resume_after_one_is_killed(slurm, mill, base, tmp_path):
    mill.synth(days="0-1", rows=40_000)
    mill.prepare()
    options = {"model": "dlrm", "valid_days": 1, "epochs": 2, "checkpoint_seconds": 0.2}
    train = "train", "--base-dir", base, *flags(options)
    refused = slurm.srun(tmp_path, ["--nodes=2"], *train, "--interface=eth0").finish(2)
    assert refused.output.count("Training on several nodes needs --trusted-network") == 1
    assert not list(base.glob("runs/slurm-*"))
    job = slurm.submit(tmp_path, ["--nodes", 2, "--trusted-network", "eth0"], *train)
    job.await_state(lambda: checkpointed_step(base))
    for number in 1, 2:
        sockets = slurm.manage("on", f"node{number}", "ss", "-Hltnp").splitlines()
        hosts = {line.split()[3].partition(":")[0] for line in sockets if "python" in line}
        assert hosts == {f"10.77.0.{number}"}
    kill(job.on("node2", "rank"))
    assert "was lost" in job.finish(1).output
    resumed = slurm.srun(tmp_path, ["--nodes=2"], *train, env={"CLICKMILL_TRUSTED_NETWORK": "all"})
    assert "Resuming from the checkpoint" in resumed.finish().output
    metrics = metrics_of(base / "models/dlrm/1")
    assert (metrics["ranks"], metrics["rows"]) == (2, 40_000)
    assert metrics["auc"] > 0.6
    assert not list(base.glob("runs/*/private"))


@pytest.mark.extended
def test_two_tasks_on_one_node_need_no_trusted_network(slurm, mill, base, tmp_path):
    mill.synth(days="0-1", rows=2000)
    mill.prepare()
    train = "train", "--base-dir", base, "--model=lr", "--valid-days=1", "--epochs=1"
    slurm.srun(tmp_path, ["--nodes=1", "--ntasks=2"], *train).finish()
    assert metrics_of(base / "models/lr/1")["ranks"] == 2


@pytest.mark.extended
def test_two_nodes_train_each_seed(slurm, mill, base, tmp_path):
    mill.synth(days="0-1", rows=2000)
    mill.prepare()
    train = "train", "--base-dir", base, "--model=lr", "--valid-days=1", "--epochs=1"
    slurm.srun(tmp_path, ["--nodes=2"], *train, "--seeds=0-1", "--trusted-network=eth0").finish()
    assert [metrics_of(base / f"models/lr/{number}")["ranks"] for number in (1, 2)] == [2, 2]


@pytest.mark.extended
def test_two_nodes_each_run_a_server_and_a_trainer(slurm, mill, base, tmp_path):
    mill.synth(days="0-1", rows=5000)
    mill.prepare()
    train = "train", "--base-dir", base, "--model=fm", "--valid-days=1", "--epochs=1", "--candidate"
    refused = slurm.srun(tmp_path, ["--nodes=2"], *train, "--strategy=hybrid").finish(2)
    assert "needs --trusted-network" in refused.output
    for number, strategy in enumerate([["ps"], ["hybrid", "--trusted-network=eth0"]], 1):
        slurm.srun(tmp_path, ["--nodes=2"], *train, "--strategy", *strategy).finish()
        metrics = metrics_of(base / f"models/fm/{number}")
        assert (metrics["strategy"], metrics["servers"], metrics["ranks"]) == (strategy[0], 2, 2)


@pytest.mark.extended
def test_two_nodes_each_train_on_a_part_of_a_graph(slurm, base, tmp_path):
    clickmill.graph_build(base_dir=base, parts=2, **write_graph(tmp_path))
    train = "graph", "train", "--base-dir", base, "--task=classify", "--epochs=10"
    for strategy in ["ps"], ["hybrid", "--trusted-network=eth0"]:
        slurm.submit(tmp_path, ["--nodes", 2], *train, "--strategy", *strategy).finish()
        metrics = metrics_of(base / "graph")
        assert (metrics["strategy"], metrics["servers"], metrics["ranks"]) == (strategy[0], 2, 2)
        assert metrics["accuracy"] > 0.85
