"""Lists and opens the members of zip and tar files, in time proportional to the archive's size.

A compressed tar can only be read from its start, and opening a zip parses its whole directory.
Doing either for each member would take quadratic time. So each process caches a few open archives
at their last positions, and jobs read the members in the order in which they are stored.
"""

import io
import tarfile
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from clickmill.errors import DataError
from clickmill.sources import compression
from clickmill.storage.files import stat_times
from clickmill.storage.remote.urls import Location

MAX_MEMBERS = 100_000
MAX_ZIP_DIRECTORY_BYTES = 240 * MAX_MEMBERS
"""This allows 240 bytes for each member's entry in a zip's central directory."""
MAX_TAR_READ_BYTES = 1 << 22
"""A larger single read from a compressed tar is taken for a damaged header."""
MAX_IDLE_ARCHIVES = 4
"""The number of open archives that a process caches.

Dask starts a worker's next few tasks in any order, so a single cached stream would often be past
the member that is needed.
"""

_OFFICE_DOCUMENT_MEMBER = "[Content_Types].xml"
"""Every .xlsx and .docx file is a zip with this member."""


@dataclass(frozen=True)
class ArchiveMember:
    """A file inside an archive. The field names are stored in the manifest."""

    name: str
    size: int
    """The size in bytes after extraction."""
    layers: tuple[str, ...]
    """The archive's formats, outermost first, such as ("zip",) or ("gzip", "tar")."""
    offset: int = 0
    """The byte offset in the decompressed tar where the search for the member's header starts."""


def read_members(path: Location) -> list[ArchiveMember] | None:
    """Returns the archive's files in stored order, or None if the file is not an archive.

    A compressed tar is read to its end, which verifies its checksum.
    """
    with path.open("rb") as file:
        layers = _detect_layers(file, path)
        if not layers:
            return None
        file.seek(0)
        *codecs, container = layers
        with (
            compression.translate_corruption_errors(path, container),
            compression.open_decompressed(file, codecs, path) as stream,
        ):
            if container == "zip":
                listed = _list_zip(stream, path)
            else:
                listed = _list_tar(stream, layers, path)
    # A file that was added again replaces the earlier one, as it does when tar extracts them.
    members = {member.name.removeprefix("./"): member for member in listed}
    if _OFFICE_DOCUMENT_MEMBER in members:
        raise DataError(f"{path} is a spreadsheet or a document.\nGive the click log itself.")
    return sorted(members.values(), key=lambda member: member.offset)


@contextmanager
def open_member(path: Location, member: ArchiveMember, display_name: object) -> Iterator[Any]:
    """Yields a binary stream of the member's content. Errors refer to it as `display_name`."""
    status = path.stat()
    version = str(path), status.st_size, stat_times(status)
    with (
        path.open("rb") as file,
        compression.translate_corruption_errors(display_name, member.layers[-1]),
        compression.translate_corruption_errors(display_name, member.layers[0]),
    ):
        if member.layers == ("tar",):  # A plain tar can seek, so it needs no cache.
            yield _open_in_tar(file, member)
            return
        archive = _take_idle_archive(version, member) or _OpenArchive(version, member.layers)
        with archive.attached_to(file), archive.open(member) as stream:
            yield stream
    # An error skips this, because it leaves the archive in an unknown state.
    with _idle_lock:
        _idle_archives.append(archive)
        del _idle_archives[:-MAX_IDLE_ARCHIVES]


class _OpenArchive:
    """A zip's parsed directory or a tar's decompressor, which holds no open file while idle."""

    def __init__(self, version: object, layers: Sequence[str]) -> None:
        self.version = version
        """The archive's path, size and times. A changed archive does not match the cached one."""
        self._layers = layers
        self._source = _BorrowedFile()
        self._file_position = 0
        self._zip: zipfile.ZipFile | None = None
        self._tar_stream: _ForwardSeekStream | None = None

    @property
    def position(self) -> int:
        """Returns the offset in the decompressed tar, or 0 for a zip."""
        return self._tar_stream.tell() if self._tar_stream else 0

    @contextmanager
    def attached_to(self, file: Any) -> Iterator[None]:
        """Reads from a newly opened file during the block, resuming at the last position."""
        file.seek(self._file_position)
        self._source.file = file
        yield
        self._file_position = file.tell()
        self._source.file = None

    def open(self, member: ArchiveMember) -> Any:
        """Returns a stream of the member's content. In a tar, it must not be before `position`."""
        if self._layers[-1] == "zip":
            if self._zip is None:
                self._zip = zipfile.ZipFile(self._source)
            try:
                return self._zip.open(member.name)
            except KeyError:
                raise zipfile.BadZipFile("the member is no longer in it") from None
        if self._tar_stream is None:
            decompressed = compression.open_codec(self._source, self._layers[0])
            self._tar_stream = _ForwardSeekStream(decompressed)
        return _open_in_tar(self._tar_stream, member)


