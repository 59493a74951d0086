"""Closes connections that make no progress.

uvicorn times a connection only from the end of a reply to the next byte. So it would keep for ever
one that sends nothing, stops within a request's head, or never reads its replies.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

CHECKS_PER_TIMEOUT = 25
"""Looking at each connection now and then costs a request nothing, unlike a timer of its own."""


class IdleClosingProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check_later(idle_checks=0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _check_later(self, idle_checks: int) -> None:
        seconds = self.timeout_keep_alive / CHECKS_PER_TIMEOUT
        self._next_check = self.loop.call_later(seconds, self._check, self.cycle, idle_checks)

    def _check(self, earlier_request: object, idle_checks: int) -> None:
        request = self.cycle  # uvicorn makes a new one for each head that is complete.
        is_answering = request and not request.response_complete and not self.flow.write_paused
        if is_answering or request is not earlier_request:
            self._check_later(idle_checks=0)
        elif idle_checks < CHECKS_PER_TIMEOUT:
            self._check_later(idle_checks + 1)
        else:
            self.transport.abort()  # `close` would wait for the client to read what is left.
