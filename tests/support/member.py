"""A gang's member whose seat's folder holds `RANK.steps`: what it is to do, a word at a time."""

import os
import signal
import threading
from pathlib import Path

from clickmill.runtime.ranks import rank


def spin():
    while True:
        pass


def work(seat, link):
    steps = {
        "begin": lambda: link.progress(0, 0, "begun"),
        "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "wait": threading.Event().wait,
        "work": spin,
    }
    for name in Path(seat.folder, f"{seat.rank}.steps").read_text().split():
        steps[name]()
    return True


if __name__ == "__main__":
    rank.STALL_SECONDS = 2
    rank.take_part(work)
