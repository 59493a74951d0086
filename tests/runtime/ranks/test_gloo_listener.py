"""Two real gloo ranks drop a client that is not a rank, and then stop listening."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import msgspec
import psutil
import pytest

from clickmill.runtime.ranks import gloo_listener
from clickmill.runtime.ranks.rank import RankConfig
from tests.support.commands import PATIENCE_SECONDS, wait_until
from tests.support.listeners import listeners

pytestmark = pytest.mark.slow

RANK_PROGRAM = """
import os, sys, msgspec, torch
from clickmill.training.process_group import join_process_group
from clickmill.runtime.ranks.rank import RankConfig
join_process_group(msgspec.json.decode(sys.argv[1], type=RankConfig))
total = torch.ones(1)
torch.distributed.all_reduce(total)
print(int(total), flush=True)
sys.stdin.read()
os._exit(0)
"""


def test_ranks_drop_a_client_that_came_early_and_then_listen_no_more(tmp_path):
    pytest.importorskip("torch", reason="needs the train extra")
    with ExitStack() as stack:

        def start(rank):
            config = RankConfig(
                "", rank, 2, "cpu", gpu=None, threads=1, store=str(tmp_path / "store")
            )
            process = subprocess.Popen(
                [sys.executable, "-c", RANK_PROGRAM, msgspec.json.encode(config)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        ranks = [start(0)]
        wait_until(lambda: listeners([psutil.Process(ranks[0].pid)]))
        [address] = listeners([psutil.Process(ranks[0].pid)])
        early = stack.enter_context(socket.create_connection(address, PATIENCE_SECONDS))
        ranks.append(start(1))
        assert [rank.stdout.readline() for rank in ranks] == [b"2\n"] * 2
        assert early.recv(1) == b""
        assert not listeners(psutil.Process(rank.pid) for rank in ranks)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


def test_accepting_on_a_closed_listener_would_block():
    """Any other error would make gloo abort the rank."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gloo_listener._replace_listener(listener.fileno())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        with socket.socket(socket.AF_UNIX) as other, pytest.raises(ConnectionRefusedError):
            other.connect(listener.getsockname())
