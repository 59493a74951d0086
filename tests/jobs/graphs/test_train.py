"""Real trainers learn planted groups, and their vectors start a click model without a leak."""

import json
import shutil
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import clickmill
from clickmill import DataError, UsageError
from tests.support.commands import Command, clickmill_command
from tests.support.graphs import GROUPS, write_graph, write_log
from tests.support.training import checkpointed_step, in_this_process

pytestmark = pytest.mark.slow

CLICK_MODEL = {"model": "fm", "valid_days": 2, "epochs": 1, "candidate": True, "quiet": True}


@pytest.fixture(scope="module", autouse=True)
def needs_the_extra():
    pytest.importorskip("torch", reason="needs the train extra")


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """Returns a workspace with the vectors of day 0's users and items, and the result."""
    folder = tmp_path_factory.mktemp("planted")
    days, schema = write_log(folder)
    base = folder / "work"
    clickmill.prepare(days, base_dir=base, schema=schema, min_count=1, quiet=True)
    clickmill.graph_build(base_dir=base, from_columns="user,item", days=0)
    return base, clickmill.graph_train(base_dir=base, task="link")


def test_the_nearest_nodes_are_of_the_same_group_and_have_the_highest_cosines(learned):
    base, result = learned
    assert result.auc > 0.8  # Nothing tells the quarter of negatives that are of the same group.
    rows = pq.read_table(result.path).to_pylist()
    vectors = {(row["column"], row["node"]): np.array(row["embedding"]) for row in rows}
    assert len(vectors) == result.nodes == 280
    for node, column, listed in ("150", "user", None), ("item=7", "item", "user"):
        found = clickmill.graph_neighbours(node, base_dir=base, column=listed, top=5)
        own = vectors[column, found.node]
        cosines = {
            name: vector @ own / np.linalg.norm(vector) / np.linalg.norm(own)
            for (kind, name), vector in vectors.items()
            if kind == "user" and vector is not own
        }
        similarities = [each.similarity for each in found.neighbours]
        assert similarities == pytest.approx(sorted(cosines.values())[:-6:-1], abs=1e-5)
        assert {int(each.node) % GROUPS for each in found.neighbours} == {int(found.node) % GROUPS}
    with pytest.raises(UsageError, match='Write "user=7" or "item=7"'):
        clickmill.graph_neighbours(7, base_dir=base)
    refused = clickmill_command("graph", "neighbours", "nobody", "--base-dir", base, status=2)
    assert 'has no node "nobody"' in refused.stderr


@pytest.mark.parametrize(
    "strategy", ["allreduce", pytest.param("hybrid", marks=pytest.mark.extended)]
)
def test_a_click_model_starts_from_the_vectors_of_its_values(learned, tmp_path, strategy):
    base = shutil.copytree(learned[0], tmp_path / "work")
    options = CLICK_MODEL | {"train_days": 1, "embedding_learning_rate": 0, "strategy": strategy}
    with in_this_process():
        version = clickmill.train(
            base_dir=base, init_embeddings=True, embedding_dim=64, **options
        ).path
    [matrix] = load_file(version / "embeddings.safetensors").values()
    first_row, ours, theirs = 0, [], []
    for column in "user", "item":
        nodes = pq.read_table(learned[1].path, filters=[("column", "=", column)]).to_pydict()
        vocabulary = pq.read_table(version / f"transform/vocab/{column}.parquet").to_pydict()
        ids = dict(zip(vocabulary["value"], vocabulary["id"], strict=True))
        ours += [matrix[first_row + ids[node], :64] for node in nodes["node"]]
        theirs += nodes["embedding"]
        first_row += max(ids.values()) + 1
    # The vectors are rotated and scaled, which keeps the ratios of all dot products.
    found, expected = (np.array(each) @ np.array(each).T for each in (ours, theirs))
    np.testing.assert_allclose(found / found.trace(), expected / expected.trace(), atol=1e-7)
    with in_this_process(), pytest.raises(DataError, match="has learned from day_0"):
        clickmill.train(base_dir=base, from_model=version, valid_days=0)


