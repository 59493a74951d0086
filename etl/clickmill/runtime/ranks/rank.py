"""A member's side: it hears its node on standard input, and speaks to it in lines of JSON."""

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

from clickmill.errors import ClickmillError, explaining_os_errors

BEAT_SECONDS = 1
STALL_SECONDS, IDLE_CPU_SECONDS = 1800, 0.1
"""A member that has only waited for so long, as for a dead mount, gives no more signs of life."""
DONE, FAILED, STOPPED = 0, 1, 75


@dataclass(frozen=True)
class Seat:
    folder: str
    rank: int
    size: int
    backend: str
    gpu: int | None
    """None on the CPU, also where the GPU backend's code runs there."""
    threads: int
    store: str | tuple[str, int]
    """Where the ranks find each other: a private file on one machine, or else a host and a port."""
    listener: int | None
    """For the first rank of several nodes, the descriptor of the socket at that port."""


@dataclass(frozen=True)
class Word:
    """An empty one is a sign of life."""

    text: str = ""
    progress: tuple[int, float] | None = None
    error: str = ""
    """The name of one of our errors, whose message is `text`."""


class Link:
    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor, self.is_stopping = descriptor, False

    def say(self, text: str) -> None:
        self.send(Word(text))

    def progress(self, rows: int, share: float, note: str) -> None:
        self.send(Word(note, (rows, share)))

    def send(self, word: Word) -> None:
        if self._descriptor is not None:
            os.write(self._descriptor, msgspec.json.encode(word) + b"\n")


def take_part(work: Callable[[Seat, Link], bool]) -> NoReturn:
    """`work` returns False if it stopped because it was asked to."""
    link = Link(os.dup(sys.stdout.fileno()))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What libraries print goes to the log.

    def stop(*_: object) -> None:
        link.is_stopping = True

    def listen() -> None:
        while os.read(sys.stdin.fileno(), 1):
            stop()
        os._exit(FAILED)  # The node's process is gone.

    def beat() -> None:
        clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        used: deque[float] = deque(maxlen=STALL_SECONDS // BEAT_SECONDS)
        while True:
            used.append(time.clock_gettime(clock))
            if len(used) != used.maxlen or used[-1] - used[0] > IDLE_CPU_SECONDS:
                link.send(Word())
            time.sleep(BEAT_SECONDS)

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP:
        signal.signal(number, stop)  # Slurm sends a step's signals to all of its processes.
    for target in listen, beat:
        threading.Thread(target=target, daemon=True).start()
    try:
        with explaining_os_errors():
            os._exit(DONE if work(msgspec.json.decode(sys.argv[1], type=Seat), link) else STOPPED)
    except ClickmillError as error:
        link.send(Word(str(error), error=type(error).__name__))
    except Exception:
        traceback.print_exc()
    os._exit(FAILED)
