"""This module chooses the folder for the benchmark's files, in memory if there is room."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.gpu.options import Options
from benchmarks.processes import CHECKOUT

FILE_BYTES_PER_ROW = 800
"""This covers the three input formats, the contenders' outputs and one job's scratch files."""
WORKING_BYTES_PER_ROW = 400
"""If the files are in memory, this much must remain free for the contenders' processes."""


def is_in_memory(folder: Path) -> bool:
    """Returns whether the folder is on a tmpfs file system."""
    folder = folder.resolve()
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    return next((kinds[each] for each in (folder, *folder.parents) if each in kinds), "") == "tmpfs"


@contextmanager
def data_folder(options: Options) -> Iterator[Path]:
    """Yields the --data folder, or else a temporary folder that is removed afterwards."""
    if options.data:
        options.data.mkdir(parents=True, exist_ok=True)
        yield options.data
        return
    folder = Path(tempfile.mkdtemp(prefix="clickmill-bench-", dir=_parent_for(options.rows)))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _parent_for(rows: int) -> Path:
    """Returns a tmpfs folder with room for this many rows, or else bench-data/ in the checkout."""
    if psutil.virtual_memory().available >= rows * (FILE_BYTES_PER_ROW + WORKING_BYTES_PER_ROW):
        for folder in Path("/dev/shm"), Path(tempfile.gettempdir()):
            is_usable = folder.is_dir() and is_in_memory(folder)
            if is_usable and shutil.disk_usage(folder).free >= rows * FILE_BYTES_PER_ROW:
                return folder
    on_disk = CHECKOUT / "bench-data"
    on_disk.mkdir(exist_ok=True)
    return on_disk