@pytest.mark.parametrize("split", [{"valid_days": 0}, {"valid_days": None, "valid_fraction": 0.1}])
def test_vectors_that_saw_the_validation_rows_are_refused(learned, split):
    with pytest.raises(DataError, match="were learned from day_0"):
        clickmill.train(base_dir=learned[0], init_embeddings=True, **CLICK_MODEL | split)


def test_they_are_refused_in_another_workspace_where_the_day_has_another_name(learned, tmp_path):
    days, schema = write_log(tmp_path)
    inputs = [days[0].rename(tmp_path / "monday.csv"), days[1]]
    clickmill.prepare(inputs, base_dir=tmp_path / "other", schema=schema, quiet=True)
    options = CLICK_MODEL | {"valid_days": "monday", "init_embeddings": learned[1].path}
    with pytest.raises(DataError, match="were learned from monday"):
        clickmill.train(base_dir=tmp_path / "other", **options)
    inputs[0].write_text(inputs[0].read_text(), newline="\r\n")
    clickmill.prepare(base_dir=tmp_path / "other", quiet=True)
    with pytest.raises(DataError, match="a day_0 that this workspace does not have"):
        clickmill.train(base_dir=tmp_path / "other", **options)


def test_two_trainers_with_caches_resume_what_one_process_began(base, tmp_path):
    clickmill.graph_build(base_dir=base, parts=2, **write_graph(tmp_path))
    flags = "--task=classify --epochs=14 --patience=99 --checkpoint-seconds=0.01 --json"
    arguments = "graph", "train", "--base-dir", base, *flags.split()
    run = Command(*arguments)
    run.await_state(lambda: checkpointed_step(base))
    run.process.send_signal(signal.SIGTERM)
    run.finish(75)
    assert not run.processes()
    resumed = Command(*arguments, "--strategy=ps", "--workers=2").finish()
    assert "Resuming from the checkpoint" in resumed.stderr
    result = json.loads(resumed.stdout)
    assert result["accuracy"] > 0.85
    assert result["cache_hit_rate"] > 0.5
    metrics = json.loads((base / "graph/metrics.json").read_text())
    assert metrics["curve"][-1]["samples"] == 14 * result["train_examples"]
    rows = pq.read_table(result["path"]).to_pylist()
    assert [row["node"] for row in rows] == [f"n{node}" for node in range(400)]
    assert np.mean([row["predicted_class"] == f"c{n % 4}" for n, row in enumerate(rows)]) > 0.85


@pytest.mark.extended
def test_the_validation_labels_change_nothing_but_the_score(base, tmp_path):
    files = write_graph(tmp_path)
    options = {"base_dir": base, "task": "classify", "valid_fraction": 0.25, "epochs": 8}
    clickmill.graph_build(base_dir=base, **files)
    first = clickmill.graph_train(**options)
    vectors = pq.read_table(first.path)["embedding"]
    lines = files["nodes"].read_text().splitlines()
    for node in np.random.default_rng(0).permutation(400)[:100]:
        lines[node] = f"{lines[node][:-1]}{(node + 1) % GROUPS}"
    files["nodes"].write_text("\n".join(lines))
    clickmill.graph_build(base_dir=base, **files)
    second = clickmill.graph_train(**options)
    assert second.accuracy < 0.2 < 0.8 < first.accuracy
    assert pq.read_table(second.path)["embedding"] == vectors


@pytest.mark.extended
@pytest.mark.parametrize(("task", "metric"), [("classify", "accuracy"), ("link", "auc")])
def test_two_hybrid_trainers_learn_cora(real_data, base, task, metric):
    files = {"edges": real_data / "own/cora.cites.gz", "nodes": real_data / "own/cora.content.gz"}
    built = clickmill.graph_build(base_dir=base, parts=2, **files)
    assert (built.nodes, built.edges, built.classes) == (2708, 5278, 7)
    options = {"task": task, "valid_fraction": 0.2, "strategy": "hybrid", "workers": 2}
    assert getattr(clickmill.graph_train(base_dir=base, **options), metric) > 0.85
