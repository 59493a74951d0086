"""These helpers start `clickmill serve` and Redis on loopback for tests."""

import contextlib
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.commands import Command, wait_until


class Server(Command):
    """A running `clickmill serve` on a free port. Its standard error collects in `log`."""

    def __init__(self, base, *options, **others):
        super().__init__("serve", "--base-dir", base, "--port", 0, *options, **others)
        self.log, self._status = "", 0
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        wait_until(lambda: "Listening on" in self.log or self.process.poll() is not None)
        assert "Listening on" in self.log, self.log
        self.address = re.search(r"Listening on https?://(\S+)", self.log)[1]
        if match := re.search(r"for gRPC on (\S+)", self.log):
            self.grpc_address = match[1]

    def _read(self):
        for line in self.process.stderr:
            self.log += line

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self._reader.join()
        self.finish(self._status)
        assert "Traceback" not in self.log, self.log

    def kill(self):
        """Kills the server's main process, and makes `__exit__` expect that exit status."""
        self.process.kill()
        self.process.wait()
        self._status = -signal.SIGKILL

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=30))

    def ask(self, path, body=None, headers=()):
        """Sends a request, and returns the status and the body, decoded if it is JSON."""
        with self.connect() as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, dict(headers))
            reply = connection.getresponse()
            text = reply.read().decode()
        return reply.status, json.loads(text) if "json" in reply.headers["content-type"] else text

    def score(self, model, lines, **parameters):
        """Scores lines, and returns the version and its scores, or the status and its error."""
        status, reply = self.ask(
            f"/v2/models/{model}/infer", lines_request(lines) | {"parameters": parameters}
        )
        if status != 200:
            return status, reply["error"]
        return reply["model_version"], np.array(reply["outputs"][0]["data"])

    def metrics(self):
        """Returns the value of each sample in /metrics, by its name and labels."""
        lines = (line.rpartition(" ") for line in self.ask("/metrics")[1].splitlines())
        return {name: float(value) for name, _, value in lines if not name.startswith("#")}


def lines_request(lines):
    """Returns the JSON body of an inference request for raw lines."""
    return {
        "inputs": [{"name": "lines", "shape": [len(lines)], "datatype": "BYTES", "data": lines}]
    }


@contextlib.contextmanager
def under_load(server, lines):
    """Scores the model `m` from four threads, and yields the growing list of replies."""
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


def make_certificate(folder):
    """Writes a key and a self-signed certificate for 127.0.0.1, and returns their paths."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    making += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    return key, certificate


def free_ports(count):
    """Returns distinct loopback ports that were free a moment ago."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class Redis:
    """A running Redis. With six nodes, it is a cluster of three primaries and their replicas."""

    def __init__(self, folder, nodes):
        self._folder, ports = folder, free_ports(2 * nodes)
        self.ports, self._bus_ports, self.processes = ports[:nodes], ports[nodes:], {}
        self.url = f"redis://127.0.0.1:{self.ports[0]}"

    def __enter__(self):
        for port in self.ports:
            self.start(port)
        if len(self.ports) > 1:
            nodes = [f"127.0.0.1:{port}" for port in self.ports]
            self.call(
                self.ports[0],
                "--cluster",
                "create",
                *nodes,
                "--cluster-replicas",
                1,
                "--cluster-yes",
            )
            wait_until(
                lambda: all(
                    "cluster_state:ok" in self.call(p, "cluster", "info") for p in self.ports
                )
            )
            wait_until(
                lambda: all("link_status:down" not in self.call(p, "info") for p in self.ports)
            )
        return self

    def __exit__(self, *_):
        for port in list(self.processes):
            self.kill(port)

    def start(self, port):
        """Starts the node on `port`, and waits until it answers."""
        options = {"bind": "127.0.0.1", "port": port, "dir": self._folder, "save": ""}
        options |= {"dbfilename": f"{port}.rdb", "repl-diskless-sync-delay": 0}
        if len(self.ports) > 1:
            options |= {"cluster-enabled": "yes", "cluster-config-file": f"{port}.conf"}
            options |= {
                "cluster-node-timeout": 1500,
                "cluster-port": self._bus_ports[self.ports.index(port)],
            }
        flags = [str(each) for name, value in options.items() for each in (f"--{name}", value)]
        self.processes[port] = subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL)
        wait_until(lambda: "PONG" in self.call(port, "ping"))

    def kill(self, port):
        with self.processes.pop(port) as process:
            process.kill()

    def call(self, port, *command):
        """Runs redis-cli against the node on `port`, and returns its output."""
        asking = [shutil.which("redis-cli"), "-h", "127.0.0.1", "-p", port, *command]
        return subprocess.run(list(map(str, asking)), capture_output=True, text=True).stdout
