"""Exports, training, `predict` and the server work on a log with every role."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import clickmill
from clickmill import DataError
from clickmill.jobs.export import shuffle
from tests.support import shop
from tests.support.serving import Server
from tests.support.training import MODELS, TINY, metrics_of, scores_in

TRAIN, VALID = shop.make_rows(2500, 1), shop.make_rows(400, 2)


@pytest.fixture
def days(jobs, tmp_path):
    """Prepares a training day and a validation day, with an added encoding."""
    paths = [
        shop.write_csv(tmp_path / f"day_{n}.csv", rows) for n, rows in enumerate((TRAIN, VALID))
    ]
    (tmp_path / "recipe.toml").write_text('[columns.country]\nadd = ["count", "target"]')
    schema = shop.write_schema(tmp_path)
    jobs.prepare(paths, schema=schema, recipe=tmp_path / "recipe.toml", part_rows=500)
    return paths


@pytest.mark.usefixtures("days")
def test_exports_carry_ids_times_and_lists(jobs, base, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "FAN_IN", 2)
    monkeypatch.setattr(shuffle, "SPAN_ROWS", 700)
    prepared = pq.read_table(base / "crit_parquet")
    jobs.export(format="parquet", out=tmp_path / "plain", shards=3)
    assert pq.read_table(tmp_path / "plain").equals(prepared)
    jobs.export(format="merlin", out=tmp_path / "shuffled", shuffle=True, shards=2)
    shuffled = pq.read_table(tmp_path / "shuffled")
    assert not shuffled.equals(prepared)
    assert shuffled.sort_by("request").equals(prepared.sort_by("request"))
    features = json.loads((tmp_path / "shuffled/.merlin/schema.json").read_text())["feature"]
    assert [each["name"] for each in features if "list" in each["annotation"]["tag"]] == [
        "history",
        "genres",
    ]

    jobs.export(format="csv", out=tmp_path / "csv")
    frame = pd.read_csv(tmp_path / "csv/part-000000.csv", dtype=str, keep_default_na=False)
    assert list(frame["request"]) == prepared["request"].to_pylist()
    assert [list(map(int, cell.split())) for cell in frame["history"]] == prepared[
        "history"
    ].to_pylist()
    for name in "torchrec", "dlrm", "hugectr":
        with pytest.raises(DataError, match=f"The format {name} has a fixed layout"):
            jobs.export(format=name, out=tmp_path / name)


def test_ids_stay_text_in_a_spreadsheet(jobs, tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-2+3|x", "-12", "@name", "a,b"]
    path = shop.write_csv(tmp_path / "log.csv", [{"id": each, "x": 1} for each in ids])
    (tmp_path / "s.toml").write_text('[columns]\nid = { role = "id" }\nx = { role = "numeric" }')
    jobs.prepare(path, schema=tmp_path / "s.toml")
    jobs.export(format="csv", out=tmp_path / "csv")
    exported = pd.read_csv(tmp_path / "csv/part-000000.csv", dtype=str)
    assert list(exported["id"]) == [f"'{each}" for each in ids[:3]] + ids[3:]


def request_of(rows, names=shop.FEATURE_INPUTS):
    return {
        "inputs": [
            {
                "name": name,
                "shape": [len(rows)],
                "datatype": "BYTES",
                "data": [row[name] for row in rows],
            }
            for name in names
        ]
    }


@pytest.mark.slow
@pytest.mark.usefixtures("training")
def test_training_predict_and_the_server_agree(mill, base, days, tmp_path):
    triton = pytest.importorskip("tritonclient.http", reason="needs the serve extra")
    from tests.support import grpc_clients

    mill.train(model="deepfm", valid_days="1")
    metrics = metrics_of(base / "models/deepfm/1")
    assert metrics["auc"] > 0.85  # Without the history's items, about 0.6 could be reached.

    # The model has to hold everything that it needs.
    (tmp_path / "items.dat").unlink()
    shutil.rmtree(base / ".clickmill/tables")
    shutil.rmtree(base / "transform")
    out = tmp_path / "scores.parquet"
    mill.predict(days[1], model="deepfm", out=out)
    table = pq.read_table(out)
    assert table.column_names == ["request", "score"]
    assert table["request"].to_pylist() == [row["request"] for row in VALID]
    scores = scores_in(out)
    is_kept = np.array([row["quantity"] != "0" for row in VALID])
    labels = np.array([int(row["clicked"]) for row in VALID])
    assert roc_auc_score(labels[is_kept], scores[is_kept]) == pytest.approx(
        metrics["auc"], abs=1e-4
    )
    mill.predict(sorted((base / ".clickmill/refit").glob("day_000001*")), model="deepfm", out=out)
    assert pq.read_table(out)["request"].to_pylist() == table["request"].filter(is_kept).to_pylist()
    np.testing.assert_allclose(scores_in(out), scores[is_kept], atol=1e-6)

    bad = [VALID[0], VALID[1] | {"price": "cheap"}, VALID[2]]
    mill.predict(
        shop.write_csv(tmp_path / "bad.csv", bad), model="deepfm", out=out, bad_rows="null"
    )
    assert pq.read_table(out)["request"].to_pylist() == [row["request"] for row in bad]
    np.testing.assert_allclose(scores_in(out), [scores[0], np.nan, scores[2]], atol=1e-6)
    with pytest.raises(DataError, match="triton has a fixed layout"):
        mill.export(format="triton", model="deepfm", out=tmp_path / "triton")

    with Server(base, "--workers", 1, "--grpc-port", 0) as server:
        inputs = server.ask("/v2/models/deepfm")[1]["inputs"]
        assert {each["name"] for each in inputs} == set(shop.FEATURE_INPUTS)
        _, reply = server.ask("/v2/models/deepfm/infer", request_of(VALID))
        np.testing.assert_allclose(reply["outputs"][0]["data"], scores, atol=1e-5)

        tensors, columns = [], {}
        for name in shop.FEATURE_INPUTS:
            cells = np.array([row[name].encode() for row in VALID], object)
            if name in ("price", "item"):
                cells = np.array([float(cell or "nan") for cell in cells])
            tensors.append(
                triton.InferInput(name, [len(VALID)], triton.np_to_triton_dtype(cells.dtype))
            )
            tensors[-1].set_data_from_numpy(cells)
            columns[name] = cells
        with triton.InferenceServerClient(server.address) as client:
            np.testing.assert_allclose(
                client.infer("deepfm", tensors).as_numpy("score"), scores, atol=1e-5
            )
        with grpc_clients.connect(server) as client:
            for typed in False, True:
                found = grpc_clients.score(client, "deepfm", columns, typed=typed)
                np.testing.assert_allclose(found, scores, atol=1e-5)

        for request, message in [
            (request_of(bad), 'row 2, column price: "cheap" is not a number'),
            (request_of(VALID, shop.FEATURE_INPUTS[1:]), "has no column price"),
            (request_of([VALID[0] | {"item": 7}]), "its data is not BYTES"),
        ]:
            status, reply = server.ask("/v2/models/deepfm/infer", request)
            assert (status, message in reply["error"]) == (400, True), reply
        assert server.ask("/v2/models/deepfm/infer", request_of([]))[1]["outputs"][0]["data"] == []


@pytest.mark.slow
@pytest.mark.usefixtures("training")
@pytest.mark.parametrize(
    "feature", ['price = { role = "numeric" }', 'item = { role = "category" }']
)
def test_every_model_takes_a_single_feature(mill, base, tmp_path, feature):
    from clickmill.models.onnx_graph import onnx_forward
    from clickmill.models.scoring import Scorer
    from clickmill.models.stored import Model

    path = shop.write_csv(tmp_path / "log.csv", VALID)
    (tmp_path / "s.toml").write_text(f'[columns]\nclicked = {{ role = "label" }}\n{feature}')
    mill.prepare(path, schema=tmp_path / "s.toml")
    for name in MODELS:
        if name == "dlrm" and feature.startswith("item"):
            with pytest.raises(clickmill.UsageError, match="learns from pairs"):
                mill.train(model=name, valid_fraction=0.2)
            continue
        mill.train(model=name, valid_fraction=0.2, **TINY)
        model = Model(base / "models" / name / "1")
        rows = clickmill.Transform.load(model.folder / "transform").apply(
            pa.Table.from_pylist(VALID)
        )
        columns = {name: rows[name].chunk(0) for name in rows.column_names}
        dense, sparse = model.shape.inputs.matrices(columns, len(rows))
        served = onnx_forward(model)(
            dense.copy(), model.look_up(model.shape.rows_in_matrix(sparse))
        )
        np.testing.assert_allclose(served, Scorer(model)(dense, sparse), atol=1e-5)


@pytest.mark.usefixtures("training")
@pytest.mark.slow
def test_weights_count_in_the_loss(mill, base, tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"y": random.integers(2, size=4000), "c": random.integers(2, size=4000)})
    frame["w"] = np.where(frame["y"] == frame["c"], 900, 100)
    frame.to_csv(tmp_path / "log.csv", index=False)
    schema = '[columns]\ny = { role = "label" }\nc = { role = "category" }\nw = { role = "weight" }'
    (tmp_path / "s.toml").write_text(schema)
    mill.prepare(tmp_path / "log.csv", schema=tmp_path / "s.toml")
    mill.train(model="lr", valid_fraction=0.1, embedding_learning_rate=0.3)
    mill.predict(tmp_path / "log.csv", model="lr", out=tmp_path / "scores.parquet")
    np.testing.assert_allclose(
        scores_in(tmp_path / "scores.parquet"), 0.1 + 0.8 * frame["c"], atol=0.04
    )


@pytest.mark.usefixtures("training", "days")
def test_the_dataset_pads_lists_and_gives_weights(base):
    dataset = clickmill.dataset(base_dir=base, batch_size=10_000, shuffle=False)
    [(_, sparse, labels, weights)] = list(dataset)
    prepared = pq.read_table(base / "crit_parquet").to_pydict()
    assert (labels.tolist(), weights.tolist()) == (prepared["clicked"], prepared["weight"])
    assert list(dataset.sparse_widths.items())[:3] == [("item", 1), ("country", 1), ("history", 4)]
    assert sparse[:, 2:6].tolist() == [
        items + [-1] * (4 - len(items)) for items in prepared["history"]
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("torchrec", "days")
def test_two_ranks_pool_lists_as_one_does(mill, base, days, tmp_path):
    mill.train(model="fm", valid_days="1", workers=2, client=None, epochs=3)
    mill.predict(days[1], model="fm", out=tmp_path / "scores.parquet")
    is_kept = np.array([row["quantity"] != "0" for row in VALID])
    labels = np.array([int(row["clicked"]) for row in VALID])[is_kept]
    metrics = metrics_of(base / "models/fm/1")
    assert (metrics["ranks"], metrics["auc"] > 0.75) == (2, True)
    auc = roc_auc_score(labels, scores_in(tmp_path / "scores.parquet")[is_kept])
    assert auc == pytest.approx(metrics["auc"], abs=1e-4)
