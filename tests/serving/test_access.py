"""A server demands its token and closes idle connections. Every server here is on loopback."""

import contextlib
import socket
import sys
import time

import pytest

import clickmill
from tests.support.commands import clickmill_command, wait_until
from tests.support.serving import Server

PUBLIC = "127.0.0.2"


def program(setup):
    script = f"{setup}\nfrom clickmill.cli.main import main\nmain()"
    return [sys.executable, "-c", script]


TAKEN_FOR_PUBLIC = program(
    "import ipaddress\n"
    f"ipaddress.IPv4Address.is_loopback = property(lambda address: str(address) != {PUBLIC!r})"
)


@pytest.fixture(autouse=True)
def empty_workspace(base):
    for module in "onnxruntime", "uvicorn":
        pytest.importorskip(module, reason="needs the serve extra")
    base.mkdir()


def test_python_refuses_a_public_address_without_a_token(base, monkeypatch):
    monkeypatch.setattr("ipaddress.IPv4Address.is_loopback", False)
    for options in {}, {"no_auth": False}, {"workers": 2}:
        with pytest.raises(clickmill.UsageError, match="without a token"):
            clickmill.serve(base_dir=base, host=PUBLIC, port=0, **options)
    with pytest.raises(clickmill.UsageError, match="not both"):
        clickmill.serve(base_dir=base, host=PUBLIC, port=0, token="word", no_auth=True)


@pytest.mark.slow
def test_a_public_address_needs_a_token_or_no_auth(base):
    options = "--host", PUBLIC, "--workers", 1
    refused = clickmill_command(
        *("serve", "--base-dir", base, "--port", 0, *options),
        program=TAKEN_FOR_PUBLIC,
        env={"CLICKMILL_TOKEN": "", "CLICKMILL_NO_AUTH": "0"},
        status=2,
    )
    assert "--no-auth" in refused.stderr
    for variable, status in ("CLICKMILL_TOKEN", 401), ("CLICKMILL_NO_AUTH", 200):
        with Server(base, *options, program=TAKEN_FOR_PUBLIC, env={variable: "1"}) as server:
            assert server.ask("/v2/")[0] == status


@pytest.mark.slow
def test_connections_that_make_no_progress_are_closed(base):
    def is_closed(connection):
        try:
            return not connection.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    impatient = program("from clickmill.serving import worker\nworker.IDLE_SECONDS = 2")
    with Server(base, "--workers", 1, program=impatient) as server, contextlib.ExitStack() as stack:
        address = tuple(server.address.split(":"))
        stalled = [stack.enter_context(socket.create_connection(address)) for _ in range(4)]
        _, half_sent, answered, trickling = stalled
        busy = stack.enter_context(server.connect())
        half_sent.sendall(b"POST /v2/mod")
        answered.sendall(b"GET /v2 HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b" 200 " in answered.recv(1 << 16)
        answered.sendall(b"GET /v2 HT")
        trickling.sendall(b"GET /v2 HTTP/1.1\r\nX: ")

        def all_are_closed():
            busy.request("GET", "/v2")  # It would raise if its connection had been closed.
            assert b"clickmill" in busy.getresponse().read()
            with contextlib.suppress(ConnectionError):
                trickling.send(b"x")
            time.sleep(0.05)
            return all(map(is_closed, stalled))

        wait_until(all_are_closed)
        assert all_are_closed()
