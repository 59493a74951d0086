"""The GPU's side of the steps in backends/steps.py."""

import math
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from clickmill.backends import text
from clickmill.backends.cpu import row_groups
from clickmill.backends.cpu.matrices import TiledMatrix
from clickmill.backends.gpu import budget, counting, parquet_in, parquet_out
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.devices import open_device, reporting_failures
from clickmill.backends.gpu.environment import libraries
from clickmill.backends.gpu.kmeans import DeviceLloydPass, DeviceMatrix
from clickmill.backends.gpu.rows import DeviceCodes, DeviceRows
from clickmill.backends.gpu.text import DeviceLineParser
from clickmill.backends.matrices import Matrix
from clickmill.backends.steps import (
    CodesHandle,
    CountedPart,
    OutputColumn,
    Position,
    RefusedLine,
    RowGroups,
)
from clickmill.schema import FULL_PART_ROWS, Array, Block, Codes, LineRules, Schema

LABEL_BYTES = 4

_loading = threading.Lock()


def gpu_backend(index: int, memory_limit: int | None) -> "GpuBackend":
    """Returns the backend that all of this process's tasks share for these settings."""
    with _loading, reporting_failures():
        return _backend_on(open_device(index), memory_limit)


@cache
def _backend_on(device: Device, memory_limit: int | None) -> "GpuBackend":
    return GpuBackend(device, memory_limit)


def cudf_decoder() -> parquet_in.Decoder | None:
    """Loads cuDF on first use, so that a job on text never waits for it."""
    if "cuDF" not in libraries():
        return None
    from clickmill.backends.gpu.cudf_parquet import decode

    return decode


class GpuBackend:
    """The steps on one device, within one memory limit."""

    def __init__(self, device: Device, memory_limit: int | None) -> None:
        self.device, self._lock = device, threading.Lock()
        self._held: dict[object, int] = {}
        self._fallbacks: dict[str, None] = {}
        free = device.free_bytes()
        self.budget = budget.Budget(min(free, memory_limit or int(free * budget.DEFAULT_SHARE)))
        # A worker may have more threads than its GPU has memory for.
        self._admission = threading.Semaphore(self.budget.tasks(FULL_PART_ROWS))

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._admission, reporting_failures(), self.device.streaming():
            yield

    def end_job(self) -> list[str]:
        with self._lock, reporting_failures():
            fallbacks, self._fallbacks = list(self._fallbacks), {}
            self.device.free_unused_memory()
        return fallbacks

    def read_text(
        self,
        stream: Any,
        schema: Schema,
        rules: LineRules,
        part_rows: int,
        position: Position,
        is_cut_short: Callable[[bytes], bool],
    ) -> Generator[DeviceRows | RefusedLine, None, None]:
        parser = DeviceLineParser(self.device, schema, rules, part_rows)
        return text.read_text(stream, parser, part_rows, position, is_cut_short)

    def read_parquet(
        self, stored: RowGroups, schema: Schema, block_rows: int, part_rows: int
    ) -> Iterator[DeviceRows]:
        if not (decode := cudf_decoder()):
            reason = "cuDF is not available"
        elif not isinstance(stored.path, Path):
            reason = "it is read from a URL"
        elif stored.rows > parquet_in.MAX_PARTS * part_rows:
            reason = "its row groups are too large for a task on the GPU"
        elif not row_groups.verify_checksums(stored):
            # cuDF would turn a damaged dictionary index into an empty or zero cell.
            reason = "its pages have no checksums, and cuDF would not notice damage"
        else:
            rows = parquet_in.decode_rows(self.device, decode, stored, schema, part_rows)
            for first in range(0, len(rows), block_rows):
                yield rows.between(first, first + block_rows)
            return
        self._fall_back(f"The CPU decoded Parquet input, as {reason}.")
        for block in row_groups.read_parquet(stored, schema, block_rows, part_rows):
            yield DeviceRows.uploaded(self.device, block)

    def from_host(self, block: Block) -> DeviceRows:
        self._fall_back("pyarrow decoded Parquet input with unusual types, layouts or cells.")
        return DeviceRows.uploaded(self.device, block)

    def count(self, rows: DeviceRows, schema: Schema, *, first_rows: bool) -> CountedPart:
        return counting.count_part(self.device, rows, schema, first_rows=first_rows)

    def hold_codes(self, codes: Sequence[DeviceCodes]) -> list[DeviceCodes] | None:
        words = self._held_array(codes[0].words.shape, np.uint32)
        if words is None:
            self._fall_back("Rows that did not fit the GPU's memory waited in scratch files.")
            return None
        words[:] = codes[0].words
        self.device.wait()  # Another task will read them, on another stream.
        return [replace(each, words=words) for each in codes]

    def codes_to_host(self, codes: DeviceCodes) -> Codes:
        return codes.downloaded(self.device)

    def write_parquet(
        self,
        codes: Sequence[CodesHandle],
        schema: Schema,
        outputs: Sequence[OutputColumn],
        metadata: Mapping[str, str],
    ) -> Iterator[Any]:
        device = self.device
        own = [DeviceCodes.uploaded(device, c) if isinstance(c, Codes) else c for c in codes]
        return parquet_out.write_parquet(device, own, schema, outputs, metadata)

    def hold_matrix(self, matrix: Matrix) -> DeviceMatrix | None:
        """First come, first held: every pass visits every row, so evicting would gain nothing."""
        assert isinstance(matrix, TiledMatrix)
        tiles = matrix.tiles
        values = self._held_array(tiles.values.shape, np.float32, LABEL_BYTES * tiles.rows)
        if values is None:
            self._fall_back("Rows that did not fit the GPU's memory were sent to it in each pass.")
            return None
        return DeviceMatrix(self.device, self.device.upload(tiles.values, values), tiles.rows)

    def load_matrix(self, matrix: Matrix) -> Matrix:
        if not isinstance(matrix, TiledMatrix):
            return matrix
        return DeviceMatrix(self.device, self.device.upload(matrix.tiles.values), matrix.rows)

    def lloyd_pass(self, centres: Array, grid: Array) -> DeviceLloydPass:
        return DeviceLloydPass(self.device, centres, grid)

    def _held_array(
        self, shape: tuple[int, ...], dtype: DTypeLike, extra_bytes: int = 0
    ) -> DeviceArray | None:
        """Returns an empty array that counts against the budget until it is dropped."""
        size, token = math.prod(shape) * np.dtype(dtype).itemsize + extra_bytes, object()
        with self._lock:
            if sum(self._held.copy().values()) + size > self.budget.held_bytes:
                return None
            self._held[token] = size
        try:
            array = self.device.lasting_array(shape, dtype)
        except MemoryError:  # Another program has taken part of the GPU.
            del self._held[token]
            return None
        # The finalizer may run in any thread at any time, so it must not take the lock.
        weakref.finalize(array, self._held.pop, token)
        return array

    def _fall_back(self, sentence: str) -> None:
        with self._lock:
            self._fallbacks[sentence] = None
