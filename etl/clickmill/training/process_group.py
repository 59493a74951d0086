"""This module joins a rank to torch.distributed's default process group."""

import datetime

import msgspec
from torch import distributed
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from clickmill.runtime.ranks import gloo_listener
from clickmill.runtime.ranks.rank import RankConfig

COLLECTIVE_TIMEOUT = datetime.timedelta(hours=2)
"""The timeout is long because a rank may have to wait while another writes a checkpoint.

It is not what detects a lost rank, since missing heartbeats reveal that much sooner.
"""


def join_process_group(config: RankConfig) -> None:
    """Initializes torch.distributed, with gloo on the CPU and NCCL on a GPU.

    On one machine, no other user can join the group or send anything to a rank.
    """
    store = _open_store(config)
    backend = "gloo" if config.gpu is None else "nccl"
    distributed.init_process_group(
        backend,
        timeout=COLLECTIVE_TIMEOUT,
        world_size=config.world_size,
        rank=config.rank,
        store=store,
    )
    is_one_machine = isinstance(config.store, str)  # A string is the path of a FileStore.
    if is_one_machine and backend == "gloo":
        _close_gloo_listener(store, config)


def _open_store(config: RankConfig) -> Store:
    if isinstance(config.store, str):
        store = FileStore(config.store, config.world_size)
        store.set_timeout(COLLECTIVE_TIMEOUT)
        return store
    host, port = config.store
    return TCPStore(
        host,
        port,
        world_size=config.world_size,
        is_master=config.rank == 0,
        timeout=COLLECTIVE_TIMEOUT,
        master_listen_fd=config.listener_fd,
    )


def _close_gloo_listener(store: Store, config: RankConfig) -> None:
    """Closes gloo's listening socket, and any connection to it that no rank has made.

    The ranks first tell each other through the store which TCP connections are theirs.
    """
    own_connections = msgspec.json.encode(gloo_listener.own_connections())
    store.set(f"connections/{config.rank}", own_connections.decode())
    rank_connections: set[gloo_listener.Connection] = set()
    for rank in range(config.world_size):
        encoded = store.get(f"connections/{rank}")  # This waits until that rank has connected.
        rank_connections |= msgspec.json.decode(encoded, type=set[gloo_listener.Connection])
    gloo_listener.close_listeners(rank_connections)
