"""Lists and opens the members of zip and tar files, in time that grows with the archive's size.

A compressed tar can only be read from its start, and opening a zip reads its whole directory. So a
process keeps a few archives open where it left them, and jobs take the members in stored order.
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
from clickmill.storage.files import times_of
from clickmill.storage.remote.urls import Location

MAX_MEMBERS = 100_000
MAX_ZIP_DIRECTORY_BYTES = 240 * MAX_MEMBERS
MAX_TAR_READ_BYTES = 1 << 22
MAX_IDLE_ARCHIVES = 4
"""Dask starts a worker's next few tasks in any order, so one position would often be too far."""


@dataclass(frozen=True)
class Member:
    """A file in an archive."""

    name: str
    size: int
    layers: tuple[str, ...]
    """The archive's, such as ("gzip", "tar")."""
    offset: int = 0
    """In a tar, the unpacked byte from which the member's header is looked for."""


def read_members(path: Location) -> list[Member] | None:
    """Returns None for a file that is no archive. A compressed tar is checked to its end."""
    with path.open("rb") as file:
        if not (layers := _layers(file, path)):
            return None
        file.seek(0)
        *codecs, kind = layers
        with (
            compression.reporting_damage(path, kind),
            compression.inflated(file, codecs, path) as stream,
        ):
            found = _list_zip(stream, path) if kind == "zip" else _list_tar(stream, layers, path)
    # A file that was added again replaces the earlier one, as it does when tar unpacks them.
    members = {member.name.removeprefix("./"): member for member in found}
    if "[Content_Types].xml" in members:
        raise DataError(f"{path} is a spreadsheet or a document.\nGive the click log itself.")
    return sorted(members.values(), key=lambda member: member.offset)


@contextmanager
def open_member(path: Location, member: Member, where: object) -> Iterator[Any]:
    """Opens the member for reading. `where` names it in messages."""
    *codecs, kind = member.layers
    status = path.stat()
    version = str(path), status.st_size, times_of(status)
    with (
        path.open("rb") as file,
        compression.reporting_damage(where, kind),
        compression.reporting_damage(where, codecs[0] if codecs else kind),
    ):
        if member.layers == ("tar",):
            yield _find_in_tar(file, member)
            return
        archive = _take_idle(version, member) or _OpenArchive(version, member.layers)
        with archive.attached_to(file), archive.open(member) as stream:
            yield stream
    with _idle_lock:  # After an error, the archive's state is unknown, and it is not kept.
        _idle.append(archive)
        del _idle[:-MAX_IDLE_ARCHIVES]


class _OpenArchive:
    """A zip's directory, or a tar's decompressor. It holds no file while it is idle."""

    def __init__(self, version: object, layers: Sequence[str]) -> None:
        self.version, self._layers = version, layers
        self._source, self._file_position = _BorrowedFile(), 0
        self._zip: zipfile.ZipFile | None = None
        self._tar: _Forwards | None = None

    @property
    def position(self) -> int:
        return self._tar.tell() if self._tar else 0

    @contextmanager
    def attached_to(self, file: Any) -> Iterator[None]:
        file.seek(self._file_position)
        self._source.file = file
        yield
        self._file_position, self._source.file = file.tell(), None

    def open(self, member: Member) -> Any:
        if self._layers[-1] == "zip":
            self._zip = self._zip or zipfile.ZipFile(self._source)
            try:
                return self._zip.open(member.name)
            except KeyError:
                raise zipfile.BadZipFile("the member is no longer in it") from None
        self._tar = self._tar or _Forwards(compression.open_codec(self._source, self._layers[0]))
        return _find_in_tar(self._tar, member)


_idle: list[_OpenArchive] = []
"""The one that has been idle for longest comes first."""
_idle_lock = threading.Lock()


def _take_idle(version: object, member: Member) -> _OpenArchive | None:
    """Returns the idle archive that is nearest before the member."""
    with _idle_lock:
        usable = [a for a in _idle if a.version == version and a.position <= member.offset]
        if nearest := max(usable, key=lambda archive: archive.position, default=None):
            _idle.remove(nearest)
        return nearest


