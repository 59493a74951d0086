"""The batcher returns each request's own rows and errors, however it splits or merges them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clickmill.serving.batching import Batcher
from clickmill.serving.inputs import InputMatrices
from clickmill.serving.protocol import HttpError

REFUSED = -1


def ask(requests, *, may_block=False):
    """Returns each request's outcome, and how many rows the event loop's own thread scored."""
    in_loop, loop_thread = [], threading.current_thread()

    def score(batch):
        if threading.current_thread() is loop_thread:
            in_loop.extend(map(len, batch))
        return [HttpError(503, "") if REFUSED in each.dense else each.dense for each in batch]

    async def together():
        batcher = Batcher(pool, 2, may_block=may_block)
        return await asyncio.gather(*(batcher.submit(InputMatrices(r, r), score) for r in requests))

    with ThreadPoolExecutor(2) as pool:
        return asyncio.run(together()), sum(in_loop)


@pytest.mark.parametrize("sizes", [[1000], [3000], [1000, 1000, 1, 700, 200]])
def test_requests_keep_their_rows_and_errors(sizes):
    requests = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    assert [each.tolist() for each in ask(requests)[0]] == [each.tolist() for each in requests]
    for position in 0, -1:
        first = requests[0].copy()
        first[position] = REFUSED
        outcomes, _ = ask([first, *requests[1:]])
        assert [isinstance(each, HttpError) for each in outcomes] == [True] + [False] * len(
            sizes[1:]
        )


def test_the_event_loop_scores_a_chunk_only_when_that_cannot_wait_for_a_store():
    assert ask([np.arange(1000)])[1] == 500
    assert ask([np.arange(1000)], may_block=True)[1] == 0


def test_a_cancelled_request_is_not_scored():
    scored = []

    def score(batch):
        scored.extend(map(len, batch))
        return [each.dense for each in batch]

    async def cancel_two():
        batcher = Batcher(pool, 1, may_block=True)
        requests = [InputMatrices(np.arange(size), np.arange(size)) for size in (3, 2000, 5)]
        *cancelled, kept = (asyncio.create_task(batcher.submit(each, score)) for each in requests)
        await asyncio.sleep(0)  # All three are now in the queue.
        for task in cancelled:
            task.cancel()
        return await kept

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(cancel_two()).tolist() == [0, 1, 2, 3, 4]
    assert scored == [5]
