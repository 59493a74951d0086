"""This module implements the `Backend` protocol of backends/steps.py on a GPU."""

import atexit
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from clickmill.arrays import Array, Block, Codes, IndexedColumn
from clickmill.backends import text
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.cpu.clustering.matrices import TiledMatrix
from clickmill.backends.cpu.clustering.mixed import MixedMatrix
from clickmill.backends.cpu.parquet import row_groups
from clickmill.backends.cpu.parquet.writer import Page
from clickmill.backends.gpu import counting, parquet_in, parquet_out
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.devices import open_device, reporting_failures
from clickmill.backends.gpu.environment import libraries
from clickmill.backends.gpu.kmeans import DeviceLloydPass, DeviceMatrix
from clickmill.backends.gpu.memory import DeviceMemory
from clickmill.backends.gpu.mixed_kmeans import DeviceMixedLloydPass, DeviceMixedMatrix
from clickmill.backends.gpu.rows import DeviceCodes, DeviceRows
from clickmill.backends.gpu.text import DeviceLineParser
from clickmill.backends.matrices import Matrix
from clickmill.backends.steps import (
    CodedColumn,
    CodesHandle,
    CountedPart,
    OutputColumn,
    Position,
    RejectedLine,
    RowGroups,
)
from clickmill.errors import ResourceError
from clickmill.schema import LineRules, Schema

CLUSTER_LABEL_BYTES = 4
"""KMeans keeps a cluster label of this size beside each device-resident row."""
FREE_TIMEOUT_SECONDS = 10
"""An exiting process waits this long for the driver to free memory, since the driver may hang."""

_lock = threading.Lock()
_backends: dict[tuple[DeviceMemory, str], "GpuBackend"] = {}
"""These are the backends of unfinished jobs. A job whose client was killed stays here for good."""


def gpu_backend(index: int, memory_limit: int | None, job: str, part_rows: int) -> "GpuBackend":
    """Returns the backend that all of a job's tasks in this process share."""
    with _lock, reporting_failures():
        memory = _memory_of(open_device(index), memory_limit)
        key = memory, job
        if key not in _backends:
            _backends[key] = GpuBackend(memory, job)
        _backends[key].part_rows = part_rows
        return _backends[key]


@cache
def _memory_of(device: Device, limit: int | None) -> DeviceMemory:
    return DeviceMemory(device, limit)


@cache
def _compression_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="zstd")


def cudf_decoder() -> parquet_in.Decoder | None:
    """Returns the function that decodes Parquet with cuDF, or None if cuDF is not available.

    cuDF is imported on first use, so that a job on text never waits for it.
    """
    if "cuDF" not in libraries():
        return None
    from clickmill.backends.gpu.cudf_parquet import decode

    return decode


def _reason_to_avoid_cudf(groups: RowGroups, part_rows: int) -> str | None:
    """Returns why the CPU must decode these row groups, or None if cuDF may."""
    if not isinstance(groups.path, Path):
        return "it is read from a URL"
    if groups.rows > parquet_in.MAX_PARTS * part_rows:
        return "its row groups are too large for a task on the GPU"
    if not row_groups.verify_checksums(groups):
        # cuDF would turn a damaged dictionary index into an empty or zero cell.
        return "its pages have no checksums, and cuDF would not notice damage"
    return None


