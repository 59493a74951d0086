"""Embeddings are published to a real Redis or Redis Cluster, and served through its failures."""

import shutil
import signal

import numpy as np
import pytest

import clickmill
from tests.support.commands import clickmill_command, wait_until
from tests.support.serving import Redis, Server, under_load


@pytest.fixture(autouse=True)
def needs_redis():
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server on the PATH")


@pytest.mark.slow
def test_without_its_store_only_cached_rows_are_scored(zoo, base, add_version, tmp_path):
    version, expected = add_version(1), zoo.scores["deepfm", "1"]
    with Redis(tmp_path, 1) as redis, Server(base, "--store", redis.url) as server:
        assert "does not hold it" in server.log
        clickmill_command("publish", "--store", redis.url, "--base-dir", base)
        hidden = (version / "embeddings.safetensors").rename(tmp_path / "hidden")
        wait_until(lambda: server.score("m", zoo.lines[:5])[0] == "1")
        redis.kill(redis.ports[0])
        assert server.score("m", zoo.lines)[0] == 503
        np.testing.assert_allclose(server.score("m", zoo.lines[:5])[1], expected[:5], 0, 1e-5)
        with pytest.raises(clickmill.ResourceError, match="failed") as caught:
            clickmill.publish(base_dir=zoo.base, store=redis.url.replace("//", "//:hunter2@"))
        assert "hunter2" not in str(caught.value)
        redis.start(redis.ports[0])  # Redis restarts without its keys.
        assert server.score("m", zoo.lines)[0] == 503
        hidden.rename(version / "embeddings.safetensors")
        clickmill.publish(base_dir=base, store=redis.url)
        wait_until(lambda: server.score("m", zoo.lines)[0] == "1")
        np.testing.assert_allclose(server.score("m", zoo.lines)[1], expected, 0, 1e-5)
        found = server.metrics()
        assert (
            found['clickmill_cache_hits_total{model="m"}']
            > found['clickmill_cache_misses_total{model="m"}']
            > 0
        )
        clickmill.publish(base_dir=base, store=redis.url, model="m/1", remove=True)
        assert redis.call(redis.ports[0], "dbsize").strip() == "0"


@pytest.mark.slow
def test_a_cluster_that_loses_a_master_gives_503_and_then_right_scores(
    zoo, base, add_version, tmp_path
):
    add_version(1)
    with Redis(tmp_path, 6) as redis:
        clickmill.publish(base_dir=base, store=redis.url)
        assert all(int(redis.call(port, "dbsize")) for port in redis.ports)
        with (
            Server(base, "--store", redis.url, "--cache-size", "2KB") as server,
            under_load(server, zoo.lines) as replies,
        ):
            wait_until(lambda: len(replies) > 20)
            assert "role:master" in redis.call(redis.ports[0], "info")
            redis.kill(redis.ports[0])  # This is the node that the address names.
            wait_until(lambda: replies[-1][0] == 503)
            wait_until(lambda: replies[-1][0] == "1", seconds=30)
    assert {version for version, _ in replies} == {"1", 503}
    for scores in (scores for version, scores in replies if version == "1"):
        np.testing.assert_allclose(scores, zoo.scores["deepfm", "1"], 0, 1e-5)


@pytest.mark.slow
def test_a_store_that_is_down_or_frozen_gives_503_and_is_logged(zoo, base, add_version, tmp_path):
    add_version(1), add_version(2, 2)
    with Redis(tmp_path, 1) as redis:
        for model in "m/1", "m/2":
            clickmill.publish(base_dir=base, store=redis.url, model=model)
        process = redis.processes[redis.ports[0]]
        process.send_signal(signal.SIGSTOP)
        with Server(base, "--store", redis.url) as server:
            assert server.score("m", zoo.lines[:5])[0] == 503
            assert server.ask("/v2/models/m/ready")[0] == 400
            process.send_signal(signal.SIGCONT)
            wait_until(lambda: server.score("m", zoo.lines[:5])[0] == "2")
            process.send_signal(signal.SIGSTOP)
            assert server.score("m", zoo.lines)[0] == 503
            assert server.score("m/versions/1", zoo.lines)[0] == 503
            assert server.score("m", zoo.lines[:5])[0] == "2"
            process.send_signal(signal.SIGCONT)
            wait_until(lambda: "The store serves m/2 again" in server.log)
    assert server.log.count("that need it get 503") == 1


@pytest.mark.slow
def test_rollback_counts_only_the_versions_in_the_store(base, add_version, tmp_path):
    add_version(1), add_version(2, 2)
    with Redis(tmp_path, 1) as redis:
        options = {"base_dir": base, "store": redis.url}
        clickmill.publish(**options)
        with pytest.raises(clickmill.UsageError, match="no earlier version"):
            clickmill.rollback(model="m", **options)
        with pytest.raises(clickmill.WorkspaceError, match="publish --model m/1"):
            clickmill.rollback(model="m", to=1, **options)
        clickmill.publish(model="m/1", **options)
        (base / "models/m/1/embeddings.safetensors").unlink()
        assert clickmill.rollback(model="m", **options).version == 1
        removing = "publish", "--remove", "--store", redis.url, "--base-dir", base, "--model"
        clickmill_command(*removing, "m", status=2)
        assert "in use" not in clickmill_command(*removing, "m/2").stderr
        assert "in use" in clickmill_command(*removing, "m/1").stderr


def test_a_refused_publish_leaves_the_store_as_it_was(base, add_version, tmp_path, monkeypatch):
    import redis as client

    from clickmill.jobs.publish import job
    from clickmill.serving.store import Store

    add_version(1), add_version(2, 2)
    embeddings = add_version(3) / "embeddings.safetensors"
    with Redis(tmp_path, 1) as redis, client.Redis.from_url(redis.url) as connection:

        def stored():
            return {key: connection.get(key) for key in connection.scan_iter()}

        options = {"base_dir": base, "store": redis.url}
        monkeypatch.setattr(job, "WRITE_KEYS", 2)
        clickmill.publish(**options)
        before = stored()
        with pytest.raises(clickmill.UsageError, match="m/3 is a copy of it that is in use"):
            clickmill.publish(model="m/1", remove=True, **options)
        connection.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(clickmill.ResourceError, match="Set that policy to noeviction"):
            clickmill.publish(model="m/2", **options)
        connection.config_set("maxmemory-policy", "volatile-lru")

        def write_and_damage(*arguments, write=Store.write):
            write(*arguments)
            embeddings.write_bytes(bytes(embeddings.stat().st_size))

        monkeypatch.setattr(Store, "write", write_and_damage)
        with pytest.raises(clickmill.WorkspaceError, match="changed while the model was in use"):
            clickmill.publish(**options)
        assert stored() == before


def test_faults_in_the_address_are_named_and_any_address_will_do(base, add_version, tmp_path):
    add_version(1)
    with Redis(tmp_path, 1) as redis:
        for url in redis.url + "?foo=1", "127.0.0.1", redis.url.replace("//", "//:a/b@"):
            with pytest.raises(clickmill.UsageError, match="percent-encoded"):
                clickmill.publish(base_dir=base, store=url)
        redis.call(redis.ports[0], "config", "set", "requirepass", "a/b")
        with pytest.raises(clickmill.ResourceError, match="password is wrong or missing"):
            clickmill.publish(base_dir=base, store=redis.url)
        right = redis.url.replace("//", "//:a%2Fb@")
        assert clickmill.publish(base_dir=base, store=f"{redis.url},{right}").rows
