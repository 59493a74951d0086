"""The gRPC port has HTTP's token, TLS and time limits, and opens and closes with the server."""

import contextlib
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import clickmill
from tests.support.commands import wait_until
from tests.support.serving import Redis, Server, free_ports, make_certificate

pytest.importorskip("grpc", reason="needs the serve extra")
pytest.importorskip("tritonclient", reason="needs tritonclient")

import grpc
from tritonclient.grpc import InferResult, service_pb2

from tests.support.grpc_clients import (
    SERVICE,
    connect,
    failure,
    inputs_of,
    message_of,
    score,
    slow_calls,
)


@pytest.fixture
def one_line(zoo):
    return {"lines": np.array(zoo.lines[:1], object)}


def test_a_port_in_use_is_an_error_even_if_its_owner_would_share_it(base):
    base.mkdir()
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        port = other.getsockname()[1]
        for workers in 1, 2:
            with pytest.raises(clickmill.ResourceError, match=r"in use\)\.\nGive another --grpc"):
                clickmill.serve(base_dir=base, port=0, grpc_port=port, workers=workers)
    with pytest.raises(clickmill.UsageError, match="a port of its own"):
        clickmill.serve(base_dir=base, port=port, grpc_port=port)


def test_the_port_is_taken_while_a_server_still_loads_its_models(base, monkeypatch):
    def start_another(*_, **__):
        monkeypatch.setattr("clickmill.serving.worker.run_worker", lambda *_, **__: None)
        clickmill.serve(base_dir=base, port=0, grpc_port=port, workers=1)

    base.mkdir()
    [port] = free_ports(1)
    monkeypatch.setattr("clickmill.serving.worker.run_worker", start_another)
    with pytest.raises(clickmill.ResourceError, match="another --grpc-port"):
        clickmill.serve(base_dir=base, port=0, grpc_port=port, workers=1)


