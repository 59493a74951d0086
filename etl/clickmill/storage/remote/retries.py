"""Bounded retries, for failures that may pass."""

import time
from collections.abc import Callable
from typing import TypeVar

from clickmill.errors import ResourceError

Answer = TypeVar("Answer")

ATTEMPTS, FIRST_PAUSE_SECONDS = 9, 0.25
"""Each pause is twice the last, so a transfer outlasts an outage of a minute."""
MAX_WAITS, LONGEST_WAIT_SECONDS = 20, 600
"""For a server that says how long to stay away. The Hub's window is five minutes."""


class TransientError(Exception):
    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


class Retries:
    """Counts the failures since the last progress."""

    def __init__(self, url: object) -> None:
        self._url = url
        self.reset()

    def reset(self) -> None:
        self._failures = self._waits = 0

    def ask(self, question: Callable[[], Answer]) -> Answer:
        while True:
            try:
                return question()
            except TransientError as error:
                self.pause(error)

    def pause(self, error: TransientError) -> None:
        """Wait for the next attempt, or give up."""
        if error.wait is None:
            pause, self._failures = FIRST_PAUSE_SECONDS * 2**self._failures, self._failures + 1
        else:
            pause, self._waits = max(error.wait, FIRST_PAUSE_SECONDS), self._waits + 1
        if self._failures >= ATTEMPTS or self._waits > MAX_WAITS or pause > LONGEST_WAIT_SECONDS:
            raise ResourceError(
                f"{self._url} could not be read, after {self._failures + self._waits} attempts "
                f"({error}).\nCheck the address and the network, or use another source. The same "
                "command continues."
            ) from None
        time.sleep(pause)
