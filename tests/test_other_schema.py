"""The commands work with a schema that is not Criteo's, and their results agree with pandas."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import clickmill
from clickmill import DataError, Transform, UsageError, WorkspaceError
from clickmill.arrays import Block, dense_keys
from clickmill.backends import host
from clickmill.schema import Schema
from tests.support import oracle
from tests.support.commands import contents
from tests.support.rows import create_workspace
from tests.support.serving import Server

LABEL, DENSE, CATEGORICAL = "bought", ["price", "age"], ["shopper", "item", "site"]
SCHEMA = Schema(LABEL, tuple(DENSE), tuple(CATEGORICAL))
DAY_ROWS, MIN_COUNT = 300, 3


def make_rows(count):
    """Returns random rows with missing cells, rare values, and labels that depend on the site."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"price": random.lognormal(8, 2, count).astype(int)}, dtype="Int64")
    rows["age"] = pd.array(random.integers(-1, 90, count), "Int64")
    for name, distinct in zip(CATEGORICAL, (200, 20, 2), strict=True):
        hashes = [f"{value:08x}" for value in random.integers(2**32, size=distinct)]
        rows[name] = pd.array(random.choice(hashes, count), "string")
    chances = np.where(rows["site"] == rows["site"][0], 0.8, 0.1)
    rows = rows.mask(random.random(rows.shape) < 0.1)
    rows.insert(0, LABEL, (random.random(count) < chances).astype(np.int32))
    return rows


ROWS = make_rows(3 * DAY_ROWS)
DAYS = [ROWS[start : start + DAY_ROWS] for start in range(0, len(ROWS), DAY_ROWS)]


def logarithms(rows):
    return np.log1p(rows[DENSE].fillna(0).clip(lower=0).astype(float))


def vocabulary(column):
    return [value for value, count in oracle.ranked(column) if count >= MIN_COUNT]


def expected_rows(rows, fitted_rows):
    """Returns what the default recipe makes of `rows` after a fit to `fitted_rows`."""
    fitted = logarithms(fitted_rows)
    expected = rows[[LABEL]].join((logarithms(rows) - fitted.mean()) / fitted.std())
    for name in CATEGORICAL:
        ids = {value: id_ for id_, value in enumerate(vocabulary(fitted_rows[name]), 3)}
        expected[name] = [1 if value is pd.NA else ids.get(value, 2) for value in rows[name]]
    return expected.reset_index(drop=True)


def assert_rows_equal(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=1e-5)


@pytest.fixture
def days(tmp_path, base):
    """Starts the workspace, and returns days as bare text, as reordered CSV and as Parquet."""
    create_workspace(base, SCHEMA)
    paths = [tmp_path / name for name in ("day_0", "day_1.csv", "day_2.parquet")]
    DAYS[0].to_csv(paths[0], sep="\t", header=False, index=False)
    DAYS[1][ROWS.columns[::-1]].rename(columns=str.title).to_csv(paths[1], index=False)
    DAYS[2].astype(dict.fromkeys(DENSE, "Int32")).to_parquet(paths[2], index=False)
    return paths


def test_rows_are_prepared_described_clustered_reported_and_exported(mill, base, days, tmp_path):
    result = mill.run(days, min_count=MIN_COUNT, part_rows=200, k=3, labels=True)
    expected = expected_rows(ROWS, ROWS)
    assert_rows_equal(pd.read_parquet(base / "crit_parquet"), expected)
    table = pa.Table.from_pandas(ROWS)
    assert_rows_equal(Transform.load(base / "transform").apply(table).to_pandas(), expected)

    stats = json.loads((base / "stats.json").read_text())
    assert (stats["rows"], stats["clicks"]) == (len(ROWS), ROWS[LABEL].sum())
    assert list(stats["columns"]) == DENSE + CATEGORICAL
    for name, column in stats["columns"].items():
        assert (column["nulls"], column["distinct"]) == (
            ROWS[name].isna().sum(),
            ROWS[name].nunique(),
        )
    for name in DENSE:
        figures = oracle.describe_dense(ROWS[name])
        assert {figure: stats["columns"][name][figure] for figure in figures} == figures
    for name in CATEGORICAL:
        top = [(entry["value"], entry["count"]) for entry in stats["columns"][name]["top"]]
        assert top == oracle.ranked(ROWS[name])[:20]
    assert stats["correlations"]["columns"] == DENSE
    np.testing.assert_allclose(stats["correlations"]["matrix"], logarithms(ROWS).corr(), atol=1e-4)

    kmeans = json.loads(result.cluster.path.read_text())
    labels, inertia = oracle.nearest(expected[DENSE], kmeans["centers"])
    assert kmeans["columns"] == DENSE
    assert kmeans["inertia"] == pytest.approx(inertia, rel=1e-4)
    assert pd.read_parquet(result.cluster.labels)["cluster"].tolist() == labels.tolist()
    clicks = ROWS[LABEL].groupby(labels).sum().tolist()
    assert [profile["clicks"] for profile in kmeans["profiles"]] == clicks

    page = mill.report().path.read_text()
    shown = json.loads(re.search(r'id="results"[^>]*>(.*?)</script>', page)[1])
    assert [column["name"] for column in shown["columns"]] == DENSE + CATEGORICAL
    assert shown["clusterings"][0]["sizes"] == np.bincount(labels).tolist()

    assert mill.cluster(k=2, columns="AGE").columns == ("age",)
    with pytest.raises(UsageError, match="price, age"):
        mill.cluster(columns="I1")

    mill.export(format="csv", out=tmp_path / "csv")
    assert_rows_equal(pd.read_csv(tmp_path / "csv/part-000000.csv"), expected)
    mill.prepare(recipe="torchrec")
    mill.export(format="torchrec", out=tmp_path / "npy")
    dense = np.log(DAYS[0][DENSE].fillna(0).to_numpy(float) + 3)
    np.testing.assert_allclose(np.load(tmp_path / "npy/day_0_dense.npy"), dense, rtol=1e-6)
    assert np.load(tmp_path / "npy/day_0_sparse.npy").shape == (DAY_ROWS, len(CATEGORICAL))