def test_without_grpcio_the_install_command_is_given(base, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(clickmill.ResourceError, match=r"needs grpc.*\n.*'\.\[serve\]'"):
        clickmill.serve(base_dir=base, port=0, grpc_port=0)


@pytest.mark.slow
def test_token_and_tls(base, add_version, one_line, tmp_path):
    base.mkdir()
    key, certificate = make_certificate(tmp_path)
    both = tmp_path / "both.pem"
    both.write_bytes(certificate.read_bytes() + key.read_bytes())
    options = "--grpc-port", 0, "--tls-cert", both
    with (
        Server(base, *options, env={"CLICKMILL_TOKEN": "s3cret"}) as server,
        connect(server, ssl=True, root_certificates=str(certificate)) as client,
    ):
        assert (client.is_server_live(), client.is_server_ready()) == (True, False)
        add_version(1)
        wait_until(client.is_server_ready)
        assert len(score(client, "m", one_line, headers={"authorization": "Bearer s3cret"})) == 1
        for headers in None, {"authorization": "Bearer s3cre"}, {"authorization": "s3cret"}:
            for call, *arguments in [
                (client.infer, "m", inputs_of(one_line)),
                (client.is_model_ready, "m"),
                (client.get_model_metadata, "m"),
                (client.get_model_config, "m"),
                (client.get_server_metadata,),
                (client.get_model_repository_index,),
                (client.load_model, "m"),
            ]:
                assert failure(call, *arguments, headers=headers)[0] == "UNAUTHENTICATED"
        errors = []
        client.start_stream(lambda result, error: errors.append(error))
        wait_until(lambda: errors)
        assert "Authorization: Bearer" in errors[0].message()
        with connect(server) as without_tls:
            assert failure(without_tls.is_server_live)[0] == "UNAVAILABLE"
    assert "s3cret" not in server.log


@pytest.mark.slow
def test_calls_streams_and_connections_that_make_no_progress_are_closed(
    base, add_version, one_line
):
    def read_to_end(connection):
        with contextlib.suppress(ConnectionError):
            while connection.recv(1 << 16):
                pass

    add_version(1)
    script = f"""
import clickmill
from clickmill.serving import bodies, worker
bodies.BODY_TIMEOUT_SECONDS = worker.IDLE_SECONDS = 1
clickmill.serve(base_dir={str(base)!r}, port=0, grpc_port=0, workers=1, quiet=False)
"""
    with (
        Server(base, program=[sys.executable, "-c", script]) as server,
        socket.create_connection(server.grpc_address.split(":"), timeout=60) as silent,
        slow_calls(server, "ModelInfer") as [(call, _)],
        slow_calls(server, "ModelStreamInfer") as [(stream, _)],
        grpc.insecure_channel(server.grpc_address) as idle,
    ):
        states = []
        idle.unary_unary(SERVICE + "ServerLive")(b"")
        idle.subscribe(states.append)
        assert failure(next, call) == ("DEADLINE_EXCEEDED", "The body did not arrive within 1 s.")
        assert failure(next, stream) == (
            "DEADLINE_EXCEEDED",
            "The stream made no progress for 1 s. Open another.",
        )
        read_to_end(silent)
        wait_until(lambda: grpc.ChannelConnectivity.IDLE in states)
        idle.unsubscribe(states.append)
        with connect(server) as client:
            assert len(score(client, "m", one_line)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_sigterm_lets_a_begun_call_finish_and_ends_idle_streams(
    zoo, base, add_version, one_line, workers
):
    add_version(1)
    request = message_of("m", one_line).SerializeToString()
    with (
        Server(base, "--grpc-port", 0, "--workers", workers) as server,
        slow_calls(server, "ModelStreamInfer") as [(stream, stream_messages)],
        slow_calls(server, "ModelInfer", 2) as [(call, messages), (later, later_messages)],
    ):
        # A reply to the later call on the same connection shows that the first has begun.
        for each, its_messages in (stream, stream_messages), (later, later_messages):
            its_messages.put(request)
            next(each)
        server.process.terminate()
        wait_until(lambda: not server.listening_hosts())
        status, message = failure(next, stream)
        assert (status, "The server is stopping" in message) == ("UNAVAILABLE", True)
        messages.put(request)
        found = InferResult(service_pb2.ModelInferResponse.FromString(next(call)))
        np.testing.assert_allclose(found.as_numpy("score"), zoo.scores["deepfm", "1"][:1], 0, 1e-5)
        assert server.process.wait() == 0
    assert not server.processes()


@pytest.mark.slow
def test_workers_share_the_port_and_switch_versions_under_load(zoo, base, add_version, one_line):
    def ask():
        while not over.wait(0.002):
            with connect(server) as client:
                result = client.infer("m", inputs_of(one_line))
            replies.append((result.get_response().model_version, result.as_numpy("score")[0]))

    add_version(1)
    replies, over = [], threading.Event()
    with Server(base, "--grpc-port", 0, "--workers", 2) as server, ThreadPoolExecutor(2) as threads:
        port = int(server.grpc_address.split(":")[1])
        for worker in psutil.Process(server.process.pid).children():
            listening = [c for c in worker.net_connections() if c.status == psutil.CONN_LISTEN]
            assert port in {each.laddr.port for each in listening}
        asking = [threads.submit(ask) for _ in range(2)]
        try:
            wait_until(lambda: len(replies) > 20)
            add_version(2, 2)
            wait_until(lambda: all(version == "2" for version, _ in replies[-20:]))
        finally:
            over.set()
        for each in asking:
            each.result()
        wait_until(lambda: server.metrics()['clickmill_rows_total{model="m"}'] == len(replies))
    for version, found in replies:
        assert found == pytest.approx(zoo.scores["deepfm", version][0], abs=1e-5)


@pytest.mark.extended
def test_sigterm_cancels_no_call_of_clients_that_wait_for_their_replies(
    base, add_version, one_line
):
    def ask_until_refused():
        while True:
            replies.append(score(client, "m", one_line))

    add_version(1)
    replies = []
    with (
        Server(base, "--grpc-port", 0, "--workers", 1) as server,
        connect(server) as client,
        ThreadPoolExecutor(16) as threads,
    ):
        asking = [threads.submit(failure, ask_until_refused) for _ in range(16)]
        wait_until(lambda: len(replies) > 200)
        server.process.terminate()
        assert {each.result()[0] for each in asking} == {"UNAVAILABLE"}
        assert server.process.wait() == 0


@pytest.mark.extended
def test_a_store_that_is_down_gives_unavailable(zoo, base, add_version, tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server on the PATH")
    add_version(1)
    lines = {"lines": np.array(zoo.lines, object)}
    with Redis(tmp_path, 1) as redis:
        clickmill.publish(base_dir=base, store=redis.url, model="m")
        options = "--grpc-port", 0, "--store", redis.url, "--cache-size", "2KB"
        with Server(base, *options) as server, connect(server) as client:
            found = score(client, "m", lines)
            np.testing.assert_allclose(found, zoo.scores["deepfm", "1"], 0, 1e-5)
            redis.kill(redis.ports[0])
            assert failure(score, client, "m", lines)[0] == "UNAVAILABLE"
            assert server.metrics()['clickmill_requests_total{model="m",status="503"}'] == 1
