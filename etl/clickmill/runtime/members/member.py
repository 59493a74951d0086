"""This module runs inside each member, and keeps it in contact with its job.

The member gets its `MemberConfig` on standard input, where no other user sees the key in it.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NoReturn

import msgspec

from clickmill.errors import ClickmillError, translate_os_errors
from clickmill.runtime.members.comms import Connection, ConnectionLostError, Endpoint
from clickmill.runtime.ranks.rank import HEARTBEAT_SECONDS, STOP_SIGNALS
from clickmill.runtime.tls import Credentials

FAREWELL_SECONDS = 10
"""A member that has reported a failure waits this long at most for the job to end it."""


class Message(msgspec.Struct, tag=True):
    """The base class of all messages. Each is tagged with the name of its class."""


class Heartbeat(Message):
    """The sign that a member is alive. Its first one introduces it."""

    member_id: str


class Failure(Message):
    """An error that would happen again in a new member."""

    kind: str
    """The name of a class in `clickmill.errors`."""
    text: str


@dataclass(frozen=True)
class MemberConfig:
    """What a member needs in order to reach its job."""

    member_id: str
    job_address: str
    host: str
    """The IP address on which the member may listen."""
    credentials: Credentials


class JobLink:
    """A member's connection to its job. The process exits as soon as that is lost."""

    def __init__(self, config: MemberConfig, message_type: Any) -> None:
        self.host = config.host
        self.endpoint = Endpoint(config.credentials, message_type)
        self._connection: Connection = self.endpoint.connect(config.job_address)
        self._orders: SimpleQueue[Any] = SimpleQueue()
        self.send = self._connection.send
        self.send(Heartbeat(config.member_id))
        threading.Thread(target=self._send_heartbeats, args=[config.member_id], daemon=True).start()
        threading.Thread(target=self._read_orders, daemon=True).start()

    def receive(self) -> Any:
        """Waits for the job's next message."""
        return self._orders.get()

    def _send_heartbeats(self, member_id: str) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self.send(Heartbeat(member_id))

    def _read_orders(self) -> None:
        try:
            while True:
                self._orders.put(self._connection.receive())
        finally:
            os._exit(0)


def run_member(work: Callable[[JobLink], None], message_type: Any) -> NoReturn:
    """Runs `work` as the main function of a member. It may receive the types in `message_type`."""
    for number in STOP_SIGNALS:  # Slurm signals every process, and the job decides how to stop.
        signal.signal(number, signal.SIG_IGN)
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=MemberConfig)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        link = JobLink(config, message_type)
        try:
            with translate_os_errors():
                work(link)
        except ConnectionLostError:  # Another member has gone, and the job will replace both.
            raise
        except ClickmillError as error:
            link.send(Failure(type(error).__name__, str(error)))
            time.sleep(FAREWELL_SECONDS)
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
