"""These tests train in real rank processes, which they stop, freeze and kill."""

import signal
import threading

import numpy as np
import psutil
import pytest

import clickmill
from clickmill.models.stored import Model
from clickmill.runtime.ranks import node
from tests.support.commands import Command, clickmill_command, contents, wait_until
from tests.support.training import checkpointed_step, flags, metrics_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torchrec")]

OPTIONS = {"model": "deepfm", "valid_days": 2, "hidden": [32], "epochs": 2, "batch_size": 256}


@pytest.fixture
def train(mill, base):
    mill.synth(days="0-2", rows=25_001)
    mill.prepare(part_rows=9000)
    return "train", "--base-dir", base, *flags(OPTIONS), "--checkpoint-seconds=0.2"


def ranks_of(command):
    return psutil.Process(command.process.pid).children()


def weights(base, version):
    return contents(
        base / f"models/deepfm/{version}", ["embeddings.safetensors", "network.safetensors"]
    )


def test_killed_and_stopped_runs_end_with_the_same_weights(train, base):
    clickmill_command(*train)
    for number, status in (signal.SIGKILL, -9), (signal.SIGTERM, 75):
        before, command = checkpointed_step(base), Command(*train, "--checkpoint-seconds=0.02")
        command.await_state(lambda before=before: checkpointed_step(base) > before)
        command.process.send_signal(number)
        command.finish(status)
        wait_until(lambda command=command: not command.processes())
        assert [path.name for path in (base / "models/deepfm").iterdir()] == ["1"]
    assert "Resuming from the checkpoint" in clickmill_command(*train).stderr
    assert weights(base, 2) == weights(base, 1)
    assert not (base / ".clickmill/training").exists()


def test_two_ranks_listen_nowhere_report_a_lost_one_and_resume(train, base):
    clickmill_command(*train, "--workers=2")
    command = Command(*train, "--workers=2")
    command.await_state(lambda: checkpointed_step(base))
    assert not command.listening_hosts()
    ranks_of(command)[1].kill()
    assert "was killed by SIGKILL" in command.finish(1).stderr
    assert not command.processes()
    assert "Resuming" in clickmill_command(*train, "--workers=2").stderr
    assert weights(base, 2) == weights(base, 1)
    metrics = metrics_of(base / "models/deepfm/2")
    assert (metrics["ranks"], metrics["rows"], metrics["curve"][-1]["samples"]) == (
        2,
        25_001,
        2 * 45_002,
    )


@pytest.mark.parametrize("optimizer", ["adagrad", pytest.param("sgd", marks=pytest.mark.extended)])
def test_two_ranks_take_the_steps_that_one_does(train, base, optimizer):
    """With all rows in each batch, their order cannot matter."""
    options = OPTIONS | {"batch_size": 50_002, "holdout_rows": 0, "dropout": 0, "optimizer": "sgd"}
    options |= {
        "embedding_optimizer": optimizer,
        "embedding_learning_rate": 2,
        "embedding_std": 0.05,
    }
    options |= {"embedding_epsilon": 0.01}
    one, two = (clickmill.train(base_dir=base, workers=n, **options) for n in (1, 2))
    np.testing.assert_allclose(Model(two.path).embeddings, Model(one.path).embeddings, atol=2e-5)
    assert np.abs(Model(one.path).embeddings[:, -1]).max() > 1e-3
    assert two.auc == pytest.approx(one.auc, abs=1e-4)


@pytest.mark.extended
def test_a_frozen_rank_is_an_error_and_another_number_of_ranks_resumes(train, base, monkeypatch):
    def freeze():
        wait_until(lambda: checkpointed_step(base))
        ranks = [
            child
            for child in psutil.Process().children()
            if "clickmill.training.rank" in child.cmdline()
        ]
        ranks[1].suspend()

    monkeypatch.setattr(node, "HEARTBEAT_TIMEOUT_SECONDS", 5)
    threading.Thread(target=freeze).start()
    with pytest.raises(clickmill.ResourceError, match="silent for 5 s"):
        clickmill.train(base_dir=base, workers=2, checkpoint_seconds=0.2, **OPTIONS)
    assert "number of ranks has changed" in clickmill_command(*train).stderr


@pytest.mark.extended
def test_two_ranks_take_the_gpus_loader_and_say_that_steps_are_eager(train, base):
    options = "--workers=2", "--epochs=1", "--batch-size=2048", "--max-table-rows=100"
    clickmill_command(*train, *options, "--backend=cpu")
    on_host = {"CLICKMILL_CUDA_ON_HOST": "1"}
    stderr = clickmill_command(*train, *options, "--backend=gpu", env=on_host).stderr
    assert stderr.count("With several ranks, steps run eagerly") == 1
    assert weights(base, 2) == weights(base, 1)
