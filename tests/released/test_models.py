"""Model versions and Redis keys that the release wrote give the release's scores."""

import base64
import json
import shutil

import numpy as np
import pytest

import clickmill
from tests.released import reading
from tests.released.fixtures import DIGESTS, SURFACE
from tests.support.commands import contents
from tests.support.serving import Redis, Server
from tests.support.training import scores_in

MODELS = "lr", "fm", "wdl", "deepfm", "dcn", "dcnv2", "dlrm"
"""The architectures that the release had."""


@pytest.fixture(autouse=True)
def workspace(restore):
    """Restores version 1 of each architecture, and a version 2 of deepfm that was rolled back."""
    restore("workspace", with_models=True)


@pytest.fixture
def assert_scores(stored):
    """Returns a function that compares scores for day 2 with those that the release gave."""
    released = json.loads((stored / "expected/scores.json").read_text())

    def compare(scores, version):
        np.testing.assert_allclose(scores, released[version], rtol=0, atol=1e-5, err_msg=version)

    return compare


@pytest.fixture
def predict(mill, base, tmp_path):
    """Returns a function that scores day 2 with the named model."""
    pytest.importorskip("torch", reason="needs the train extra")
    day, out = base / "crit_orig/day_2", tmp_path / "scores.parquet"
    return lambda model: scores_in(mill.predict(day, model=model, out=out).path)


@pytest.fixture
def lines(base):
    return (base / "crit_orig/day_2").read_text().splitlines()


@pytest.fixture
def serve_extra():
    """Skips the test unless the serve extra is installed."""
    for module in "onnxruntime", "uvicorn":
        pytest.importorskip(module, reason="needs the serve extra")


@pytest.fixture
def store(tmp_path):
    """Yields the URL of an empty Redis, and a client of it."""
    redis = pytest.importorskip("redis", reason="needs the serve extra")
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server on the PATH")
    with Redis(tmp_path, 1) as server, redis.Redis.from_url(server.url) as connection:
        yield server.url, connection


@pytest.fixture
def released_keys(stored):
    """Returns the keys and values that the release published to Redis."""
    encoded = json.loads((stored / "expected/redis.json").read_text())
    return {key.encode(): base64.b64decode(value) for key, value in encoded.items()}


def test_withdrawn_version_is_not_in_use_until_it_is_brought_back(base):
    with pytest.raises(clickmill.UsageError, match="no earlier version"):
        clickmill.rollback(base_dir=base, model="deepfm")
    assert clickmill.rollback(base_dir=base, model="deepfm", to=2).version == 2
    assert clickmill.rollback(base_dir=base, model="deepfm").withdrawn == (2,)


def test_report_shows_the_metrics_of_every_version(mill):
    """The report leaves out a version whose metrics.json it cannot read."""
    page = mill.report().path.read_text()
    assert [version for version in DIGESTS["models"] if f'"{version}"' not in page] == []


@pytest.mark.parametrize("model", MODELS)
def test_predict_gives_the_stored_scores(predict, assert_scores, model):
    assert_scores(predict(model), f"{model}/1")


def test_withdrawn_version_still_scores_when_it_is_named(predict, assert_scores):
    assert_scores(predict("deepfm/2"), "deepfm/2")


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_training_continues_from_the_stored_weights(mill, base, predict, assert_scores, model):
    """With learning rates of 0, the new version must score as the one that it continues."""
    before = contents(base, ["models"])
    result = mill.train(from_model=model, valid_days=2, learning_rate=0, embedding_learning_rate=0)
    assert result.days == ("day_1",)
    assert result.version == (3 if model == "deepfm" else 2)
    assert_scores(predict(model), f"{model}/1")
    assert contents(base, ["models"]).items() >= before.items()


@pytest.mark.usefixtures("serve_extra")
def test_server_gives_the_stored_scores_on_the_released_routes(base, lines, assert_scores):
    with Server(base, "--workers", 1) as server:
        for model in MODELS:
            version, scores = server.score(model, lines)
            assert version == "1", scores
            assert_scores(scores, f"{model}/1")
        found = reading.routes(server, "deepfm", lines)
    for route, names in SURFACE["routes"].items():
        assert set(names) - set(found[route]) == set(), route


@pytest.mark.usefixtures("serve_extra")
@pytest.mark.slow
def test_server_reads_the_released_redis_keys(base, store, released_keys, lines, assert_scores):
    url, connection = store
    connection.mset(released_keys)
    for path in base.glob("models/*/*/embeddings.safetensors"):
        path.unlink()
    with Server(base, "--store", url, "--workers", 1) as server:
        for model in MODELS:
            version, scores = server.score(model, lines)
            assert version == "1", scores
            assert_scores(scores, f"{model}/1")


def test_publish_writes_the_keys_that_a_released_server_reads(base, store, released_keys):
    url, connection = store
    clickmill.publish(base_dir=base, store=url)
    assert {key: connection.get(key) for key in released_keys} == released_keys
