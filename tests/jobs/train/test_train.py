"""`train` gives models that follow their papers, score correctly, and can be trained further."""

import itertools
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import clickmill
from clickmill import DataError, ResourceError, UsageError, WorkspaceError
from clickmill.backends import host
from clickmill.models.settings import parse_settings, presets
from clickmill.models.stored import Model
from tests.support import oracle
from tests.support.commands import last_log
from tests.support.rows import make_rows, with_cell, write, write_gzip, write_hub, write_text
from tests.support.training import (
    MODELS,
    TINY,
    checkpointed_step,
    in_this_process,
    metrics_of,
    scores_in,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("training")]

ROWS = make_rows(900)


@pytest.fixture
def days(mill, base):
    paths = [write_text(base / f"crit_orig/day_{n}", ROWS[n * 300 :][:300]) for n in range(3)]
    mill.prepare(min_count=2, fit_days="0-1")
    return paths


@pytest.fixture
def predicted(base, tmp_path, client):
    def predict(inputs, model, **options):
        out = tmp_path / "scores.parquet"
        clickmill.predict(inputs, model=model, out=out, base_dir=base, client=client, **options)
        return scores_in(out)

    return predict


def by_the_paper(model, weights, x, rows):
    """Returns one row's logit by the model's published formula, with every sum written out."""
    kind, dim = model.metadata.settings.model, model.shape.dim

    def mlp(name, values):
        for n in itertools.takewhile(lambda n: f"{name}.{n}.bias" in weights, itertools.count()):
            values = np.maximum(
                0, weights[f"{name}.{n}.weight"] @ values + weights[f"{name}.{n}.bias"]
            )
        return values

    def dots(vectors):
        return [a @ b for a, b in itertools.combinations(vectors, 2)]

    def top(values, *beside):
        return (weights["head.weight"] @ np.concatenate([mlp("deep", values), *beside]))[0]

    if kind == "dlrm":
        return top(np.concatenate([mlp("bottom", x), dots([mlp("bottom", x), *rows])]))
    first = last = np.concatenate([rows[:, :dim].ravel(), x])
    if kind.startswith("dcn"):
        for n in range(2):
            matrix = weights[f"crosses.{n}.weight"]
            if kind == "dcn":
                last = np.outer(first, last) @ matrix[0] + weights["shifts"][n] + last
            else:
                matrix = matrix @ weights[f"narrowings.{n}.weight"]
                last = first * (matrix @ last + weights[f"crosses.{n}.bias"]) + last
        return top(first, last)
    shallow = rows[:, -1].sum()
    if "fm" in kind:
        shallow += sum(dots([*rows[:, :dim], *(x[:, None] * weights["factors"])]))
    return weights["linear"] @ x + (
        0.1 * shallow + top(first) if "head.weight" in weights else shallow
    )


