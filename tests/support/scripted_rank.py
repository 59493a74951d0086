"""This program is a rank that performs the actions listed in its folder's `RANK.actions`."""

import os
import signal
import threading
from pathlib import Path

from clickmill.runtime.ranks import rank


def spin():
    """Keeps a core busy forever."""
    while True:
        pass


def perform_actions(config, channel):
    """Performs this rank's actions in order, in place of a training loop."""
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
