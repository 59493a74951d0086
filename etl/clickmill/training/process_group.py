"""Joins a rank to torch.distributed's default process group."""

import datetime

import msgspec
from torch import distributed
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from clickmill.runtime.ranks import gloo_listener
from clickmill.runtime.ranks.rank import Seat

WAIT = datetime.timedelta(hours=2)
"""For another rank's checkpoint. A lost rank is noticed by its silence, much sooner."""


def join_process_group(seat: Seat) -> None:
    """On one machine, no other user can join the group, or send anything to a rank."""
    store: Store
    if isinstance(seat.store, str):
        store = FileStore(seat.store, seat.size)
        store.set_timeout(WAIT)
    else:
        store = TCPStore(
            *seat.store, seat.size, seat.rank == 0, WAIT, master_listen_fd=seat.listener
        )
    backend = "gloo" if seat.gpu is None else "nccl"
    distributed.init_process_group(backend, None, WAIT, seat.size, seat.rank, store)
    if isinstance(seat.store, str) and backend == "gloo":
        _seal(store, seat)


def _seal(store: Store, seat: Seat) -> None:
    store.set(
        f"connections/{seat.rank}", msgspec.json.encode(gloo_listener.own_connections()).decode()
    )
    of_ranks: set[gloo_listener.Connection] = set()
    for rank in range(seat.size):  # This also waits until every rank has connected.
        posted = store.get(f"connections/{rank}")
        of_ranks |= msgspec.json.decode(posted, type=set[gloo_listener.Connection])
    gloo_listener.seal(of_ranks)
