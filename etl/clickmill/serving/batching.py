"""This module groups waiting requests into batches. It never delays a request to fill a batch.

Each core scores a batch of its own, because threads that shared one would wait for each other at
every layer. A large request is therefore split into chunks, which are scored in parallel.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from itertools import pairwise

import numpy as np

from clickmill.arrays import Array
from clickmill.serving.inputs import RequestRows
from clickmill.serving.protocol import HttpError

MAX_CHUNK_ROWS = 512
"""A larger chunk would not fit a core's cache."""
MAX_MERGED_ROWS = 256
"""Small requests are merged into batches of up to this many rows. A larger request is split."""
MAX_INLINE_ROWS = 128
"""The event loop scores this few rows itself: handing them to a thread would take longer."""

Outcome = Array | HttpError
"""A request's outcome is its scores, or the error to answer it with."""
ScoreFunction = Callable[[Sequence[RequestRows]], list[Outcome]]
"""A function that scores several requests as one batch, and returns the outcome of each."""


class Batcher:
    """A queue of the requests for one model version, which scores them in batches.

    Up to `concurrency` batches run at once on `pool`. If `may_block` is true, scoring may wait for
    Redis, so it never runs on the event loop.
    """

    def __init__(self, pool: Executor, concurrency: int, *, may_block: bool) -> None:
        self._pool = pool
        self._concurrency = concurrency
        self._may_block = may_block
        self._waiting: deque[tuple[RequestRows, asyncio.Future[Outcome]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_scoring_directly = False

    async def submit(self, rows: RequestRows, score: ScoreFunction) -> Outcome:
        """Returns the scores of one request's rows in order, or the first error among them."""
        if len(rows) <= MAX_MERGED_ROWS:
            return await self._enqueue(rows, score)
        chunks = self._split(rows)
        is_busy = bool(self._tasks) or self._is_scoring_directly
        if is_busy or self._may_block or len(chunks) > self._concurrency:
            # If the request is cancelled, `gather` cancels all of its chunks.
            outcomes = await asyncio.gather(*(self._enqueue(chunk, score) for chunk in chunks))
        else:
            outcomes = await self._score_directly(chunks, score)
        scores = []
        for outcome in outcomes:
            if isinstance(outcome, HttpError):
                return outcome
            scores.append(outcome)
        return np.concatenate(scores)

    def _split(self, rows: RequestRows) -> list[RequestRows]:
        """Splits rows into even chunks that fit a core's cache and keep the threads busy."""
        row_count = len(rows)
        useful_threads = min(self._concurrency, row_count // MAX_INLINE_ROWS)
        chunk_count = max(math.ceil(row_count / MAX_CHUNK_ROWS), useful_threads)
        bounds = [row_count * index // chunk_count for index in range(chunk_count + 1)]
        return [rows[start:stop] for start, stop in pairwise(bounds)]

    async def _score_directly(
        self, chunks: list[RequestRows], score: ScoreFunction
    ) -> list[Outcome]:
        """Scores the first chunk on the event loop and the others on the pool, without queueing.

        The event loop has nothing else to do, and waking one more thread would be slower.
        """
        loop = asyncio.get_running_loop()
        self._is_scoring_directly = True
        try:
            futures = [loop.run_in_executor(self._pool, score, [chunk]) for chunk in chunks[1:]]
            outcomes = score([chunks[0]])
            for future in futures:
                outcomes += await future
            return outcomes
        finally:
            self._is_scoring_directly = False

    def _enqueue(self, rows: RequestRows, score: ScoreFunction) -> "asyncio.Future[Outcome]":
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome] = loop.create_future()
        self._waiting.append((rows, future))
        if len(self._tasks) < self._concurrency:
            # The task starts after every request read so far has had its turn to join the queue.
            self._tasks.add(loop.create_task(self._drain_queue(score)))
        return future

    async def _drain_queue(self, score: ScoreFunction) -> None:
        """Scores one batch after another until no request is waiting."""
        loop = asyncio.get_running_loop()
        while self._waiting:
            requests: list[RequestRows] = []
            futures = []
            row_count = 0
            while self._waiting:
                rows, future = self._waiting[0]
                if requests and row_count + len(rows) > MAX_MERGED_ROWS:
                    break
                self._waiting.popleft()
                if future.cancelled():  # Its client gave up, and its place in the queue is free.
                    continue
                requests.append(rows)
                futures.append(future)
                row_count += len(rows)
            if not requests:
                break
            if row_count <= MAX_INLINE_ROWS and not self._may_block:
                outcomes = score(requests)
            else:
                outcomes = await loop.run_in_executor(self._pool, score, requests)
            for future, outcome in zip(futures, outcomes, strict=True):
                if not future.done():
                    future.set_result(outcome)
        # A done callback would run too late: a request that arrived before it would start no task.
        self._tasks.discard(asyncio.current_task())