class GpuBackend:
    """A `Backend` that runs one job's steps on one device. The protocol documents its methods."""

    def __init__(self, memory: DeviceMemory, job: str) -> None:
        self.device = memory.device
        self.budget = memory.budget
        self._memory = memory
        self._job = job
        self.part_rows = 0
        """This is the number of rows in the parts that the job's tasks currently work on."""
        self._resident_parts: dict[Path, list[DeviceCodes]] = {}
        self._fallbacks: dict[str, None] = {}
        """The keys are the fallback messages, each once, in order of first occurrence."""

    @contextmanager
    def task_context(self) -> Iterator[None]:
        """Waits until the memory budget has room for a task, and gives the task a CUDA stream."""
        with self._memory.task(self.part_rows), reporting_failures(), self.device.streaming():
            yield

    def end_job(self) -> list[str]:
        """Frees the job's device-resident parts, and returns its fallback messages.

        If a task that is still running keeps a part after this, the part is freed when that task
        ends.
        """
        with _lock:
            _backends.pop((self._memory, self._job), None)
        self._resident_parts.clear()
        # Freeing gigabytes takes a while, and neither the job nor a worker's loop need wait for it.
        thread = threading.Thread(target=self._free_unused_memory, daemon=True)
        thread.start()
        atexit.register(thread.join, FREE_TIMEOUT_SECONDS)
        return list(self._fallbacks.copy())

    def _free_unused_memory(self) -> None:
        with suppress(ResourceError), reporting_failures():  # The job reports a broken GPU.
            self.device.free_unused_memory()

    def read_text(
        self,
        stream: Any,
        schema: Schema,
        rules: LineRules,
        part_rows: int,
        position: Position,
        is_cut_short: Callable[[bytes], bool],
    ) -> Generator[DeviceRows | RejectedLine, None, None]:
        parser = DeviceLineParser(self.device, schema, rules, part_rows)
        return text.read_text(stream, parser, part_rows, position, is_cut_short)

    def read_parquet(
        self, stored: RowGroups, schema: Schema, block_rows: int, part_rows: int
    ) -> Iterator[DeviceRows]:
        """Decodes the rows with cuDF if it can, and otherwise on the CPU, recording the reason."""
        decode = cudf_decoder()
        reason = _reason_to_avoid_cudf(stored, part_rows) if decode else "cuDF is not available"
        if decode is None or reason:
            self._record_fallback(f"The CPU decoded Parquet input, as {reason}.")
            for block in row_groups.read_blocks(stored, schema, block_rows):
                yield DeviceRows.uploaded(self.device, block)
            return
        rows = parquet_in.decode_rows(self.device, decode, stored, schema, part_rows)
        for first_row in range(0, len(rows), block_rows):
            yield rows.between(first_row, first_row + block_rows)

    def from_host(self, block: Block) -> DeviceRows:
        self._record_fallback("pyarrow decoded Parquet input with unusual types, layouts or cells.")
        return DeviceRows.uploaded(self.device, block)

    def count(self, rows: DeviceRows, schema: Schema, *, first_rows: bool) -> CountedPart:
        return counting.count_part(self.device, rows, schema, first_rows=first_rows)

    def count_distinct(self, columns: Sequence[IndexedColumn], labels: Array) -> list[CodedColumn]:
        return counting.count_distinct(self.device, columns, labels)

    def cache_codes(self, name: Path, codes: Sequence[DeviceCodes]) -> bool:
        # All columns of a part share one array, so a single copy keeps them all.
        words = self._allocate_resident(codes[0].words.shape, np.uint32)
        if words is None:
            self._record_fallback("Rows that did not fit the GPU's memory waited in scratch files.")
            return False
        words[:] = codes[0].words
        self.device.wait()  # Another task will read them, on another stream.
        self._resident_parts[name] = [replace(column, words=words) for column in codes]
        return True

    def cached_parts(self) -> list[Path]:
        return list(self._resident_parts.copy())

    def take_codes(self, name: Path) -> list[DeviceCodes] | None:
        return self._resident_parts.pop(name, None)

    def codes_to_host(self, codes: DeviceCodes) -> Codes:
        return codes.downloaded(self.device)

    def write_parquet(
        self,
        codes: Sequence[CodesHandle],
        schema: Schema,
        outputs: Sequence[OutputColumn],
        metadata: Mapping[str, str],
    ) -> Iterator[Any]:
        device_codes = [
            DeviceCodes.uploaded(self.device, column) if isinstance(column, Codes) else column
            for column in codes
        ]
        return parquet_out.write_parquet(
            self.device, device_codes, schema, outputs, metadata, self._compress_all
        )

    def cache_matrix(self, matrix: Matrix) -> DeviceMatrix | None:
        """Returns a device-resident copy of the matrix, or None if there is no room for it.

        No other matrix of this job is evicted: every pass visits every row, so that would gain
        nothing.
        """
        assert isinstance(matrix, TiledMatrix | MixedMatrix)
        host_values = matrix.values if isinstance(matrix, MixedMatrix) else matrix.tiles.values
        values = self._allocate_resident(
            host_values.shape, np.float32, CLUSTER_LABEL_BYTES * matrix.rows
        )
        if values is None:
            self._record_fallback(
                "Rows that did not fit the GPU's memory were sent to it in each pass."
            )
            return None
        values = self.device.upload(host_values, values)
        if isinstance(matrix, MixedMatrix):
            return DeviceMixedMatrix(self.device, values, matrix.rows, matrix.layout)
        return DeviceMatrix(self.device, values, matrix.rows)

    def load_matrix(self, matrix: Matrix) -> Matrix:
        if isinstance(matrix, MixedMatrix):
            values = self.device.upload(matrix.values)
            return DeviceMixedMatrix(self.device, values, matrix.rows, matrix.layout)
        if not isinstance(matrix, TiledMatrix):
            return matrix
        return DeviceMatrix(self.device, self.device.upload(matrix.tiles.values), matrix.rows)

    def lloyd_pass(
        self, centers: Array, scaling: Array, layout: CategoryLayout | None = None
    ) -> DeviceLloydPass:
        if layout:
            return DeviceMixedLloydPass(self.device, centers, scaling, layout)
        return DeviceLloydPass(self.device, centers, scaling)

    def _allocate_resident(
        self, shape: tuple[int, ...], dtype: DTypeLike, extra_bytes: int = 0
    ) -> DeviceArray | None:
        """Allocates an array that outlives the task, or returns None if there is no room.

        Before giving up, it evicts the parts of other jobs, whose clients may have been killed.
        """
        array = self._memory.resident_array(shape, dtype, extra_bytes)
        if array is not None:
            return array
        with _lock:
            for (memory, job), other in _backends.items():
                if memory is self._memory and job != self._job:
                    other._resident_parts.clear()
        return self._memory.resident_array(shape, dtype, extra_bytes)

    def _compress_all(self, compress: Callable[..., Page], *pages: Iterable[Any]) -> list[Page]:
        """Compresses pages, on a thread pool if too few tasks are running to keep the cores busy.

        That happens with a single gzip day, for example.
        """
        has_idle_cores = 2 * self._memory.running_tasks <= len(os.sched_getaffinity(0))
        if has_idle_cores:
            return list(_compression_pool().map(compress, *pages))
        return list(map(compress, *pages))

    def _record_fallback(self, message: str) -> None:
        """Records a message about a slower path, for `end_job` to return."""
        self._fallbacks[message] = None
