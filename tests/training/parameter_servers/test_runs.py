"""Real servers and trainers give an ordinary version, and survive the loss of any of them."""

import contextlib
import json
import re
import shutil
import signal

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

import clickmill
from clickmill import ResourceError, UsageError
from tests.support import shop
from tests.support.commands import Command, kill
from tests.support.learnable import write_days
from tests.support.training import checkpointed_step, flags, in_this_process, metrics_of

pytestmark = pytest.mark.slow

TINY = {"model": "deepfm", "embedding_dim": 3, "hidden": [8], "batch_size": 40, "valid_days": 2}
EXACT = TINY | {"epochs": 2, "dropout": 0, "embedding_std": 0.2, "candidate": True, "quiet": True}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    pytest.importorskip("torch", reason="needs the train extra")
    base = tmp_path_factory.mktemp("servers")
    write_days(base / "crit_orig")
    clickmill.prepare(base_dir=base, min_count=2, fit_days="0-1", quiet=True)
    return base


@pytest.fixture
def base(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "work")


def assert_same_weights(version, expected):
    for name in "embeddings.safetensors", "network.safetensors":
        found, wanted = load_file(version / name), load_file(expected / name)
        for key in wanted:
            np.testing.assert_allclose(found[key], wanted[key], rtol=0, atol=1e-5, err_msg=key)


def train_on_joined_batches(base, monkeypatch, **options):
    """Trains in one process, on the batches that two trainers would take together."""
    from clickmill.training import loader, loop

    def joined(rows, inputs, batch_rows, partition, seed=None, first_step=0):
        if seed is None:
            yield from loader.host_batches(rows, inputs, batch_rows, partition)
            return
        halves = [
            loader.host_batches(rows, inputs, batch_rows // 2, loader.EpochPartition(n, 2), seed)
            for n in range(2)
        ]
        for pair in zip(*halves, strict=True):
            fields = zip(*pair, strict=True)
            yield loader.ArrayBatch(*(np.concatenate(f) for f in fields if f[0] is not None))

    with monkeypatch.context() as patch, in_this_process():
        patch.setattr(loop, "host_batches", joined)
        return clickmill.train(base_dir=base, **options)


def test_bsp_without_a_cache_equals_one_process_on_the_same_batches(base, monkeypatch):
    expected = train_on_joined_batches(base, monkeypatch, **EXACT)
    servers = {"strategy": "ps", "bsp": True, "cache": "none", "workers": 2, "servers": 2}
    result = clickmill.train(base_dir=base, **EXACT, **servers)
    assert_same_weights(result.path, expected.path)
    assert (result.ranks, result.servers, result.cache_hit_rate) == (2, 2, 0)
    assert metrics_of(result.path)["embedding_bytes"] == result.embedding_bytes > 0
    evaluated = clickmill.evaluate(result.path, base_dir=base, days=2).models["deepfm/2"]
    assert evaluated.log_loss == pytest.approx(expected.log_loss, abs=1e-5)


def test_seeds_do_not_reuse_the_version_of_another_strategy(base):
    options = TINY | {"base_dir": base, "epochs": 1, "seeds": [1]}
    with in_this_process():
        plain = clickmill.train(**options)
    served = clickmill.train(**options, strategy="ps")
    assert served.path != plain.path
    assert metrics_of(served.path)["experiment"] != metrics_of(plain.path)["experiment"]
    assert clickmill.train(**options, strategy="ps").path == served.path


def test_hybrid_on_a_dask_cluster_continues_a_model_of_a_users_log(tmp_path, client, monkeypatch):
    base = tmp_path / "shop"
    days = [shop.write_csv(tmp_path / f"day_{n}.csv", shop.make_rows(400, n)) for n in range(3)]
    clickmill.prepare(days[0], base_dir=base, schema=shop.write_schema(tmp_path), min_count=3)
    clickmill.prepare(days[1:], base_dir=base, grow=True)
    with in_this_process():
        parent = clickmill.train(base_dir=base, train_days=0, **EXACT | {"model": "dlrm"})
    options = {"from_model": parent.path, "valid_days": 2, "negative_rate": 0.5, "candidate": True}
    expected = train_on_joined_batches(base, monkeypatch, **options)
    result = clickmill.train(
        base_dir=base, client=client, strategy="hybrid", bsp=True, bound=0, **options
    )
    assert (result.ranks, result.servers) == (2, 1)
    assert_same_weights(result.path, expected.path)


def members(command, role):
    """Returns the processes of a command's servers or trainers, which their logs tell apart."""
    found = []
    for process in command.processes():
        with contextlib.suppress(psutil.Error):
            if any(re.search(rf"/{role}-\d+\.log$", file.path) for file in process.open_files()):
                found.append(process)
    return found


def test_a_run_outlives_a_trainer_and_a_server_and_resumes_with_others(base):
    options = TINY | {"epochs": 20, "holdout_rows": 0, "checkpoint_seconds": 0.05}
    arguments = "train", "--base-dir", base, "--json", *flags(options)
    run = Command(*arguments, "--strategy=ps", "--cache-size=1KB")
    run.await_state(lambda: checkpointed_step(base) > 20)
    assert run.listening_hosts() == {"127.0.0.1"}
    for role in "trainer", "server":
        kill(members(run, role)[:1])
        step = checkpointed_step(base)
        run.await_state(lambda: checkpointed_step(base) > step + 40)  # noqa: B023
    run.process.send_signal(signal.SIGTERM)
    log = run.finish(75).stderr
    assert "Another takes over its lease" in log
    assert "Server 0 on" in log
    assert not run.processes()

    resumed = Command(*arguments, "--strategy=ps", "--servers=2").finish()
    assert "Resuming from the checkpoint" in resumed.stderr
    assert metrics_of(json.loads(resumed.stdout)["path"])["curve"][-1]["samples"] == 20 * 800
    assert json.loads(resumed.stdout)["auc"] > 0.6


def test_tables_that_do_not_fit_are_refused_with_a_number_of_servers_that_does(base, monkeypatch):
    from clickmill.jobs.trainers import resources, strategies

    def started(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(resources, "RANK_BYTES", 997_000_000)
    monkeypatch.setattr(resources, "SERVER_BYTES", 997_000_000)
    monkeypatch.setattr(strategies, "train_with_servers", started)
    options = TINY | {"base_dir": base, "embedding_dim": 1024, "memory_limit": "1GB"}
    with pytest.raises(ResourceError, match="--strategy hybrid --servers") as refusal:
        clickmill.train(**options)
    count = int(re.search(r"--servers (\d+)", str(refusal.value))[1])
    options |= {"strategy": "ps", "cache": "none"}
    with pytest.raises(ResourceError, match=f"each server would need.*\n.*--servers {count},"):
        clickmill.train(**options, servers=count - 1)
    with pytest.raises(KeyboardInterrupt):
        clickmill.train(**options, servers=count)
    with pytest.raises(UsageError, match="--staleness is for --strategy ps or hybrid"):
        clickmill.train(base_dir=base, staleness=5, **TINY)
