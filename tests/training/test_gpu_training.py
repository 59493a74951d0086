"""The GPU's loader and training step match the CPU's, on a GPU and with a simulated CUDA graph.

The tests for a GPU need only pytest, torch and clickmill's core dependencies:

    pytest -m hardware tests/training/test_gpu_training.py
"""

import gc
import shutil
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, ResourceError
from clickmill.backends import CPU, GPU
from clickmill.criteo import CRITEO
from clickmill.models.shape import ModelInputs
from clickmill.prepared.splits import RandomSplit
from clickmill.schema import Column
from clickmill.training import loader
from clickmill.training.loader import EpochPartition
from clickmill.training.row_selection import FileSelection, RowSelection, size_and_mtime
from tests.support.commands import last_log
from tests.support.graphs import write_graph
from tests.support.training import MODELS, checkpointed_step, in_this_process, metrics_of

FILE_ROWS = [300, 1, 45, 700, 2, 130, 260, 63]
INPUTS = ModelInputs(
    [Column("I1", "int32"), Column("I2", "float32")],
    [Column("C1", "int32", sum(FILE_ROWS))],
    CRITEO,
)
OPTIONS = {"model": "dlrm", "valid_days": 2, "hidden": [32], "epochs": 2, "batch_size": 512}


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.hardware),
        "cpu",
    ]
)
def device(request, monkeypatch):
    torch = pytest.importorskip("torch", reason="needs the train extra")
    if request.param == "cpu":
        from tests.support.recorded_graphs import record_graphs

        monkeypatch.setenv("CLICKMILL_CUDA_ON_HOST", "1")
        record_graphs(monkeypatch)
    elif torch.cuda.is_available():
        monkeypatch.delenv("CLICKMILL_CUDA_ON_HOST", raising=False)
        gc.collect()  # Freeing an earlier test's graph during a capture would break the capture.
    else:
        pytest.skip("needs a GPU and a CUDA build of torch")
    return request.param


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "WINDOW_ROWS", 200)
    monkeypatch.setattr(loader, "CHUNK_ROWS", 64)
    spans, first = [], 0
    for size in FILE_ROWS:
        numbers, path = np.arange(first, first + size, dtype=np.int32), tmp_path / str(first)
        columns = {"label": numbers % 2, "I1": -numbers, "I2": np.float32(numbers / 7)}
        pq.write_table(pa.table(columns | {"C1": numbers}), path)
        spans.append(FileSelection(str(path), first, 0, size, size_and_mtime(path)))
        first += size
    return RowSelection(spans)


def loaded_on(device, *arguments):
    import torch

    from clickmill.training.device_loader import device_batches

    # All are kept until the end, so a batch that a later window overwrites would show.
    actual = [batch[:3] for batch in device_batches(torch.device(device), *arguments)]
    assert {each.device.type for batch in actual for each in batch} <= {device}
    return [[each.cpu().numpy() for each in batch] for batch in actual]


