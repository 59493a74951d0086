"""Opens Parquet files, and reads their footers in bounded memory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends.parquet_chunks import PARQUET_MAGIC
from clickmill.errors import DataError
from clickmill.storage.files import stat_times
from clickmill.storage.remote.urls import Location

READ_BUFFER_BYTES = 1 << 18
"""The size of pyarrow's read buffer. Without one, it loads whole column chunks of any size."""
MAX_COLUMNS = 10_000
MAX_FOOTER_BYTES = 64_000_000
"""This admits about 15,000 row groups of 40 columns. In memory, a footer is ten times as large."""
MAX_FOOTER_LIST = 100_000
"""The longest list of columns or row groups that pyarrow may build from a footer."""
TAIL_BYTES = 8
"""A file ends in the size of its footer and the magic number, which take four bytes each."""


@contextmanager
def open_parquet(path: Location, **options: object) -> Iterator[pq.ParquetFile]:
    """Opens a local or remote file, and passes the options on to `pq.ParquetFile`.

    While the file is open, pyarrow's errors about damage are turned into a DataError.
    """
    try:
        with ExitStack() as stack:
            is_local = isinstance(path, Path)
            # A remote file is read in few large requests, rather than many small ones.
            options.setdefault("pre_buffer", not is_local)
            # pyarrow would encode a str path as UTF-8, whatever the file system's encoding is.
            file = pa.OSFile(os.fsencode(str(path))) if is_local else path.open("rb")
            yield stack.enter_context(
                pq.ParquetFile(
                    stack.enter_context(file),
                    buffer_size=READ_BUFFER_BYTES,
                    page_checksum_verification=True,
                    **options,
                )
            )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # It is not damage.
            raise
        reason = str(error).strip().splitlines()[0]
        if "Exceeded size limit" in reason:
            raise DataError(
                f"{path} is damaged, or far past the limits of {MAX_COLUMNS:,} columns and "
                f"{MAX_FOOTER_BYTES // 10**6} MB for a footer.\nGet the file again, or write it "
                "with fewer columns and row groups."
            ) from None
        raise DataError(
            f"{path} is damaged or cut short, and cannot be read as Parquet ({reason}).\n"
            "Get the file again."
        ) from None


def read_footer(path: Location) -> pq.FileMetaData:
    """Returns a raw file's footer. A process parses it once for all tasks that read the file."""
    status = path.stat()
    return _cached_footer(path, status.st_size, stat_times(status))


@lru_cache(maxsize=1)
def _cached_footer(path: Location, size: int, times: tuple[int, int]) -> pq.FileMetaData:
    """Reads the footer. `size` and `times` make the cache notice that the file has changed."""
    if size > MAX_FOOTER_BYTES:
        _check_footer_size(path, size)
    with open_parquet(path, thrift_container_size_limit=MAX_FOOTER_LIST) as file:
        footer = file.metadata
    if footer.num_columns > MAX_COLUMNS:
        raise DataError(
            f"{path} has {footer.num_columns:,} columns, and the limit is {MAX_COLUMNS:,}.\n"
            "Write it again with only the columns of the click log."
        )
    return footer


def _check_footer_size(path: Location, size: int) -> None:
    with path.open("rb") as file:
        file.seek(size - TAIL_BYTES)
        tail = file.read(TAIL_BYTES)
    footer_bytes = int.from_bytes(tail.removesuffix(PARQUET_MAGIC), "little")
    if tail.endswith(PARQUET_MAGIC) and footer_bytes > MAX_FOOTER_BYTES:
        raise DataError(
            f"{path} has a footer of more than {MAX_FOOTER_BYTES // 10**6} MB, which is the limit."
            "\nWrite it again with larger row groups, or as several files."
        )
