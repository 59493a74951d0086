"""A rank that performs the actions named in the file `RANK.actions` of its folder, in order."""

import os
import signal
import threading
from pathlib import Path

from clickmill.runtime.ranks import rank


def spin():
    while True:
        pass


def perform_actions(config, channel):
    actions = {
        "report": lambda: channel.report_progress(0, 0, "started"),
        "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "block": threading.Event().wait,
        "spin": spin,
    }
    for name in Path(config.folder, f"{config.rank}.actions").read_text().split():
        actions[name]()
    return True


if __name__ == "__main__":
    rank.STALL_SECONDS = 2
    rank.run_rank(perform_actions)