def test_the_device_gets_exactly_the_cpus_batches(device, rows):
    draw = RandomSplit.from_fractions([Fraction(4, 5), Fraction(1, 5)], rows.row_count, 3)
    spans = [replace(span, rows=draw.counts(span.first_row, span.rows)[1]) for span in rows.spans]
    for arguments in [
        (rows, INPUTS, 90, EpochPartition()),
        (rows, INPUTS, 90, EpochPartition(), None, 5),
        (rows, INPUTS, 90, EpochPartition(), (1, 0)),
        (rows, INPUTS, 90, EpochPartition(), (1, 0), 7),
        (rows, INPUTS, 4000, EpochPartition(), (1, 1)),
        (rows, ModelInputs([], INPUTS.sparse, CRITEO), 7, EpochPartition(1, 3), (4, 0)),
        (rows.between(100, 1200), INPUTS, 64, EpochPartition(), (2, 0)),
        (rows.between(0, 2), INPUTS, 1, EpochPartition(0, 3), (2, 0)),
        (RowSelection(spans, draw, 1), INPUTS, 32, EpochPartition(), (5, 0)),
    ]:
        expected = list(loader.host_batches(*arguments))
        assert expected
        for actual, batch in zip(loaded_on(device, *arguments), expected, strict=True):
            for ours, theirs in zip(actual, batch[:3], strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_wrong_id_and_a_changed_file_are_refused(device, rows):
    with pytest.raises(DataError, match="column C1: the id 1400 is not from 0 to 1399"):
        loaded_on(
            device,
            rows,
            ModelInputs([], [Column("C1", "int32", 1400)], CRITEO),
            50,
            EpochPartition(),
            (0, 0),
        )
    path = rows.spans[3].path
    pq.write_table(pq.read_table(path), path, compression="zstd")
    with pytest.raises(DataError, match="prepared anew"):
        loaded_on(device, rows, INPUTS, 50, EpochPartition(), (0, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((model, {"precision": "float32"}) for model in MODELS),
        *((model, {"precision": "bfloat16"}) for model in MODELS),
        ("dlrm", {"optimizer": "sgd", "learning_rate": 0.1, "embedding_optimizer": "sgd"}),
        ("dcnv2", {"optimizer": "adagrad", "max_table_rows": 20, "stacked": True}),
    ],
    ids=str,
)
def test_the_graph_takes_the_eager_steps(device, tmp_path, model, options):
    from tests.support import trainers

    shape = trainers.shape_of(model, dropout=0.3, embedding_std=0.3, **options)
    eager, graphed = trainers.eager(shape, device, GPU), trainers.graphed(shape, device)
    start = trainers.saved_weights(eager, tmp_path / "start")
    np.testing.assert_equal(trainers.saved_weights(graphed, tmp_path / "warm"), start)
    losses = [trainers.take_steps(each, device, range(8)) for each in (eager, graphed)]
    expected = trainers.saved_weights(eager, tmp_path / "eager")
    actual = trainers.saved_weights(graphed, tmp_path / "graphed")
    # A GPU adds gradients up in no fixed order, and bfloat16 magnifies the difference.
    tolerance = 1e-6 if device == "cpu" else 0.05 if eager.uses_bfloat16 else 0.01
    assert trainers.disagreement(actual, expected, start) < tolerance
    assert losses[1] == pytest.approx(losses[0], rel=tolerance / 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "embedding_optimizer"),
    [("adam", "adagrad"), ("adagrad", "adagrad"), ("sgd", "sgd")],
)
def test_either_backend_resumes_from_the_others_checkpoint(
    device, tmp_path, optimizer, embedding_optimizer
):
    from tests.support import trainers

    optimizers = {"optimizer": optimizer, "embedding_optimizer": embedding_optimizer}
    shape = trainers.shape_of(
        "deepfm", dropout=0, precision="float32", max_table_rows=40, embedding_std=0.3, **optimizers
    )
    reference, graphed = trainers.eager(shape, "cpu", CPU), trainers.graphed(shape, device)
    trainers.take_steps(reference, "cpu", range(2))
    start = trainers.saved_weights(reference, tmp_path / "first")
    graphed.load(tmp_path / "first", with_optimizer=True)
    trainers.take_steps(graphed, device, range(2, 6))
    trainers.saved_weights(graphed, tmp_path / "second")
    resumed = trainers.eager(shape, "cpu", CPU)
    resumed.load(tmp_path / "second", with_optimizer=True)
    trainers.take_steps(resumed, "cpu", range(6, 9))
    trainers.take_steps(reference, "cpu", range(2, 9))
    actual = trainers.saved_weights(resumed, tmp_path / "resumed")
    expected = trainers.saved_weights(reference, tmp_path / "reference")
    assert trainers.disagreement(actual, expected, start) < (1e-3 if device == "cpu" else 0.01)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    clickmill.synth(base_dir=folder, days="0-2", rows=30_000, workers=1)
    clickmill.prepare(base_dir=folder, part_rows=7000, workers=1, backend=CPU)
    return folder


@pytest.fixture
def train(prepared, base):
    shutil.copytree(prepared, base)
    return lambda **options: clickmill.train(base_dir=base, workers=1, **OPTIONS | options)


@pytest.mark.slow
def test_the_whole_job_reaches_the_cpus_auc(device, train, base):
    actual = train(backend=GPU)
    assert ("No GPU was used" in last_log(base)) == (device == "cpu")
    with in_this_process():
        expected = train(backend=CPU)
    assert (actual.backend, expected.backend) == (GPU, CPU)
    assert expected.auc > 0.65
    # A GPU draws other first embeddings and other dropout masks, which shows with so few rows.
    assert actual.auc == pytest.approx(expected.auc, abs=0.001 if device == "cpu" else 0.02)
    curves = [metrics_of(each.path)["curve"] for each in (actual, expected)]
    for ours, theirs in zip(*curves, strict=True):
        assert ours["samples"] == theirs["samples"]
        assert ours["train_log_loss"] == pytest.approx(theirs["train_log_loss"], rel=0.05)


@pytest.mark.slow
def test_a_job_that_changes_backend_twice_reaches_the_cpus_auc(device, train, base):
    options = {"dropout": 0, "precision": "float32", "checkpoint_seconds": 1e-6}
    with in_this_process():
        expected = train(backend=CPU, **options)
    for backend in CPU, GPU:
        before = checkpointed_step(base)

        def fail_after_a_checkpoint(message, before=before):
            if message.progress and checkpointed_step(base) > before:
                raise ResourceError("Lost.")

        with in_this_process(fail_after_a_checkpoint), pytest.raises(ResourceError, match="Lost"):
            train(backend=backend, **options)
    with in_this_process():
        actual = train(backend=CPU, **options)
    assert actual.auc == pytest.approx(expected.auc, abs=0.002)
    assert actual.log_loss == pytest.approx(expected.log_loss, rel=0.002)


@pytest.mark.hardware
@pytest.mark.parametrize(("task", "metric"), [("classify", "accuracy"), ("link", "auc")])
def test_a_graph_model_learns_on_a_gpu_as_on_the_cpu(tmp_path, task, metric):
    options = {"base_dir": tmp_path / "graph", "task": task, "valid_fraction": 0.3, "epochs": 20}
    clickmill.graph_build(base_dir=options["base_dir"], **write_graph(tmp_path))
    actual, expected = (clickmill.graph_train(backend=each, **options) for each in (GPU, CPU))
    assert actual.backend == GPU
    assert getattr(actual, metric) == pytest.approx(getattr(expected, metric), abs=0.06)
