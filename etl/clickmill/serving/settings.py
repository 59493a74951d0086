"""This module holds a server's settings. It imports nothing heavy, so the CLI can load it."""

import signal
from dataclasses import dataclass

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
"""On these signals, a server answers the requests in progress and then exits."""


@dataclass(frozen=True)
class ServeSettings:
    """The settings of one server, which all its worker processes share."""

    models: str
    """The path of the workspace's models/ folder."""
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    """The port of the protocol's gRPC form, or None to serve only HTTP."""
    workers: int = 1
    """The number of worker processes. With one, the calling process serves."""
    threads: int = 1
    """The number of cores that each worker scores on."""
    token: str | None = None
    """The bearer token that every route except the health checks requires."""
    no_auth: bool = False
    """Whether the server may run without a token on an address other than loopback."""
    tls_cert: str | None = None
    tls_key: str | None = None
    store: str | None = None
    """The comma-separated URLs of a Redis that holds the embeddings."""
    scratch_dir: str | None = None
    """The folder in which the server keeps its copies of the loaded versions."""
    labelled: bool | None = None
    """Whether lines start with a label, if a request does not say. None infers it from them."""
    cache_size: int = 256_000_000
    """The bytes of embeddings from the store that each worker caches for each loaded version."""
    max_body: int = 8_000_000
    """The limit on a request body in bytes, both before and after decompression."""
    max_rows: int = 10_000
    """The limit on the rows in one request."""
    max_queue: int = 256
    """The limit on the requests that one worker has in progress."""
    quiet: bool = False
