"""This module runs inside each rank, and keeps it in contact with its parent process.

The rank gets its `RankConfig` as a JSON argument, and writes one `Message` per line to standard
output. Any byte on standard input asks it to save a checkpoint and stop. The end of standard input
means that the parent has died, so the rank exits at once.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from clickmill.errors import ClickmillError, translate_os_errors

HEARTBEAT_SECONDS = 1
STALL_SECONDS = 1800
"""A rank whose main thread is idle for this long, as on a dead mount, stops sending heartbeats."""
IDLE_CPU_SECONDS = 0.1
"""The main thread counts as idle if it used no more CPU time than this in `STALL_SECONDS`."""
EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_STOPPED = 75
"""The exit status of a rank that stopped early because it was asked to."""
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP
"""Each of these asks a rank to stop, since Slurm sends a step's signals to all of its processes."""

StoreAddress = str | tuple[str, int]
"""The address of the torch.distributed store through which the ranks find each other.

It is the path of a private file on one machine, and a host and a port across several.
"""


@dataclass(frozen=True)
class RankConfig:
    """The settings that one rank is started with."""

    folder: str
    """The folder that holds the run's training plan and checkpoints."""
    rank: int
    world_size: int
    backend: str
    gpu: int | None
    """The CUDA device index. It is None on the CPU, even if the GPU backend's code runs there."""
    threads: int
    store: StoreAddress
    listener_fd: int | None = None
    """The file descriptor of the store's listening socket. Only rank 0 of several nodes has one."""


@dataclass(frozen=True)
class Message:
    """A message from a rank to its parent process. An empty message is a heartbeat."""

    text: str = ""
    progress: tuple[int, float] | None = None
    """The number of rows processed so far, and the fraction of the work that is done."""
    error: str = ""
    """If the rank failed, the name of a class in `clickmill.errors`. `text` is then its message."""


class Channel:
    """A rank's connection to its parent, which carries messages out and a stop request in."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        self.stop_requested = False

    def log(self, text: str) -> None:
        """Sends a line for the user to read. The parent shows only those of rank 0."""
        self.send(Message(text))

    def report_progress(self, rows: int, fraction_done: float, status: str) -> None:
        """Updates the progress bar. The first report also shortens the rank's heartbeat timeout."""
        self.send(Message(status, progress=(rows, fraction_done)))


def run_rank(work: Callable[[RankConfig, Channel], bool]) -> NoReturn:
    """Runs `work` as the main function of a rank, and exits the process with its outcome.

    `work` returns True if it finished, and False if it stopped early because it was asked to.
    """
    channel = _open_channel()

    def request_stop(*_: object) -> None:
        channel.stop_requested = True

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, request_stop)
    threading.Thread(target=_watch_parent, args=[channel], daemon=True).start()
    threading.Thread(target=_send_heartbeats, args=[channel], daemon=True).start()
    try:
        with translate_os_errors():
            config = msgspec.json.decode(sys.argv[1], type=RankConfig)
            is_finished = work(config, channel)
        os._exit(EXIT_DONE if is_finished else EXIT_STOPPED)
    except ClickmillError as error:
        channel.send(Message(str(error), error=type(error).__name__))
    except Exception:
        traceback.print_exc()
    os._exit(EXIT_FAILED)


def _open_channel() -> Channel:
    """Reserves standard output for messages, and sends whatever libraries print to the log."""
    message_fd = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(message: Message) -> None:
        os.write(message_fd, msgspec.json.encode(message) + b"\n")

    return Channel(send)


def _watch_parent(channel: Channel) -> None:
    """Passes on the parent's stop requests, and exits the process once the parent is gone."""
    while os.read(sys.stdin.fileno(), 1):
        channel.stop_requested = True
    os._exit(EXIT_FAILED)


def _send_heartbeats(channel: Channel) -> None:
    """Sends heartbeats for as long as the main thread has recently used some CPU time."""
    main_thread_clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
    cpu_times: deque[float] = deque(maxlen=STALL_SECONDS // HEARTBEAT_SECONDS)
    while True:
        cpu_times.append(time.clock_gettime(main_thread_clock))
        is_window_full = len(cpu_times) == cpu_times.maxlen
        is_stalled = is_window_full and cpu_times[-1] - cpu_times[0] <= IDLE_CPU_SECONDS
        if not is_stalled:
            channel.send(Message())
        time.sleep(HEARTBEAT_SECONDS)
