"""Reads one input split with its reader, and does what is the same for every file format."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from zlib import crc32

from clickmill.backends import host
from clickmill.backends.steps import Backend, Position
from clickmill.errors import DataError
from clickmill.sources.parquet.partition_columns import fill_constants
from clickmill.sources.problems import Rejection
from clickmill.sources.readers.base import InputSplit, Items, ReadState
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, concat_fingerprints, stat_times

Item = TypeVar("Item")


@dataclass(frozen=True)
class ReadSettings:
    """The options that decide which rows are read.

    The field names are stored in the manifest, and go into cache keys.
    """

    bad_rows: str = "stop"
    """What happens at a bad row: "stop" raises a DataError, and "skip" leaves the row out."""
    pad_short_rows: bool = False
    """Whether a line with too few fields is completed with missing cells."""


class SplitReader:
    """One pass over an input split."""

    def __init__(
        self,
        split: InputSplit,
        settings: ReadSettings,
        *,
        backend: Backend | None = None,
        start: Position | None = None,
        spare_core: bool = False,
        only_for_counting: bool = False,
    ) -> None:
        """Sets up the pass, without opening the file yet.

        The blocks belong to `backend`, which is the CPU's by default. To resume an earlier pass,
        give the position that it had after a block as `start`. With `spare_core`, the reader may
        use a second thread. With `only_for_counting`, it may yield rows that are not in a block,
        and that only the backend's `count` accepts.
        """
        self._split = split
        self._state = ReadState(
            backend=backend or host(),
            position=start or Position(),
            skip_bad_rows=settings.bad_rows == "skip",
            pad_short_rows=settings.pad_short_rows,
            spare_core=spare_core,
            # The values of partition folders are filled into a block.
            only_for_counting=only_for_counting and not split.info.constants,
        )

    @property
    def position(self) -> Position:
        """Returns how far the split has been read. The object changes as reading goes on."""
        return self._state.position

    @property
    def fraction_done(self) -> float:
        """Returns an estimate of the fraction of the split that has been read."""
        return min(1, self.position.lines / max(1, self._split.expected_rows))

    @property
    def stored(self) -> FileFingerprint:
        """Returns the fingerprint of the split's stored bytes, once `read` has finished."""
        assert self._state.stored is not None, "the reader has not set the stored fingerprint"
        return self._state.stored

    @property
    def content(self) -> FileFingerprint:
        """Returns the fingerprint that identifies the split's rows, once `read` has finished."""
        content = self._state.content
        assert content is not None, "the reader has not set the content fingerprint"
        constants = self._split.info.constants
        if not constants or self._split.start > 0:
            return content
        # The same bytes in another partition folder are different rows.
        encoded = documents.encode(constants)
        return concat_fingerprints(FileFingerprint(len(encoded), crc32(encoded)), content)

    def read(self) -> Items:
        """Yields the blocks and the rejected rows. A block is valid until the next item is taken.

        At the end, it raises a DataError if the file has changed since it was split.
        """
        split = self._split
        with closing(split.reader.read(split, self._state)) as items:
            for item in items:
                if isinstance(item, Rejection):
                    yield item
                else:
                    yield fill_constants(item, split.info.constants)
        self._check_file_is_unchanged()

    def read_with(
        self, read: Callable[[InputSplit, ReadState], Generator[Item, None, None]]
    ) -> Generator[Item, None, None]:
        """Yields what another function makes of the split, and checks the file as `read` does."""
        with closing(read(self._split, self._state)) as items:
            yield from items
        self._check_file_is_unchanged()

    def _check_file_is_unchanged(self) -> None:
        split = self._split
        path = split.file.path
        status = path.stat() if isinstance(path, Path) else path.refreshed().stat()
        mtime, _ = stat_times(status)
        if status.st_size != split.file_size or mtime != split.file_times[0]:
            raise DataError(
                f"{path} changed while it was being read.\n"
                "Wait until it is complete, then run the command again."
            )