_idle_archives: list[_OpenArchive] = []
"""The cached archives that no thread is reading, with the least recently used first."""
_idle_lock = threading.Lock()


def _take_idle_archive(version: object, member: ArchiveMember) -> _OpenArchive | None:
    """Removes and returns the cached archive whose position is closest before the member."""
    with _idle_lock:
        usable = [
            archive
            for archive in _idle_archives
            if archive.version == version and archive.position <= member.offset
        ]
        if not usable:
            return None
        closest = max(usable, key=lambda archive: archive.position)
        _idle_archives.remove(closest)
        return closest


def _open_in_tar(stream: Any, member: ArchiveMember) -> Any:
    stream.seek(member.offset)
    tar = tarfile.TarFile(fileobj=stream)
    for entry in tar:
        if entry.name == member.name and entry.isfile():
            return tar.extractfile(entry)
    raise tarfile.TarError("the member is no longer in it")


def _detect_layers(file: Any, path: Location) -> tuple[str, ...]:
    """Returns the formats, such as ("gzip", "tar"), or () if the file is not an archive."""
    outer_format = compression.detect_format(file.read(compression.SIGNATURE_BYTES))
    file.seek(0)
    if outer_format == "zip" or outer_format == "tar":
        return (outer_format,)
    if outer_format is None or outer_format not in compression.CODECS:
        return ()
    # If the stream is damaged, reading its rows will report that.
    with suppress(DataError), compression.open_decompressed(file, [outer_format], path) as stream:
        if compression.detect_format(stream.read(compression.SIGNATURE_BYTES)) == "tar":
            return outer_format, "tar"
    return ()


def _list_zip(file: Any, path: Location) -> list[ArchiveMember]:
    with zipfile.ZipFile(_ZipDirectoryLimit(file, path)) as archive:
        entries = archive.infolist()
    if len(entries) > MAX_MEMBERS:
        raise _too_many_members_error(path)
    files = [entry for entry in entries if not entry.is_dir()]
    return [ArchiveMember(entry.filename, entry.file_size, ("zip",)) for entry in files]


def _list_tar(stream: Any, layers: tuple[str, ...], path: Location) -> list[ArchiveMember]:
    is_compressed = len(layers) > 1
    seekable: Any = _ForwardSeekStream(stream) if is_compressed else stream
    tar = tarfile.TarFile(fileobj=seekable)
    members = []
    for count, entry in enumerate(tar, 1):
        if count > MAX_MEMBERS:
            raise _too_many_members_error(path)
        if entry.islnk() or entry.issym():
            raise DataError(
                f"{entry.name} in {path} is a link, and clickmill reads only regular files.\n"
                "Extract the archive with tar, or create it again with --dereference."
            )
        if entry.isfile():
            members.append(ArchiveMember(entry.name, entry.size, layers, entry.offset))
    # tarfile mistakes a damaged header for the end of the archive. A real end has only zeros.
    if not is_compressed:
        stream.seek(tar.offset)
    trailer = stream.read(compression.READ_BYTES)
    if not trailer and not is_compressed:
        raise EOFError
    if trailer.strip(b"\0"):
        raise tarfile.TarError("a member's header is damaged")
    compression.drain(stream)
    return members


def _too_many_members_error(path: Location) -> DataError:
    return DataError(
        f"{path} has more than {MAX_MEMBERS:,} members, which is the limit for an archive.\n"
        "Extract it, and use the folder as the input."
    )


class _BorrowedFile(io.RawIOBase):
    """A stream that reads from `file`, which can be swapped and is never closed by it."""

    def __init__(self, file: Any = None) -> None:
        self.file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self.file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        return int(self.file.readinto(buffer))


class _ZipDirectoryLimit(_BorrowedFile):
    """A stream that refuses to read an oversized zip directory.

    zipfile reads the directory in one call, and builds all its entries before they can be counted.
    The size of that read is therefore the only early warning.
    """

    def __init__(self, file: Any, path: Location) -> None:
        super().__init__(file)
        self._path = path

    def read(self, size: int = -1) -> bytes:
        if size > MAX_ZIP_DIRECTORY_BYTES:
            raise DataError(
                f"{self._path} has a list of members that takes more than "
                f"{MAX_ZIP_DIRECTORY_BYTES // 10**6} MB, which is the limit for a zip file.\n"
                "Extract it, and use the folder as the input."
            )
        return bytes(self.file.read(size))


class _ForwardSeekStream:
    """A wrapper that seeks forward in a stream by reading, which is all that tarfile needs.

    tarfile has a stream mode of its own, but that copies every byte several times.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return False

    def seek(self, position: int) -> None:
        while self._position < position:
            if not self.read(min(compression.READ_BYTES, position - self._position)):
                raise EOFError

    def read(self, size: int) -> bytes:
        if size > MAX_TAR_READ_BYTES:  # tarfile reads a whole header, whatever size it claims.
            raise tarfile.TarError("a member's header is too large")
        data: bytes = self._stream.read(size)
        self._position += len(data)
        return data
