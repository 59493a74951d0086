"""How a server is set up."""

import signal
from dataclasses import dataclass

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@dataclass(frozen=True)
class ServeSettings:
    models: str
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    threads: int = 1
    token: str | None = None
    no_auth: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    store: str | None = None
    scratch_dir: str | None = None
    labelled: bool | None = None
    """Whether lines start with a label, where a request does not say."""
    cache_size: int = 256_000_000
    max_body: int = 8_000_000
    max_rows: int = 10_000
    max_queue: int = 256
    quiet: bool = False
