"""Defines `Url`, the base class that gives a remote file the interface of a `pathlib.Path`.

A URL never prints its password or its HTTP query, so neither can reach a log or a manifest.
"""

import io
import os
import re
import sys
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from clickmill.errors import ClickmillError
from clickmill.storage.cached_io import cached_io
from clickmill.storage.remote.retries import Retries, TransientError

UNKNOWN_SIZE = -1
"""The size of a file whose server does not report one."""

_CREDENTIALS = re.compile(r"(?<=://)[^/:]*:(?!\d+/)[^?#]*@|^(https?://)[^/:]*@", re.IGNORECASE)
"""Matches "user:password@" in any URL, or "token@" in an HTTP URL, whose scheme is then group 1."""
_HTTP_WITH_QUERY = re.compile(r"^(https?://[^?#]*).*", re.IGNORECASE | re.DOTALL)
"""Matches a whole HTTP URL. Group 1 is what comes before its query or fragment."""


class UrlStatus(NamedTuple):
    """The metadata of a remote file, under the names that `os.stat` uses.

    The two times are not real times. They are a hash of the server's version tag, such as an ETag,
    so they change when the file does.
    """

    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int
    is_folder: bool = False
    serves_ranges: bool = True
    """Whether the server can start reading at any byte offset."""

    @classmethod
    def from_tag(
        cls, size: int, tag: object, *, is_folder: bool = False, serves_ranges: bool = True
    ) -> "UrlStatus":
        """Returns the status of a file with this version tag.

        Without a tag, the ctime differs each time, so the file is compared by its content.
        """
        version = zlib.crc32(str(tag).encode())
        change_time = version if tag else time.time_ns()
        return cls(size, version, change_time, is_folder, serves_ranges)


def without_secrets(address: str) -> str:
    """Returns the address without its credentials, and for HTTP also without its query."""
    return _without_query(_CREDENTIALS.sub(lambda match: match[1] or "", address, count=1))


def _without_query(address: str) -> str:
    return _HTTP_WITH_QUERY.sub(r"\1", address)


@dataclass(frozen=True, order=True, repr=False)
class Url(ABC):
    """A remote file or folder that can be used like a read-only `pathlib.Path`.

    A subclass implements `iter_chunks` and `fetch_status`. This class adds retries and caching.
    """

    address: str
    """The full address, which may contain secrets. Use `str(url)` in messages."""
    listed_status: UrlStatus | None = field(default=None, compare=False)
    """The status from a listing of the parent folder, if known. It saves a request."""

    @abstractmethod
    def iter_chunks(self, start: int) -> Generator[bytes, None, None]:
        """Makes one attempt to read from byte `start` to the end of the file.

        It raises a TransientError if another attempt might succeed.
        """

    @abstractmethod
    def fetch_status(self) -> UrlStatus:
        """Makes one attempt to get the status. A missing file raises a ClickmillError."""

    def iterdir(self) -> list[Self]:
        """Returns the entries of this folder, or nothing if the protocol cannot list folders."""
        return []

    def expand_glob(self) -> list[Self]:
        """Returns the URLs that match this one as a glob pattern, if the protocol can list them."""
        return []

    def __str__(self) -> str:
        return without_secrets(self.address)

    __repr__ = __str__

    def __truediv__(self, name: str) -> Self:
        return self._with_path(f"{self._path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        """Returns the last component of the URL's path."""
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """Returns the URL of the enclosing folder, with the same credentials and query."""
        return self._with_path(self._path.rpartition("/")[0])

    def with_name(self, name: str) -> Self:
        """Returns the URL of another file in the same folder."""
        return self.parent / name

    def resolve(self) -> Self:
        """Returns the URL unchanged, because it has no symbolic links to follow."""
        return self

    def refreshed(self) -> Self:
        """Returns a copy without the cached status, so that `stat` asks the server again."""
        return replace(self, listed_status=None)

    def stat(self) -> UrlStatus:
        """Returns the file's status, or raises the error that prevented it. Both are cached."""
        if isinstance(self._status, ClickmillError):
            raise self._status
        return self._status

    def is_file(self) -> bool:
        """Returns whether the URL can be reached and is a file."""
        return isinstance(self._status, UrlStatus) and not self._status.is_folder

    def is_dir(self) -> bool:
        """Returns whether the URL can be reached and is a folder."""
        return isinstance(self._status, UrlStatus) and self._status.is_folder

    @property
    def serves_ranges(self) -> bool:
        """Returns whether the server can start reading at any byte offset."""
        return self.stat().serves_ranges

    def open(self, mode: str = "rb", buffering: int = -1) -> io.BufferedReader:
        """Opens the file for binary reading. The arguments only mirror `Path.open`."""
        return io.BufferedReader(RemoteFile(self))

    def redact_error(self, error: BaseException) -> str:
        """Returns the first line of a library's error message, without any secrets it quotes."""
        text = re.sub(r"\w+://\S+", lambda match: without_secrets(match[0]), str(error))
        components = urlsplit(self.address)
        for secret in components.password, components.query:
            if secret:
                text = text.replace(secret, "...")
        first_line = text.strip().partition("\n")[0]
        return first_line or type(error).__name__

    @cached_io
    def _status(self) -> UrlStatus | ClickmillError:
        try:
            return self.listed_status or Retries(self).call(self.fetch_status)
        except ClickmillError as error:
            return error

    @property
    def _path(self) -> str:
        return _without_query(self.address)

    def _with_path(self, path: str) -> Self:
        query = self.address[len(self._path) :]
        return replace(self, address=path + query, listed_status=None)


class RemoteFile(io.RawIOBase):
    """A seekable stream over a URL that reconnects at its current position after a failure."""

    _chunks: Generator[bytes, None, None] | None = None
    """The open connection. It has a default because `close` runs even if `__init__` fails."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._retries = Retries(url)
        self._is_size_known = url.stat().st_size != UNKNOWN_SIZE
        self._size = url.stat().st_size if self._is_size_known else sys.maxsize
        self._position = 0
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = max(0, origins[whence] + offset)
        if position != self._position:
            self._disconnect()
            self._position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while not self._unread and self._position < self._size:
            try:
                if self._chunks is None:
                    self._chunks = self._url.iter_chunks(self._position)
                chunk = next(self._chunks, None)
                if chunk is None:
                    if not self._is_size_known:
                        return 0
                    raise TransientError(f"it ended at byte {self._position:,} of {self._size:,}")
                self._unread = memoryview(chunk)[: self._size - self._position]
            except TransientError as error:
                self._disconnect()
                self._retries.back_off(error)
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        self._position += count
        self._retries.reset()
        return count

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks = None
        self._unread = memoryview(b"")
