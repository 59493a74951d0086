"""Training on two nodes of a real Slurm."""

import pytest

from tests.support.commands import kill
from tests.support.training import checkpointed_step, flags, metrics_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torchrec")]


def test_two_nodes_train_and_go_on_after_one_is_killed(slurm, mill, base, tmp_path):
    mill.synth(days="0-1", rows=40_000)
    mill.prepare()
    options = {"model": "dlrm", "valid_days": 1, "epochs": 2, "checkpoint_seconds": 0.2}
    train = "train", "--base-dir", base, *flags(options)
    job = slurm.submit(tmp_path, ["--nodes", 2], *train)
    job.await_state(lambda: checkpointed_step(base))
    kill(job.on("node2", "rank"))
    assert "was lost" in job.finish(1).output
    assert (
        "Resuming from the checkpoint"
        in slurm.srun(tmp_path, ["--nodes=2"], *train).finish().output
    )
    found = metrics_of(base / "models/dlrm/1")
    assert (found["ranks"], found["rows"]) == (2, 40_000)
    assert found["auc"] > 0.6
    assert not list(base.glob("runs/*/private"))
