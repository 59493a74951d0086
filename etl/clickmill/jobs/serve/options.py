"""The options of `serve`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from clickmill.jobs.command import Command
from clickmill.jobs.declaration import InvalidValueError, ValueType, option
from clickmill.jobs.options import QuietOptions
from clickmill.jobs.validation import PATH, SIZE, SWITCH, TEXT, whole_number
from clickmill.serving.settings import ServeSettings
from clickmill.units import format_bytes

MAX_PORT = 65_535
STORE = replace(TEXT, metavar="redis://HOST:PORT")
"""The URL of a Redis server or a Redis Cluster."""


def _parse_token(value: Any) -> str:
    """Strips the token, because a Kubernetes secret that was made from a file ends in a newline."""
    if not isinstance(value, str) or not re.fullmatch("[!-~]+", value.strip()):
        raise InvalidValueError("one word of ASCII")
    return value.strip()


@dataclass(frozen=True, kw_only=True)
class ServeOptions(QuietOptions):
    """The options of the server: its address, its access control and its limits."""

    host: str = option(
        TEXT, "Listen on this address.", metavar="ADDRESS", default=ServeSettings.host
    )
    port: int = option(
        whole_number(0, MAX_PORT),
        "Listen on this port. 0 takes any free port.",
        default=ServeSettings.port,
    )
    grpc_port: int | None = option(
        whole_number(0, MAX_PORT), "Also serve gRPC, on this port. 0 takes any free port."
    )
    workers: int | None = option(
        whole_number(1),
        "Start this many server processes.",
        shown_default="one for every four cores",
    )
    token: str | None = option(
        ValueType(_parse_token, "str", "TEXT", is_secret=True),
        "Require this bearer token in requests. Other users can read a command line, so prefer "
        "CLICKMILL_TOKEN or --token-file.",
    )
    token_file: str | None = option(PATH, "Read the token from this file.", metavar="FILE")
    no_auth: bool = option(
        SWITCH, "Serve other machines without requiring a token.", default=ServeSettings.no_auth
    )
    tls_cert: str | None = option(PATH, "Serve over TLS with this certificate.", metavar="FILE")
    tls_key: str | None = option(
        PATH,
        "Read the private key from this file, if the certificate's file lacks it.",
        metavar="FILE",
    )
    labelled: bool | None = option(
        SWITCH,
        "Choose whether raw lines start with a label, for requests that do not say.",
        negative_flag="--unlabelled",
    )
    scratch_dir: str | None = option(
        PATH,
        "Keep copies of the models in use in this folder.",
        metavar="DIR",
        shown_default="$TMPDIR or /var/tmp",
    )
    store: str | None = option(STORE, "Read the embeddings from this Redis or Redis Cluster.")
    cache_size: int = option(
        SIZE,
        "Cache this much of the store's embeddings, for each model version in each worker.",
        default=ServeSettings.cache_size,
        shown_default=format_bytes(ServeSettings.cache_size),
    )
    max_body: int = option(
        SIZE,
        "Refuse a request whose body is larger than this once it is decompressed.",
        default=ServeSettings.max_body,
        shown_default=format_bytes(ServeSettings.max_body),
    )
    max_rows: int = option(
        whole_number(1),
        "Refuse a request with more rows than this.",
        default=ServeSettings.max_rows,
    )
    max_queue: int = option(
        whole_number(1),
        "Let each worker hold at most this many requests.",
        default=ServeSettings.max_queue,
    )

    def problems(self) -> Iterator[str]:
        if self.token and self.token_file:
            yield "Give either --token or --token-file, not both."
        if self.grpc_port and self.grpc_port == self.port:
            yield f"--port and --grpc-port are both {self.port}. Give each a port of its own."
        yield from super().problems()


COMMAND = Command("serve", ServeOptions)