def _find_in_tar(stream: Any, member: Member) -> Any:
    stream.seek(member.offset)
    tar = tarfile.TarFile(fileobj=stream)
    for entry in tar:
        if entry.name == member.name and entry.isfile():
            return tar.extractfile(entry)
    raise tarfile.TarError("the member is no longer in it")


def _layers(file: Any, where: object) -> tuple[str, ...]:
    """Returns the layers, such as ("gzip", "tar"), or none for a file that is no archive."""
    kind = compression.kind_of(file.read(compression.SIGNATURE_BYTES))
    file.seek(0)
    if kind not in compression.CODECS:
        return (kind,) if kind in ("zip", "tar") else ()
    # If the stream is damaged, reading its rows will say so.
    with suppress(DataError), compression.inflated(file, [kind], where) as stream:
        if compression.kind_of(stream.read(compression.SIGNATURE_BYTES)) == "tar":
            return kind, "tar"
    return ()


def _list_zip(file: Any, where: object) -> list[Member]:
    with zipfile.ZipFile(_ZipDirectoryLimit(file, where)) as archive:
        entries = archive.infolist()
    if len(entries) > MAX_MEMBERS:
        raise _too_many_members(where)
    return [Member(e.filename, e.file_size, ("zip",)) for e in entries if not e.is_dir()]


def _list_tar(stream: Any, layers: tuple[str, ...], where: object) -> list[Member]:
    is_compressed, members = len(layers) > 1, []
    tar = tarfile.TarFile(fileobj=_Forwards(stream) if is_compressed else stream)  # type: ignore[arg-type]
    for count, entry in enumerate(tar, 1):
        if count > MAX_MEMBERS:
            raise _too_many_members(where)
        if entry.islnk() or entry.issym():
            raise DataError(
                f"{entry.name} in {where} is a link, and clickmill reads only files.\n"
                "Unpack the archive with tar, or pack it again with --dereference."
            )
        if entry.isfile():
            members.append(Member(entry.name, entry.size, layers, entry.offset))
    # tarfile takes a damaged header for the end, where there should be nothing but zeros.
    if not is_compressed:
        stream.seek(tar.offset)
    if not (end := stream.read(compression.READ_BYTES)) and not is_compressed:
        raise EOFError
    if end.strip(b"\0"):
        raise tarfile.TarError("a member's header is damaged")
    compression.drain(stream)
    return members


def _too_many_members(where: object) -> DataError:
    return DataError(
        f"{where} has more than {MAX_MEMBERS:,} members, which is the limit for an archive.\n"
        "Unpack it, and name the folder."
    )


class _BorrowedFile(io.RawIOBase):
    """Reads from whichever file it was last given, and never closes it."""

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
    """zipfile reads the directory in one call, and builds all entries before it can be asked."""

    def __init__(self, file: Any, where: object) -> None:
        super().__init__(file)
        self._where = where

    def read(self, size: int = -1) -> bytes:
        if size > MAX_ZIP_DIRECTORY_BYTES:
            raise DataError(
                f"{self._where} has a list of members that takes more than "
                f"{MAX_ZIP_DIRECTORY_BYTES // 10**6} MB, which is the limit for a zip file.\n"
                "Unpack it, and name the folder."
            )
        return bytes(self.file.read(size))


class _Forwards:
    """As much seeking as tarfile needs. Its own stream mode copies every byte several times."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._position = stream, 0

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return False

    def seek(self, position: int) -> None:
        while self._position < position:
            if not self.read(min(compression.READ_BYTES, position - self._position)):
                raise EOFError

    def read(self, size: int) -> bytes:
        if size > MAX_TAR_READ_BYTES:  # tarfile reads a header whole, whatever size it claims.
            raise tarfile.TarError("a member's header is too large")
        data: bytes = self._stream.read(size)
        self._position += len(data)
        return data
