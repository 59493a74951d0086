"""Scores together the requests that wait together. None is held back for others to come."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from clickmill.schema import Array
from clickmill.serving.inputs import Rows, size_of
from clickmill.serving.protocol import Refusal

MOST_ROWS = 2048
INLINE_ROWS = 128
"""For so few, handing over to a thread takes longer than the scoring."""

Outcome = Array | Refusal
Score = Callable[[Sequence[Rows]], list[Outcome]]


class Batcher:
    """One batch at a time, and the next forms meanwhile."""

    def __init__(self, *, may_block: bool) -> None:
        self._may_block = may_block
        self._waiting: deque[tuple[Rows, asyncio.Future[Outcome]]] = deque()
        self._task: asyncio.Task[None] | None = None

    def submit(self, rows: Rows, score: Score) -> "asyncio.Future[Outcome]":
        loop = asyncio.get_running_loop()
        self._waiting.append((rows, outcome := loop.create_future()))
        # It starts after all the requests that have been read so far.
        self._task = self._task or loop.create_task(self._work(score))
        return outcome

    async def _work(self, score: Score) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            size = size_of(batch[0][0])
            while self._waiting and size + size_of(self._waiting[0][0]) <= MOST_ROWS:
                batch.append(self._waiting.popleft())
                size += size_of(batch[-1][0])
            requests, futures = zip(*batch, strict=True)
            try:
                is_quick = size <= INLINE_ROWS and not self._may_block
                outcomes = score(requests) if is_quick else await asyncio.to_thread(score, requests)
            except Exception as error:
                outcomes = [Refusal(500, f"The scoring failed ({error!r}).")] * len(batch)
            for future, outcome in zip(futures, outcomes, strict=True):
                if not future.done():
                    future.set_result(outcome)
        self._task = None
