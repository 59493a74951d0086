"""Runs queries in a temporary DuckDB database, which spills to disk what does not fit in memory."""

import glob
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import numpy as np
import pyarrow as pa

from clickmill.errors import ResourceError
from clickmill.graphs.lists import Entries
from clickmill.jobs.graph_build.copies import copy_writer
from clickmill.runtime.tasks import report_progress
from clickmill.units import format_bytes

BATCH_ROWS = 1 << 18
THREAD_BYTES = 125_000_000
"""DuckDB needs at least this much memory for each of its threads."""
POLL_SECONDS = 0.1

Result = TypeVar("Result")


class Database:
    """A connection whose queries end at once if their task is stopped."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    def add_view(self, name: str, paths: Sequence[Path]) -> None:
        """Gives some Parquet files a name that queries can use."""
        patterns = [glob.escape(str(path)) for path in paths]
        self._connection.read_parquet(patterns, hive_partitioning=False).create_view(name)

    def run(self, statement: str, parameters: dict[str, Any] | None = None) -> None:
        """Runs a statement that has no result."""
        self._await(lambda: self._connection.execute(statement, parameters))

    def first(self, query: str) -> tuple[Any, ...]:
        """Returns the only row of a result, or an empty tuple if it has none."""
        rows = self._await(lambda: self._connection.sql(query).fetchall())
        return rows[0] if rows else ()

    def batches(self, query: str) -> Iterator[pa.RecordBatch]:
        """Yields a result in order."""
        reader = self._await(lambda: self._connection.sql(query).to_arrow_reader(BATCH_ROWS))
        while (batch := self._await(lambda: next(reader, None))) is not None:
            yield batch

    def entries(self, query: str) -> Iterator[Entries]:
        """Yields a result whose columns are those of `Entries`."""
        return (Entries(*map(np.asarray, batch.columns)) for batch in self.batches(query))

    def export(self, query: str, path: Path) -> None:
        """Writes a result to a Parquet file, in order."""
        schema = self._connection.sql(query).limit(0).to_arrow_table().schema
        with copy_writer(path, schema) as append:
            for batch in self.batches(query):
                append(batch.columns)

    def _await(self, call: Callable[[], Result]) -> Result:
        with ThreadPoolExecutor(1, "query") as thread:
            outcome = thread.submit(call)
            try:
                while not outcome.done():
                    wait([outcome], POLL_SECONDS)
                    report_progress(0, 0)
            except BaseException:
                self._connection.interrupt()
                raise
            return outcome.result()


@contextmanager
def open_database(spill_folder: Path, memory: int, threads: int) -> Iterator[Database]:
    """Yields an empty database, within a task."""
    shutil.rmtree(spill_folder, ignore_errors=True)  # A killed run leaves its files.
    # The arrays are written in the order in which batches arrive, so DuckDB must preserve that.
    config: dict[str, Any] = {
        "memory_limit": f"{memory}B",
        "threads": max(1, min(threads, memory // THREAD_BYTES)),
        "temp_directory": str(spill_folder),
        "preserve_insertion_order": True,
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield Database(connection)
    except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
        raise ResourceError(
            f"The graph could not be sorted in {format_bytes(memory)} of memory and the space in "
            f"{spill_folder.parent} ({str(error).splitlines()[0]}).\n"
            "Raise --memory-limit, or name a larger disk with --scratch-dir."
        ) from None
