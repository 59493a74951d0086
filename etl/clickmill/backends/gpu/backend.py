"""The GPU's side of the steps in backends/steps.py."""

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

from clickmill.arrays import Array, Block, Codes
from clickmill.backends import text
from clickmill.backends.cpu.clustering.matrices import TiledMatrix
from clickmill.backends.cpu.parquet import row_groups
from clickmill.backends.cpu.parquet.writer import Page
from clickmill.backends.gpu import counting, parquet_in, parquet_out
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.devices import open_device, reporting_failures
from clickmill.backends.gpu.environment import libraries
from clickmill.backends.gpu.kmeans import DeviceLloydPass, DeviceMatrix
from clickmill.backends.gpu.memory import DeviceMemory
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
from clickmill.errors import ResourceError
from clickmill.schema import LineRules, Schema

LABEL_BYTES = 4
FREEING_SECONDS = 10
"""An ending process waits so long for the driver, which may hang."""

_lock = threading.Lock()
_backends: dict[tuple[DeviceMemory, str], "GpuBackend"] = {}
"""Those of the jobs that have not ended. A job whose client was killed never ends."""


def gpu_backend(index: int, memory_limit: int | None, job: str, part_rows: int) -> "GpuBackend":
    """Returns the backend that all of a job's tasks in this process share."""
    with _lock, reporting_failures():
        key = _memory_of(open_device(index), memory_limit), job
        if key not in _backends:
            _backends[key] = GpuBackend(*key)
        _backends[key].part_rows = part_rows
        return _backends[key]


@cache
def _memory_of(device: Device, limit: int | None) -> DeviceMemory:
    return DeviceMemory(device, limit)


@cache
def _compressing_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="zstd")


def cudf_decoder() -> parquet_in.Decoder | None:
    """Loads cuDF on first use, so that a job on text never waits for it."""
    if "cuDF" not in libraries():
        return None
    from clickmill.backends.gpu.cudf_parquet import decode

    return decode


class GpuBackend:
    """The steps of one job on one device."""

    def __init__(self, memory: DeviceMemory, job: str) -> None:
        self.device, self.budget = memory.device, memory.budget
        self._memory, self._job = memory, job
        self.part_rows = 0
        """The size of the parts that the job's tasks work on at present."""
        self._parts: dict[Path, list[DeviceCodes]] = {}
        self._fallbacks: dict[str, None] = {}

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._memory.task(self.part_rows), reporting_failures(), self.device.streaming():
            yield

    def end_job(self) -> list[str]:
        """What a task that is still running goes on to hold is freed when that task ends."""
        with _lock:
            _backends.pop((self._memory, self._job), None)
        self._parts.clear()
        # Freeing gigabytes takes a while, and neither the job nor a worker's loop need wait for it.
        freeing = threading.Thread(target=self._free_unused_memory, daemon=True)
        freeing.start()
        atexit.register(freeing.join, FREEING_SECONDS)
        return list(self._fallbacks.copy())

    def _free_unused_memory(self) -> None:
        with suppress(ResourceError), reporting_failures():  # A broken GPU has failed the job.
            self.device.free_unused_memory()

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

    def hold_codes(self, name: Path, codes: Sequence[DeviceCodes]) -> bool:
        words = self._held_array(codes[0].words.shape, np.uint32)
        if words is None:
            self._fall_back("Rows that did not fit the GPU's memory waited in scratch files.")
            return False
        words[:] = codes[0].words
        self.device.wait()  # Another task will read them, on another stream.
        self._parts[name] = [replace(each, words=words) for each in codes]
        return True

    def held_names(self) -> list[Path]:
        return list(self._parts.copy())

    def take_codes(self, name: Path) -> list[DeviceCodes] | None:
        return self._parts.pop(name, None)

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
        return parquet_out.write_parquet(device, own, schema, outputs, metadata, self._compress_all)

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

    def lloyd_pass(self, centers: Array, grid: Array) -> DeviceLloydPass:
        return DeviceLloydPass(self.device, centers, grid)

    def _held_array(
        self, shape: tuple[int, ...], dtype: DTypeLike, extra_bytes: int = 0
    ) -> DeviceArray | None:
        """Where there is no room, the parts of other jobs make way: their clients may be dead."""
        array = self._memory.resident_array(shape, dtype, extra_bytes)
        if array is not None:
            return array
        with _lock:
            for (memory, job), other in _backends.items():
                if memory is self._memory and job != self._job:
                    other._parts.clear()
        return self._memory.resident_array(shape, dtype, extra_bytes)

    def _compress_all(self, compress: Callable[..., Page], *pages: Iterable[Any]) -> list[Page]:
        """Where tasks are too few to keep the cores busy, as for one gzip day, threads help."""
        has_idle_cores = 2 * self._memory.running_tasks <= len(os.sched_getaffinity(0))
        return list((_compressing_threads().map if has_idle_cores else map)(compress, *pages))

    def _fall_back(self, sentence: str) -> None:
        self._fallbacks[sentence] = None
