"""Lists the readers, and selects the one for a file."""

from clickmill.schema import Schema
from clickmill.sources.file_format import FileProbe
from clickmill.sources.readers.base import Reader
from clickmill.sources.readers.parquet import ParquetReader
from clickmill.sources.readers.text import TextReader

READERS: list[Reader] = [
    ParquetReader(),
    TextReader(),
]
"""The readers in the order in which they are asked. Text accepts any file, so it must be last."""


def select_reader(probe: FileProbe, schema: Schema) -> Reader:
    """Returns the reader of users' logs, or else the first one that recognizes the file."""
    if schema.log:
        # Importing pyarrow's kernels takes a while, and Criteo's logs do not need them.
        from clickmill.sources.readers.logs import LogReader

        return LogReader()
    return next(reader for reader in READERS if reader.recognizes(probe.first_bytes))
