"""This module closes connections that make no progress.

uvicorn times a connection only from the end of a reply to the next byte. It would keep a connection
open for ever if the client sent nothing, stopped within the headers, or never read its replies.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

CHECKS_PER_TIMEOUT = 25
"""Each connection is checked periodically, because a timer for each request would slow it down."""


class IdleClosingProtocol(HttpToolsProtocol):
    """An HTTP protocol that aborts a connection after `timeout_keep_alive` without progress."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Starts the periodic checks."""
        super().connection_made(transport)
        self._schedule_check(idle_checks=0)

    def connection_lost(self, exc: Exception | None) -> None:
        """Stops the periodic checks."""
        self._next_check.cancel()
        super().connection_lost(exc)

    def _schedule_check(self, idle_checks: int) -> None:
        seconds = self.timeout_keep_alive / CHECKS_PER_TIMEOUT
        self._next_check = self.loop.call_later(seconds, self._check, self.cycle, idle_checks)

    def _check(self, earlier_request: object, idle_checks: int) -> None:
        request = self.cycle  # uvicorn starts a new cycle when a request's headers are complete.
        is_answering = request and not request.response_complete and not self.flow.write_paused
        if is_answering or request is not earlier_request:
            self._schedule_check(idle_checks=0)
        elif idle_checks < CHECKS_PER_TIMEOUT:
            self._schedule_check(idle_checks + 1)
        else:
            self.transport.abort()  # `close` would wait for the client to read what is left.
