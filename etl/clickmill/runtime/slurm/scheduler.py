"""A job's Dask scheduler: `python -m clickmill.runtime.slurm.scheduler ORDERS`.

It ends the meeting once the client has gone, so a client that is killed leaves no key behind.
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

from clickmill.runtime.executors import local
from clickmill.runtime.executors.cuda import prepare_ucx
from clickmill.runtime.slurm.network import tls_options
from clickmill.runtime.slurm.rendezvous import BEAT_SECONDS, Invitation, Meeting

CLIENT_NAME = "clickmill"
INVITATION = "scheduler"
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class SchedulerOrders:
    folder: str
    host: str
    ucx: tuple[str, ...]
    join_seconds: float


async def _serve(orders: SchedulerOrders, meeting: Meeting, folder: str) -> None:
    import dask
    from distributed import Scheduler, Security

    dask.config.set(local.scheduler_settings(folder))
    # Each rank knocks now and then, which is a handshake that fails.
    logging.getLogger("distributed.comm.tcp").setLevel(logging.ERROR)
    prepare_ucx(orders.ucx)
    scheduler = await Scheduler(
        host=orders.host,
        port=0,
        protocol="ucx" if orders.ucx else "tls",
        security=None if orders.ucx else Security(**tls_options(meeting)),
        **local.CLUSTER_OPTIONS["scheduler_kwargs"],
    )
    meeting.post(INVITATION, Invitation(scheduler.address))

    def has_client() -> bool:
        return any(name.startswith(f"Client-{CLIENT_NAME}") for name in scheduler.clients)

    for _ in range(int(orders.join_seconds / POLL_SECONDS)):
        if has_client():
            break
        await asyncio.sleep(POLL_SECONDS)
    while has_client():
        await asyncio.sleep(POLL_SECONDS)
    meeting.end()
    await asyncio.Future()  # Its rank stops it last, so that no worker logs a lost connection.


def _main(orders: SchedulerOrders) -> None:
    meeting, folder = Meeting(Path(orders.folder)), tempfile.mkdtemp(prefix="clickmill-")

    def stop(*_: object) -> None:
        meeting.end()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    def beat() -> None:
        while True:
            meeting.beat()
            time.sleep(BEAT_SECONDS)

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=beat, daemon=True).start()
    asyncio.run(_serve(orders, meeting, folder))


if __name__ == "__main__":
    _main(msgspec.json.decode(sys.argv[1], type=SchedulerOrders))