def test_gpu_backend_writes_the_same_bytes(mill, base, days, tmp_path, monkeypatch):
    monkeypatch.setenv("CLICKMILL_CUDA_ON_HOST", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    options = {"min_count": MIN_COUNT, "part_rows": 200}
    mill.prepare(days, backend="cpu", **options)
    create_workspace(tmp_path / "gpu", SCHEMA)
    result = clickmill.prepare(days, base_dir=tmp_path / "gpu", backend="gpu", gpus=1, **options)
    assert result.backend == "gpu"
    assert contents(tmp_path / "gpu") == contents(base)


@pytest.mark.usefixtures("training")
@pytest.mark.slow
def test_model_is_trained_and_scores_files_and_requests(mill, base, days, tmp_path):
    from safetensors.numpy import load_file

    for module in "onnxruntime", "uvicorn":
        pytest.importorskip(module, reason="needs the serve extra")

    mill.prepare(days, min_count=MIN_COUNT)
    version = mill.train(model="lr", valid_days=2, epochs=3, batch_size=50).path

    # The model's transform is fitted again, to the training days alone.
    training_rows = pd.concat(DAYS[:2])
    rows = expected_rows(DAYS[2], training_rows)
    sizes = [len(vocabulary(training_rows[name])) + 3 for name in CATEGORICAL]
    network = load_file(version / "network.safetensors")
    weights = load_file(version / "embeddings.safetensors")["embeddings"][:, 0]
    assert len(weights) == sum(sizes)
    logits = weights[rows[CATEGORICAL].to_numpy() + np.cumsum(sizes) - sizes].sum(axis=1)
    logits = logits + rows[DENSE].to_numpy() @ network["linear"] + network["bias"]
    expected = 1 / (1 + np.exp(-logits))
    assert np.corrcoef(expected, rows[LABEL])[0, 1] > 0.4

    # Another workspace has Criteo's schema, so only the model can tell how to read the rows.
    out = tmp_path / "scores.parquet"
    mill.predict(days[2], base_dir=tmp_path / "elsewhere", model=version, out=out)
    np.testing.assert_allclose(pd.read_parquet(out)["score"], expected, atol=1e-5)

    lines = DAYS[2].to_csv(sep="\t", header=False, index=False).splitlines()
    with Server(base, "--workers", 1) as server:
        np.testing.assert_allclose(server.score("lr", lines)[1], expected, atol=1e-5)
        status, error = server.score("lr", ["1\t5\t7\t\tnonsense\t"])
    assert status == 400
    assert "column item" in error


def test_errors_name_the_schemas_own_columns(mill, days, tmp_path):
    DAYS[0].drop(columns="item").to_csv(days[1], index=False)
    with pytest.raises(DataError, match=r"no column item\.\n.*price, age and shopper, item, site"):
        mill.prepare(days[1])
    days[0].write_text(days[0].read_text() + "1\t5\told\t\t\t\n")
    with pytest.raises(DataError, match='line 301, column age: "old" is not a 32-bit integer'):
        mill.prepare(days[0])


def test_criteo_workspace_stores_no_schema_and_refuses_another_transform(
    mill, base, days, tmp_path
):
    mill.prepare(days)
    criteo = tmp_path / "criteo"
    mill.synth(base_dir=criteo, days=0, rows=50)
    with pytest.raises(
        WorkspaceError, match=r"fitted on the columns bought, .* has label, I1 to I13"
    ):
        mill.prepare(base_dir=criteo, transform=base / "transform")
    mill.prepare(base_dir=criteo)
    for folder in base, criteo:
        manifest = json.loads((folder / ".clickmill/manifest.json").read_text())
        transform = json.loads((folder / "transform/transform.json").read_text())
        assert ("schema" in manifest["request"]) == (folder == base)
        assert ("custom_schema" in transform) == (folder == base)


def test_stored_column_name_cannot_lead_out_of_the_transform(mill, base, days):
    mill.prepare(days)
    path = base / "transform/transform.json"
    path.write_text(path.read_text().replace('"item"', '"../item"'))
    with pytest.raises(WorkspaceError, match="does not describe each column"):
        Transform.load(base / "transform")


def test_serving_kernel_takes_more_dense_columns_than_a_word_has_bits():
    dense_count = 70
    schema = Schema(LABEL, tuple(f"x{n}" for n in range(dense_count)), ("item",))
    block = Block.empty(schema, 2, labelled=False)
    block.missing[:] = False
    values = np.ones((dense_count, 2), np.int32)
    values[[3, 69], 1] = 1000
    block.keys[:-1] = dense_keys(values)
    block.keys[-1] = 7, 8
    near = np.arange(2 * dense_count, dtype=np.int32).reshape(dense_count, 2)
    # The item 7 has the id 5, and any other item has the id 2.
    table = np.array([7], np.uint32), np.array([5], np.int32), np.array([0, 1], np.uint32), 2
    fillings = np.zeros(dense_count + 1, np.int32)
    words, unfinished = host().block_look_up(near, 2**31, [table], fillings)(block)
    assert unfinished == [3, 69]
    assert words[:-1, 0].tolist() == near[:, 1].tolist()
    assert words[-1].tolist() == [5, 2]
