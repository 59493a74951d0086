"""These tests run the GPU's training code on CPU tensors, to check its operators and messages."""

import numpy as np
import pytest

from clickmill import ResourceError
from clickmill.backends import CPU, GPU
from clickmill.jobs.trainers.resources import GPU_LOADER_BYTES, RANK_BYTES
from clickmill.models.stored import Model
from tests.support.commands import last_log
from tests.support.rows import make_rows, write_text
from tests.support.training import MODELS, TINY, in_this_process, metrics_of

pytestmark = pytest.mark.usefixtures("training")

OPTIONS = TINY | {"model": "deepfm", "valid_days": 2}


@pytest.fixture
def graphs(monkeypatch):
    from tests.support.recorded_graphs import record_graphs

    monkeypatch.setenv("CLICKMILL_CUDA_ON_HOST", "1")
    return record_graphs(monkeypatch)


@pytest.fixture
def days(mill, base):
    rows = make_rows(900)
    for day in range(3):
        write_text(base / f"crit_orig/day_{day}", rows[day * 300 :][:300])
    mill.prepare(min_count=2, fit_days="0-1")


def assert_same_model(actual, expected):
    np.testing.assert_allclose(
        Model(actual.path).embeddings, Model(expected.path).embeddings, atol=1e-5
    )
    assert actual.log_loss == pytest.approx(expected.log_loss, abs=1e-5)
    assert actual.best_epoch == expected.best_epoch


@pytest.mark.parametrize("optimizer", ["adam", "adagrad", "sgd"])
@pytest.mark.parametrize("model", MODELS)
def test_no_operator_of_the_step_needs_the_host(graphs, model, optimizer):
    from tests.support import trainers

    embedding_optimizer = "sgd" if optimizer == "sgd" else "adagrad"
    shape = trainers.shape_of(
        model, optimizer=optimizer, embedding_optimizer=embedding_optimizer, max_table_rows=20
    )
    trainer = trainers.graphed(shape, "cpu")
    [graph] = graphs
    # Adagrad reads its step counts, which stay on the host wherever the weights are.
    states = trainer._optimizer.state.values() if optimizer == "adagrad" else []
    counts = {id(state["step"]) for state in states}
    assert [operator for operator, tensor in graph.hazards if id(tensor) not in counts] == []
    trainers.take_steps(trainer, "cpu", range(5))
    assert graph.replays == 4  # One of the five batches is short.


def test_the_stand_in_notices_what_a_gpu_cannot_capture():
    import torch

    from tests.support.recorded_graphs import RecordedGraph

    values = torch.arange(3)
    for call in (
        values.unique,
        values.nonzero,
        lambda: values.sum().item(),
        lambda: values[values > 0],
        lambda: torch.tensor([1.0]),
    ):
        with RecordedGraph() as graph:
            call()
        assert len(graph.hazards) == 1


@pytest.mark.slow
def test_early_stopping_drawn_rows_and_from_give_the_cpus_models(graphs, mill, days):
    stopping = OPTIONS | {"valid_days": None, "valid_fraction": 0.3, "epochs": 50, "patience": 2}
    stopping["train_days"] = "0-1"  # The continued model is evaluated on day 2.
    actual, expected = (mill.train(backend=backend, **stopping) for backend in (GPU, CPU))
    assert actual.best_epoch < metrics_of(actual.path)["epochs"] < 50
    assert_same_model(actual, expected)
    # The batch is larger than the rows, and the graph is only as large as they are.
    continuing = {"from_model": expected.path, "valid_days": 2, "batch_size": 1 << 24, "epochs": 3}
    assert_same_model(*(mill.train(backend=backend, **continuing) for backend in (GPU, CPU)))
    assert [graph.replays > 0 for graph in graphs] == [True, True]


@pytest.mark.slow
def test_only_an_explicit_gpu_backend_runs_on_the_host(graphs, mill, base, days):
    assert mill.train(backend="auto", **OPTIONS).backend == CPU
    assert not graphs
    assert "No GPU was used" not in last_log(base)
    assert mill.train(backend=GPU, **OPTIONS).backend == GPU
    assert len(graphs) == 1
    assert "No GPU was used" in last_log(base)
    assert "1 rank on the CPU" in last_log(base)


@pytest.mark.slow
def test_the_memory_check_counts_the_gpus_loader(graphs, mill, days):
    limit = RANK_BYTES + GPU_LOADER_BYTES // 2
    assert mill.train(backend=CPU, memory_limit=limit, **OPTIONS).backend == CPU
    with pytest.raises(ResourceError, match="would need"):
        mill.train(backend=GPU, memory_limit=limit, **OPTIONS)


@pytest.mark.slow
def test_a_failed_capture_names_the_switch_that_trains_without_it(graphs, mill, days, monkeypatch):
    from tests.support.recorded_graphs import RecordedGraph

    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing\nAnd so on.")

    monkeypatch.setattr(RecordedGraph, "__enter__", refuse)
    with pytest.raises(ResourceError, match=r"is capturing\)\.\nSet CLICKMILL_CUDA_GRAPH=0"):
        mill.train(backend=GPU, **OPTIONS)
    monkeypatch.setenv("CLICKMILL_CUDA_GRAPH", "0")
    messages = []
    with in_this_process(on_message=messages.append):
        assert_same_model(*(mill.train(backend=backend, **OPTIONS) for backend in (GPU, CPU)))
    logged = [message.text for message in messages if not message.progress]
    assert logged == ["CLICKMILL_CUDA_GRAPH is 0, so steps run eagerly."]