@pytest.mark.parametrize("kind", MODELS)
def test_scores_follow_the_paper_and_the_metrics_follow_the_scores(
    mill, base, days, predicted, kind
):
    from safetensors.numpy import load_file

    result = mill.train(model=kind, valid_days=2, embedding_std=0.3, **TINY)
    scores, labels, found = predicted(days[2], kind), ROWS["label"][600:], metrics_of(result.path)
    assert found["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-4)
    assert found["log_loss"] == pytest.approx(log_loss(labels, scores), abs=1e-5)
    assert (found["rows"], found["train_rows"], len(found["curve"])) == (300, 540, 8)
    assert not found["transform_saw_validation"]
    weights = load_file(result.path / "network.safetensors")
    matrix = load_file(result.path / "embeddings.safetensors")["embeddings"]
    sizes = [
        len(pd.read_parquet(base / f"transform/vocab/{c}.parquet")) + 3 for c in oracle.CATEGORICAL
    ]
    assert len(matrix) == sum(sizes)
    for at, row in pd.read_parquet(base / "crit_parquet")[600:605].iterrows():
        rows = matrix[row[oracle.CATEGORICAL].to_numpy(int) + np.cumsum(sizes) - sizes]
        logit = by_the_paper(Model(result.path), weights, row[oracle.DENSE].to_numpy(), rows)
        assert scores[at - 600] == pytest.approx(
            1 / (1 + np.exp(-logit - weights["bias"])), abs=1e-5
        )


@pytest.mark.parametrize("optimizer", ["Adagrad", "SGD"])
def test_both_sparse_updates_equal_torchs_optimizer(optimizer):
    import torch

    from clickmill.training.tables import update_rows

    table = torch.nn.Embedding(50, 17)
    stepper = getattr(torch.optim, optimizer)(
        table.parameters(), 0.1, **{"eps": 0.3} if optimizer == "Adagrad" else {}
    )
    shape = (50, 17) if optimizer == "Adagrad" else (0, 0)
    on_cpu, anywhere = ([table.weight.detach().clone(), torch.zeros(shape)] for _ in range(2))
    owners = torch.zeros(50, dtype=torch.int32)
    for _ in range(3):
        rows, gradients = torch.randint(40, (70,)), torch.randn(70, 17)
        stepper.zero_grad()
        table(rows).backward(gradients)
        stepper.step()
        host().update_rows(*(each.numpy() for each in (*on_cpu, rows, gradients)), 0.1, 0.3)
        update_rows(*anywhere, rows, gradients, 0.1, 0.3, scratch=owners)
    for weights, _ in on_cpu, anywhere:
        torch.testing.assert_close(weights, table.weight.detach())


def test_dlrms_own_gradient_equals_the_numerical_one(mill, days):
    import torch

    from clickmill.models.networks import build_network

    network = build_network(Model(mill.train(model="dlrm", valid_days=2, **TINY).path).shape)
    inputs = (
        torch.randn(shape, dtype=float, requires_grad=True) for shape in ((2, 13), (2, 26, 3))
    )
    assert torch.autograd.gradcheck(network.double().eval().logits, tuple(inputs))


@pytest.mark.parametrize(
    ("recipe", "preset"),
    [("dlrm", "mlperf-dlrm"), ("torchrec", "mlperf-dcnv2"), ("bars-x4", "bars")],
)
def test_presets_train_on_their_recipes_in_mixed_precision(
    mill, days, predicted, recipe, preset, tmp_path
):
    mill.prepare(recipe=recipe)
    config = write(
        tmp_path / "my.toml", b"max_table_rows = 20\nbottom = [4]\nepochs = 9\ncross_rank = 0"
    )
    rates = {"learning_rate": 0.01, "precision": "bfloat16"}
    result = mill.train(preset=preset, config=config, valid_fraction=0.25, **TINY, **rates)
    model, found = Model(result.path), metrics_of(result.path)
    assert (found["rows"], found["epochs"], found["precision"]) == (225, 2, "bfloat16")
    assert model.metadata.settings.optimizer == parse_settings(presets()[preset], "")["optimizer"]
    assert len(model.embeddings) <= 20 * len(model.shape.inputs.sparse)
    assert found["transform_saw_validation"] == (recipe != "bars-x4")
    assert 0 < predicted(days, result.name).mean() < 1


def test_early_stopping_publishes_the_best_weights(mill, days):
    options = TINY | {"model": "fm", "valid_days": 2, "embedding_learning_rate": 0.1, "epochs": 50}
    options["patience"] = 4
    found = metrics_of(mill.train(**options).path)
    counting = [point for point in found["curve"] if point["epoch"] >= 1]
    assert found["best_epoch"] == min(counting, key=lambda point: point["log_loss"])["epoch"] == 1
    assert found["epochs"] == 2
    assert mill.train(**options | {"epochs": 1}).log_loss == found["log_loss"]


def test_progress_begins_before_any_checkpoint_and_counts_this_runs_rows(mill, base, days):
    """The first report must come early, because it shortens the rank's heartbeat timeout."""
    reports, options = [], TINY | {"model": "lr", "valid_days": 2, "holdout_rows": 0}

    def report(message):
        if not message.progress:
            return
        reports.append((checkpointed_step(base), *message.progress))
        if len(reports) == 2:
            raise ResourceError("Lost.")

    with in_this_process(on_message=report):
        with pytest.raises(ResourceError, match="Lost"):
            mill.train(checkpoint_seconds=1e-6, **options)
        mill.train(checkpoint_seconds=1e-6, **options)
    # An epoch has 12 steps of 50 rows, and the first evaluation follows the third.
    assert reports[:4] == [(0, 0, 0), (3, 150, 3 / 24), (3, 0, 0), (6, 150, 3 / 21)]
    assert reports[-1][1:] == (21 * 50, 1)


def test_a_version_stands_alone_and_scores_any_format(mill, base, days, predicted, tmp_path):
    version = mill.train(model="deepfm", valid_days=2, **TINY).path
    look_up = "transform/lookup/C1.npy"
    assert not (version / look_up).samefile(base / look_up)
    expected = predicted(days, "deepfm")
    np.testing.assert_allclose(predicted(base / "crit_parquet", "deepfm/1"), expected, atol=1e-6)
    mill.prepare(min_count=3)
    np.testing.assert_allclose(predicted(base / "crit_parquet", "deepfm"), expected, atol=1e-6)
    moved = shutil.copytree(version, tmp_path / "moved")
    shutil.rmtree(base)
    inputs = [
        write_gzip(tmp_path / "z.gz", ROWS[:400].drop(columns="label")),
        write_hub(tmp_path / "a", ROWS[400:], [200]),
    ]
    np.testing.assert_allclose(predicted(inputs, moved), expected, atol=1e-6)
    assert not base.exists()
    bad = write(tmp_path / "bad", with_cell(ROWS, 3, "C7", b"xyz"))
    with pytest.raises(DataError, match="line 3, column C7"):
        predicted(bad, moved)
    np.testing.assert_allclose(
        predicted(bad, moved, bad_rows="skip"), [*expected[:2], np.nan, *expected[3:]], atol=1e-6
    )
    with pytest.raises(WorkspaceError, match="would replace the input"):
        mill.predict(bad, model=moved, out=bad)
    with (moved / "embeddings.safetensors").open("r+b") as file:
        file.seek(500)
        file.write(b"oops")
    with pytest.raises(WorkspaceError, match=r"embeddings\.safetensors is missing or changed"):
        predicted(inputs, moved)


def test_ids_that_lost_their_metadata_are_not_taken_for_hashes(mill, base, days, predicted):
    mill.prepare(recipe="dlrm")
    mill.train(model="lr", valid_days=2, epochs=1)
    pd.read_parquet(base / "crit_parquet").to_parquet(base / "copy.parquet")
    with pytest.raises(DataError, match="prepared already"):
        predicted(base / "copy.parquet", "lr")


def test_from_goes_on_with_new_days_under_the_same_transform(mill, base, days, predicted):
    first = mill.train(model="dcn", name="daily", train_days=0, valid_days=2, **TINY)
    still = {"learning_rate": 0, "embedding_learning_rate": 0}
    second = mill.train(from_model="daily", valid_days=2, **still)
    assert (second.path, second.days) == (base / "models/daily/2", ("day_1",))
    assert second.log_loss == first.log_loss
    assert mill.train(from_model="daily/1", valid_days=2).log_loss != first.log_loss
    third = mill.train(from_model="daily", valid_days=2, train_days=0, batch_size=25)
    assert "No training day is new" in last_log(base)
    assert Model(third.path).metadata.settings.embedding_epsilon == 1 / 25
    with pytest.raises(DataError, match="has learned from day_0"):
        mill.train(from_model="daily", valid_days=0, train_days=1)
    with pytest.raises(DataError, match="was fitted on day_1"):
        mill.train(from_model="daily/1", valid_days=1)
    with pytest.raises(UsageError, match="cannot change"):
        mill.train(from_model="daily", valid_days=2, hidden="4")


def test_what_cannot_be_trained_is_refused(mill, base, days, tmp_path):
    for kind, options, message in [
        (UsageError, {"valid_days": None}, "either --valid-days or --valid-fraction"),
        (UsageError, {"valid_days": "0-2"}, "No day is left"),
        (UsageError, {"train_days": "1-2"}, "among both"),
        (UsageError, {"model": "xgb"}, '"deepfm", "dlrm"'),
        (UsageError, {"model": None}, "--model is needed"),
        (UsageError, {"hidden": "4,x"}, "--hidden must be a list"),
        (UsageError, {"name": "../x"}, "--name must be"),
        (UsageError, {"config": write(tmp_path / "a.toml", b"lr = 1")}, "learning_rate"),
        (ResourceError, {"memory_limit": "100MB"}, "embedding rows"),
        (ResourceError, {"backend": "gpu", "gpus": 9999}, "torch finds"),
        (DataError, {"optimizer": "sgd", "learning_rate": 1000}, "diverged"),
        (
            DataError,
            {"learning_rate": 1000, "cross_layers": 30, "epochs": 1, "batch_size": 999},
            "diverged",
        ),
    ]:
        with pytest.raises(kind, match=message):
            mill.train(**{"model": "dcn", "valid_days": 2} | options)
    shutil.copy(base / "transform/lookup/C1.npy", base / "transform/lookup/C2.npy")
    with pytest.raises(WorkspaceError, match="not the transform that prepared"):
        mill.train(model="lr", valid_days=2)
    mill.prepare(recipe="raw")
    with pytest.raises(DataError, match="needs ids"):
        mill.train(model="lr", valid_days=2)
    assert not (base / "models").exists()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_dataset_shares_rows_among_ranks_and_their_workers(mill, base, days, monkeypatch):
    import torch

    def epoch(rank, number):
        rows = clickmill.dataset(base_dir=base, days="0-1", batch_size=64, rank=rank, world_size=2)
        rows.set_epoch(number)
        loader = torch.utils.data.DataLoader(rows, batch_size=None, num_workers=2)
        return [torch.cat([y[:, None], dense, ids], 1).tolist() for dense, ids, y in loader]

    first, second = epoch(0, 0), epoch(1, 0)
    expected = pq.read_table(base / "crit_parquet")[:600].to_pandas().to_numpy(np.float32).tolist()
    assert sorted(itertools.chain(*first, *second)) == sorted(expected)
    assert len(first) == len(second) == 6
    assert first == epoch(0, 0) != epoch(0, 1)
    rows = clickmill.dataset(base_dir=base)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert [len(labels) for *_, labels in rows] == [300]
    mill.prepare(min_count=9)
    with pytest.raises(DataError, match="prepared anew"):
        list(rows)


def test_the_core_never_loads_torch(base, days):
    program = "import sys; from clickmill import *; run(base_dir=sys.argv[1]); "
    program += "assert 'torch' not in sys.modules"
    subprocess.check_call([sys.executable, "-c", program, base])


@pytest.mark.extended
def test_default_settings_reach_their_scores_on_real_rows(mill, real_data, tmp_path):
    names = "kaggle_train_head10k.tsv", "kaggle_w261_a.csv", "kaggle_w261_b.csv"
    *seen, new = ((real_data / name).read_text().replace(",", "\t").splitlines() for name in names)
    known = {line[2:] for lines in seen for line in lines}
    clean = "".join(f"{line}\n" for line in new if line[2:] not in known)
    days = [real_data / names[0], real_data / names[1], write(tmp_path / "clean", clean.encode())]
    mill.prepare(days, fit_days=[day.stem for day in days[:2]])
    for kind in MODELS:
        result = mill.train(model=kind, valid_days="clean")
        print(f"{kind}: AUC {result.auc:.4f}, log loss {result.log_loss:.4f}")
        assert result.valid_rows == 9087
        assert result.auc >= (0.74 if kind in ("lr", "fm") else 0.745)
        assert result.log_loss <= 0.465


@pytest.mark.extended
def test_deep_models_find_the_planted_interaction(mill):
    mill.synth(days="0-2", rows=100_000)
    mill.prepare(fit_days="0-1")
    plain = mill.train(model="lr", valid_days=2).auc
    for kind in "deepfm", "dlrm":
        assert mill.train(model=kind, valid_days=2, epochs=3).auc > plain + 0.015
