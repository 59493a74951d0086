"""This module shares a range of rows among the threads of a pool."""

from collections.abc import Callable

from clickmill.runtime.executors.threads import ThreadPool


def run_in_batches(
    function: Callable[[slice], None], row_count: int, batch_rows: int, pool: ThreadPool
) -> None:
    """Calls the function on the pool's threads with consecutive slices, and waits for all calls."""
    starts = range(0, row_count, batch_rows)
    pool.gather([pool.submit(function, slice(start, start + batch_rows)) for start in starts])
