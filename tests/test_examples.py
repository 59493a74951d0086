"""The scripts in examples/ run, and what they print agrees with the files that they write."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from benchmarks import daily_loop
from clickmill.models.versions import find_model

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, workspace):
    """Runs one script, and returns each line that it prints as `name: value` in a dict."""
    command = [sys.executable, EXAMPLES / name, workspace]
    output = subprocess.check_output(command, text=True)
    return dict(line.split(": ", 1) for line in output.splitlines() if ": " in line)


def raw_rows(workspace, pattern):
    paths = sorted((workspace / "crit_orig").glob(pattern))
    return [line.split("\t") for path in paths for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("examples") / "work"
    return workspace, run_example("pipeline.py", workspace)


def test_pipeline_describes_and_clusters_every_raw_row(pipeline):
    workspace, printed = pipeline
    rows = raw_rows(workspace, "day_*")
    assert int(printed["Clicks"]) == sum(row[0] == "1" for row in rows)
    assert int(printed["Distinct values of C1"]) == len({row[14] for row in rows} - {""})
    assert sum(json.loads(printed["Cluster sizes"])) == len(rows) == 15_000


def test_transform_gives_the_ids_that_prepare_wrote(pipeline):
    workspace, _ = pipeline
    printed = run_example("transform_and_kmeans.py", workspace)
    day_rows = len(raw_rows(workspace, "day_2"))
    last_day_ids = pq.read_table(workspace / "crit_parquet")["C1"].to_pylist()[-day_rows:]
    assert json.loads(printed["First ids of C1"]) == last_day_ids[:5]
    assert sum(json.loads(printed["Cluster sizes"])) == day_rows


def test_predicted_scores_have_the_auc_that_training_reported(pipeline):
    pytest.importorskip("torch", reason="needs the train extra")
    from sklearn.metrics import roc_auc_score

    workspace, _ = pipeline
    printed = run_example("train_and_predict.py", workspace)
    labels = [int(row[0]) for row in raw_rows(workspace, "day_2")]
    scores = pq.read_table(workspace / "scores.parquet")["score"].to_numpy()
    expected = roc_auc_score(labels, scores)
    assert float(printed["Validation AUC"]) == pytest.approx(expected, abs=1e-3)


def run_daily_loop(folder, corruptions, **options):
    for module in "torch", "onnxruntime", "uvicorn":
        pytest.importorskip(module, reason="needs the train and serve extras")
    days = [daily_loop.make_day(n, 6000, kind) for n, kind in enumerate(corruptions)]
    outcome = daily_loop.run_loop(folder, "work", days, **options)
    assert set(outcome.traffic.statuses) == {200}
    return outcome


def test_daily_loop_keeps_corrupt_days_from_the_served_model(tmp_path):
    outcome = run_daily_loop(tmp_path, [None, None, "columns", "labels", None])
    assert outcome.statuses[:3] + outcome.statuses[4:] == [0, 0, 3, 3]
    learned = set().union(*(outcome.learned_days[each] for each in outcome.traffic.versions))
    assert learned <= {"2026-03-01", "2026-03-02"}
    assert "2026-03-04" in outcome.learned_days[3]  # The gate has held this version back.


@pytest.mark.extended
def test_daily_loop_ends_alike_however_often_it_is_killed(tmp_path):
    corruptions = [None, None, None, "labels", None, "columns", None, None, None, None]
    calm = run_daily_loop(tmp_path / "calm", corruptions)
    killed = run_daily_loop(tmp_path / "killed", corruptions, kills_per_day=3)
    assert killed.kills > 5
    assert list(killed.learned_days.values()) == list(calm.learned_days.values())
    weights = [
        find_model(tmp_path / name / "work/models", "deepfm").identity
        for name in ("calm", "killed")
    ]
    assert weights[0] == weights[1]


def test_daily_loop_takes_days_in_natural_order_and_refuses_a_copy_and_a_late_day(tmp_path):
    pytest.importorskip("torch", reason="needs the train extra")
    (tmp_path / "logs").mkdir()
    (tmp_path / "schema.toml").write_text(daily_loop.SCHEMA)
    for name in "day_9", "day_10", "day_8":
        daily_loop.make_day(0, 500).to_csv(tmp_path / f"logs/{name}.csv", index=False)
        status = daily_loop.run_script(tmp_path, tmp_path / "work", [])
        assert status == (0 if name == "day_9" else 3)
    assert daily_loop.run_script(tmp_path, tmp_path / "work", []) == 0
    assert [path.name[:10] for path in tmp_path.glob("work/crit_parquet/*")] == ["day_000009"]
