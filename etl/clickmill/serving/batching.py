"""Scores together the requests that wait together. None is held back for others to come.

Each core scores a batch of its own, since threads that share one would wait for each other at every
layer. So a large request is cut into pieces.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from itertools import pairwise

import numpy as np

from clickmill.arrays import Array
from clickmill.serving.inputs import Rows
from clickmill.serving.protocol import Refusal

PIECE_ROWS = 512
"""More would not fit a core's cache."""
MERGED_ROWS = 256
INLINE_ROWS = 128
"""For so few, handing over to a thread takes longer than the scoring."""

Outcome = Array | Refusal
Score = Callable[[Sequence[Rows]], list[Outcome]]


class Batcher:
    def __init__(self, pool: Executor, lanes: int, *, may_block: bool) -> None:
        self._pool, self._lanes, self._may_block = pool, lanes, may_block
        self._waiting: deque[tuple[Rows, asyncio.Future[Outcome]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_helping = False

    async def submit(self, rows: Rows, score: Score) -> Outcome:
        if (size := len(rows)) <= MERGED_ROWS:
            return await self._queue(rows, score)
        count = max(-(-size // PIECE_ROWS), min(self._lanes, size // INLINE_ROWS))
        edges = pairwise(size * at // count for at in range(count + 1))
        pieces = [rows[start:stop] for start, stop in edges]
        if self._tasks or self._is_helping or self._may_block or count > self._lanes:
            outcomes = [await each for each in [self._queue(piece, score) for piece in pieces]]
        else:
            outcomes = await self._help_with(pieces, score)
        scores = [each for each in outcomes if not isinstance(each, Refusal)]
        refusals = (each for each in outcomes if isinstance(each, Refusal))
        return next(refusals, None) or np.concatenate(scores)

    async def _help_with(self, pieces: list[Rows], score: Score) -> list[Outcome]:
        """With nothing else to do, this thread scores one piece, since waking another is slow."""
        loop, self._is_helping = asyncio.get_running_loop(), True
        try:
            others = [loop.run_in_executor(self._pool, score, [piece]) for piece in pieces[1:]]
            return score(pieces[:1]) + [(await each)[0] for each in others]
        finally:
            self._is_helping = False

    def _queue(self, rows: Rows, score: Score) -> "asyncio.Future[Outcome]":
        loop = asyncio.get_running_loop()
        self._waiting.append((rows, outcome := loop.create_future()))
        if len(self._tasks) < self._lanes:
            # It starts after all the requests that have been read so far.
            self._tasks.add(loop.create_task(self._work(score)))
        return outcome

    async def _work(self, score: Score) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            batch = [self._waiting.popleft()]
            size = len(batch[0][0])
            while self._waiting and (size_then := size + len(self._waiting[0][0])) <= MERGED_ROWS:
                batch.append(self._waiting.popleft())
                size = size_then
            requests, futures = zip(*batch, strict=True)
            if size <= INLINE_ROWS and not self._may_block:
                outcomes = score(requests)
            else:
                outcomes = await loop.run_in_executor(self._pool, score, requests)
            for future, outcome in zip(futures, outcomes, strict=True):
                if not future.done():
                    future.set_result(outcome)
        # Not in a callback: a request that came before that would find no lane.
        self._tasks.discard(asyncio.current_task())
