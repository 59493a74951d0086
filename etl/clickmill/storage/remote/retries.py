"""Retries transient network failures a limited number of times, with exponential backoff."""

import time
from collections.abc import Callable
from typing import TypeVar

from clickmill.errors import ResourceError

T = TypeVar("T")

MAX_ATTEMPTS = 9
FIRST_PAUSE_SECONDS = 0.25
"""Each pause is twice the previous one, so a transfer survives an outage of about a minute."""
MAX_RATE_LIMIT_WAITS = 20
"""The number of times to wait for a server that says how long to wait, before giving up."""
MAX_WAIT_SECONDS = 600
"""A server that asks for a longer wait is given up on. The Hub's rate limit window is 300 s."""


class TransientError(Exception):
    """A failure that may go away on a retry. `wait_seconds` is the delay the server asked for."""

    def __init__(self, reason: str, wait_seconds: float | None = None) -> None:
        super().__init__(reason)
        self.wait_seconds = wait_seconds


class Retries:
    """The retry state of one transfer, which counts the failures since its last progress."""

    def __init__(self, url: object) -> None:
        self._url = url
        self.reset()

    def reset(self) -> None:
        """Forgets earlier failures. Call it whenever the transfer makes progress."""
        self._failures = 0
        self._rate_limit_waits = 0

    def call(self, attempt: Callable[[], T]) -> T:
        """Calls the function until it no longer raises a TransientError, and returns its result."""
        while True:
            try:
                return attempt()
            except TransientError as error:
                self.back_off(error)

    def back_off(self, error: TransientError) -> None:
        """Sleeps until the next attempt is due, or raises a ResourceError if none is left."""
        if error.wait_seconds is None:
            seconds = FIRST_PAUSE_SECONDS * 2**self._failures
            self._failures += 1
        else:
            seconds = max(error.wait_seconds, FIRST_PAUSE_SECONDS)
            self._rate_limit_waits += 1
        if (
            self._failures >= MAX_ATTEMPTS
            or self._rate_limit_waits > MAX_RATE_LIMIT_WAITS
            or seconds > MAX_WAIT_SECONDS
        ):
            attempts = self._failures + self._rate_limit_waits
            raise ResourceError(
                f"{self._url} could not be read, after {attempts} attempts ({error}).\n"
                "Check the address and the network, or use another source. Run the same command "
                "again to resume."
            ) from None
        time.sleep(seconds)
