"""Lists the readers, and selects the one for a file."""

from clickmill.sources.file_format import FileProbe
from clickmill.sources.readers.base import Reader
from clickmill.sources.readers.parquet import ParquetReader
from clickmill.sources.readers.text import TextReader

READERS: list[Reader] = [
    ParquetReader(),
    TextReader(),
]
"""The readers in the order in which they are asked. Text accepts any file, so it must be last."""


def select_reader(probe: FileProbe) -> Reader:
    """Returns the first reader that recognizes the file."""
    return next(reader for reader in READERS if reader.recognizes(probe.first_bytes))
