"""This program is a Slurm job's scheduler: `python -m clickmill.runtime.slurm.scheduler CONFIG`.

It ends the launch once the client has gone, so even a client that is killed leaves no key behind.
"""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from clickmill.runtime import dask_config
from clickmill.runtime.cuda_workers import initialize_ucx
from clickmill.runtime.executors.slurm import CLIENT_ID_PREFIX
from clickmill.runtime.slurm.network import tls_options
from clickmill.runtime.slurm.rendezvous import (
    HEARTBEAT_SECONDS,
    SCHEDULER,
    Rendezvous,
    SchedulerAddress,
)

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class SchedulerConfig:
    """The settings that rank 0 passes to the scheduler process, as JSON."""

    rendezvous_folder: str
    host: str
    """The IP address to listen on."""
    ucx: tuple[str, ...]
    join_timeout: float
    """How long to wait for the client, in seconds."""


async def _serve(config: SchedulerConfig, rendezvous: Rendezvous, temporary_folder: str) -> None:
    import dask
    from distributed import Scheduler, Security

    dask.config.set(dask_config.scheduler_config(temporary_folder))
    # Every ping from a rank looks like a failed TLS handshake, and would fill the log.
    logging.getLogger("distributed.comm.tcp").setLevel(logging.ERROR)
    initialize_ucx(config.ucx)
    scheduler = await Scheduler(
        host=config.host,
        port=0,
        protocol="ucx" if config.ucx else "tls",
        security=None if config.ucx else Security(**tls_options(rendezvous)),
        **dask_config.SCHEDULER_OPTIONS,
    )
    rendezvous.post(SCHEDULER, SchedulerAddress(scheduler.address))

    def has_client() -> bool:
        return any(client_id.startswith(CLIENT_ID_PREFIX) for client_id in scheduler.clients)

    for _ in range(int(config.join_timeout / POLL_SECONDS)):
        if has_client():
            break
        await asyncio.sleep(POLL_SECONDS)
    while has_client():
        await asyncio.sleep(POLL_SECONDS)
    rendezvous.end()
    # Rank 0 stops this process after all workers, so that none of them logs a lost connection.
    await asyncio.Future()


def _main(config: SchedulerConfig) -> None:
    rendezvous = Rendezvous(Path(config.rendezvous_folder))
    temporary_folder = tempfile.mkdtemp(prefix="clickmill-")

    def stop(*_: object) -> None:
        rendezvous.end()
        shutil.rmtree(temporary_folder, ignore_errors=True)
        os._exit(0)

    def send_heartbeats() -> None:
        while True:
            rendezvous.heartbeat()
            time.sleep(HEARTBEAT_SECONDS)

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=send_heartbeats, daemon=True).start()
    asyncio.run(_serve(config, rendezvous, temporary_folder))


if __name__ == "__main__":
    _main(msgspec.json.decode(sys.argv[1], type=SchedulerConfig))
