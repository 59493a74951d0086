"""The commands that put models into service."""

from contextlib import suppress
from typing import Any

import click

import clickmill
from clickmill.cli import options
from clickmill.cli.options import option
from clickmill.cli.running import carry_out, reporting
from clickmill.runtime.stopping import stoppable
from clickmill.serving.settings import STOP_SIGNALS

_store = option("--store", "Redis or a Redis Cluster, for the embeddings.", "redis://HOST:PORT")


@click.command()
@options.workspace()
@option("--host", "The address to listen on.  [default: 127.0.0.1]", "ADDRESS")
@option("--port", "0 takes any that is free.  [default: 8000]", "N", type=int)
@option("--workers", "Processes.  [default: one for every four cores]", "N", type=int)
@option("--token", "Requests must bear it. Give it as CLICKMILL_TOKEN, or in a file.", "TEXT")
@option("--token-file", "A file that holds the token.", "FILE")
@option("--no-auth", "Serve other machines without a token.", is_flag=True)
@option("--tls-cert", "Serve HTTPS with this certificate.", "FILE")
@option("--tls-key", "Its key, unless that file holds it.", "FILE")
@option("--labelled/--unlabelled", "Whether lines start with a label, unless a request says.")
@option("--scratch-dir", "For copies of the models in use.  [default: $TMPDIR or /var/tmp]", "DIR")
@_store
@option("--cache-size", "With a store, for each version and worker.  [default: 256MB]", "SIZE")
@option("--max-body", "Of a request, inflated.  [default: 8MB]", "SIZE")
@option("--max-rows", "In a request.  [default: 10000]", "N", type=int)
@option("--max-queue", "Requests that each worker holds.  [default: 256]", "N", type=int)
@options.quiet
def serve(**given: Any) -> None:
    """Serve every model in models/ over the Open Inference Protocol, as Triton does."""
    with reporting(), suppress(KeyboardInterrupt):
        stoppable(lambda: clickmill.serve(**given), STOP_SIGNALS)


@click.command()
@_store
@option("--model", "NAME or NAME/VERSION.  [default: each model's newest]", "MODEL")
@option("--remove", "Take that version out of the store instead.", is_flag=True)
@options.workspace()
@options.printing
def publish(**given: Any) -> None:
    """Load a version's embeddings into Redis, for `serve --store`."""
    carry_out("publish", given)


@click.command()
@option("--model", "The model's name.", "NAME")
@option(
    "--to", "Any version, also one that was rolled back.  [default: the one before]", "N", type=int
)
@_store
@options.workspace()
@options.printing
def rollback(**given: Any) -> None:
    """Make an earlier version the one in use. Running servers follow."""
    carry_out("rollback", given)


COMMANDS = serve, publish, rollback
