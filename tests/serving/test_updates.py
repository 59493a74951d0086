import contextlib
import http.client
import json
import shutil
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import clickmill
from tests.support.commands import clickmill_command, wait_until
from tests.support.serving import Redis, Server, lines_request

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def under_load(server, lines):
    """Yields the replies so far."""
    replies, over = [], threading.Event()

    def ask():
        while not over.wait(0.002):
            replies.append(server.score("m", lines))

    with ThreadPoolExecutor(4) as threads:
        asking = [threads.submit(ask) for _ in range(4)]
        try:
            yield replies
        finally:
            over.set()
    for each in asking:
        each.result()


def test_versions_switch_under_load_and_a_damaged_one_is_skipped(zoo, base, add_version):
    def await_version(number):
        wait_until(lambda: replies and replies[-1][0] == str(number))

    base.mkdir()
    with Server(base) as server:
        assert server.ask("/v2/health/ready")[0] == 400
        add_version(1)
        wait_until(lambda: server.ask("/v2/health/ready")[0] == 200)
        with under_load(server, zoo.lines) as replies:
            for number in range(2, 7):
                add_version(number, 2 - number % 2)
                await_version(number)
            damaged = shutil.copytree(base / "models/m/1", base / "models/m/.half")
            whole = (damaged / "embeddings.safetensors").read_bytes()
            (damaged / "embeddings.safetensors").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
            damaged = damaged.rename(damaged.with_name("7"))
            wait_until(lambda: "Version 7 of m is skipped" in server.log)
            assert (
                "m is at version 5"
                in clickmill_command("rollback", "--model=m", "--base-dir", base).stdout
            )
            await_version(5)
            assert server.ask("/v2/models/m")[1]["versions"] == list("12345")
            assert server.ask("/v2/models/m/versions/6/ready")[0] == 404
            assert "7" not in {version for version, _ in replies}
            (damaged / "embeddings.safetensors").write_bytes(whole)
            clickmill.rollback(base_dir=base, model="m", to=7)
            await_version(7)
    assert server.log.count("is skipped") == 1
    for version, scores in replies:
        assert isinstance(version, str), scores
        np.testing.assert_allclose(scores, zoo.scores["deepfm", str(2 - int(version) % 2)], 0, 1e-5)


def is_listening(server):
    sockets = (each for process in server.processes() for each in process.net_connections())
    return any(each.status == "LISTEN" for each in sockets)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_a_begun_request_finish(zoo, base, add_version, workers):
    add_version(1)
    body = json.dumps(lines_request(zoo.lines[:1])).encode()
    with Server(base, "--workers", workers) as server, server.connect() as connection:
        connection.putrequest("POST", "/v2/models/m/infer")
        connection.putheader("Content-Length", len(body))
        connection.putheader("Expect", "100-continue")
        connection.endheaders()
        connection.sock.recv(1, socket.MSG_PEEK)  # The server now waits for the body.
        server.process.terminate()
        wait_until(lambda: not is_listening(server))
        connection.send(body)
        [score] = json.load(connection.getresponse())["outputs"][0]["data"]
        assert score == pytest.approx(zoo.scores["deepfm", "1"][0], abs=1e-5)
        assert server.process.wait() == 0
    assert not server.processes()


def test_workers_add_up_their_metrics_and_a_lost_one_is_replaced(zoo, base, add_version):
    add_version(1)
    with Server(base, "--workers", 2) as server:
        with under_load(server, zoo.lines[:2]) as replies:
            wait_until(lambda: len(replies) > 100)
        wait_until(lambda: server.metrics()['clickmill_rows_total{model="m"}'] == 2 * len(replies))
        for worker in psutil.Process(server.process.pid).children():
            worker.kill()
        wait_until(lambda: "is replaced" in server.log)
        assert server.score("m", zoo.lines)[0] == "1"
        clickmill_command(
            "serve", "--base-dir", base, "--port", server.address.split(":")[1], status=1
        )


def test_token_and_tls(zoo, base, add_version, tmp_path):
    add_version(1)
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    making += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    clickmill_command("serve", "--base-dir", base, "--tls-cert", key, status=2)
    context = ssl.create_default_context(cafile=certificate)
    with Server(
        base, "--tls-cert", certificate, "--tls-key", key, env={"CLICKMILL_TOKEN": "s3cret"}
    ) as server:

        def status(path, token):
            with contextlib.closing(
                http.client.HTTPSConnection(server.address, context=context)
            ) as connection:
                connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
                return connection.getresponse().status

        assert [status("/v2/models/m", token) for token in ("s3cret", "s3cre", "")] == [
            200,
            401,
            401,
        ]
        assert [status(path, "") for path in ("/metrics", "/v2/health/ready")] == [401, 200]
        with pytest.raises((OSError, http.client.HTTPException)):
            server.ask("/v2/health/live")
    assert "s3cret" not in server.log


@pytest.fixture
def needs_redis():
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server on the PATH")


@pytest.mark.usefixtures("needs_redis")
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
        redis.start(redis.ports[0])  # It comes back empty.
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


@pytest.mark.usefixtures("needs_redis")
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
            redis.kill(redis.ports[0])  # The very one that the address names.
            wait_until(lambda: replies[-1][0] == 503)
            wait_until(lambda: replies[-1][0] == "1", seconds=30)
    assert {version for version, _ in replies} == {"1", 503}
    for scores in (scores for version, scores in replies if version == "1"):
        np.testing.assert_allclose(scores, zoo.scores["deepfm", "1"], 0, 1e-5)
