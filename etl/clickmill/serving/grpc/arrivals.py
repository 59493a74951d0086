"""This module lets gRPC requests that arrived together join the same batch.

HTTP requests that wait together are all read in one turn of the event loop. grpcio hands over one
message at a time, several turns apart, so each would be scored alone before the next was seen.
"""

import asyncio
import time

MAX_IDLE_TURNS = 10
"""grpcio usually hands over a waiting message within this many turns, of microseconds each."""
MAX_HOLD_SECONDS = 0.01
"""Under a steady flow of messages, those that are held are released after this long."""
MAX_HELD_BYTES = 32_000
"""A larger message has enough rows to be worth a batch of its own."""


class Arrivals:
    """Holds requests back while grpcio is handing over others. It never waits for a client."""

    def __init__(self) -> None:
        self._held: list[asyncio.Future[None]] = []

    async def wait_for_others(self, message_bytes: int) -> None:
        """Returns once no further message follows, in the same turn as for the other callers."""
        if message_bytes > MAX_HELD_BYTES:
            return
        loop = asyncio.get_running_loop()
        if not self._held:
            loop.call_soon(self._check, time.perf_counter() + MAX_HOLD_SECONDS, 1, 0)
        release = loop.create_future()
        self._held.append(release)
        await release

    def _check(self, deadline: float, earlier_count: int, idle_turns: int) -> None:
        """Runs once in each turn of the event loop, until it releases the requests."""
        count = len(self._held)
        idle_turns = idle_turns + 1 if count == earlier_count else 0
        if idle_turns < MAX_IDLE_TURNS and time.perf_counter() < deadline:
            asyncio.get_running_loop().call_soon(self._check, deadline, count, idle_turns)
            return
        for release in self._held:
            if not release.cancelled():
                release.set_result(None)
        self._held.clear()
