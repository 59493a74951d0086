"""URLs that behave enough like paths to be a day's files.

As text, a URL never shows its password or query, so neither reaches a log or a manifest.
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
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from clickmill.errors import ClickmillError, UsageError
from clickmill.storage.remote.retries import Retries, TransientError

UNKNOWN_SIZE = -1

_URL = re.compile(r"([a-z][a-z0-9+]*)://", re.IGNORECASE)
_CREDENTIALS = re.compile(r"(?<=://)[^/:]*:(?!\d+/)[^?#]*@|^(https?://)[^/:]*@", re.IGNORECASE)
_QUERY = re.compile(r"^(https?://[^?#]*).*", re.IGNORECASE | re.DOTALL)


class Status(NamedTuple):
    """Under `os.stat`'s names. Both times stand for the server's tag of this version."""

    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int
    is_folder: bool = False
    serves_ranges: bool = True

    @classmethod
    def tagged(cls, size: int, tag: object, **facts: bool) -> "Status":
        """Without a tag, the file looks touched each time, so its content is what counts."""
        version = zlib.crc32(str(tag).encode())
        return cls(size, version, version if tag else time.time_ns(), **facts)


def without_secrets(address: str) -> str:
    return _QUERY.sub(r"\1", _CREDENTIALS.sub(lambda match: match[1] or "", address, count=1))


def place_at(name: str, root: Path | None = None) -> "Location":
    """A URL, or an absolute path. A relative path starts at `root`, or else the current folder."""
    match = _URL.match(name)
    if re.match(r"[a-z0-9]+::.*://", name):
        raise UsageError("clickmill takes no chained URLs.\nGive the part after the last ::.")
    if not match:
        return root / name if root else Path(os.path.abspath(os.path.expanduser(name)))
    if match[1].lower() == "file":
        return Path(os.path.abspath(unquote(name[match.end() :].removeprefix("localhost/"))))
    try:
        urlsplit(name).port  # noqa: B018
    except ValueError:
        raise UsageError(
            f"{without_secrets(name)} is no valid URL.\n"
            "Check its host and port, and write a / in a password as %2F."
        ) from None
    if match[1].lower() in ("http", "https"):
        from clickmill.storage.remote.http import HttpUrl

        return HttpUrl(name)
    from clickmill.storage.remote.stores import StoreUrl

    return StoreUrl(name.rstrip("/"))


@dataclass(frozen=True, order=True, repr=False)
class Url(ABC):
    address: str
    listed: Status | None = field(default=None, compare=False)
    """What a listing of its folder said, which spares a request."""

    @abstractmethod
    def chunks(self, start: int) -> Generator[bytes, None, None]:
        """One attempt to read from `start` to the end."""

    @abstractmethod
    def ask_status(self) -> Status:
        """One attempt. A file that is not there raises a ClickmillError too."""

    def iterdir(self) -> list[Self]:
        return []

    def matches(self) -> list[Self]:
        """What it names, taken as a glob."""
        return []

    def __str__(self) -> str:
        return without_secrets(self.address)

    __repr__ = __str__

    def __truediv__(self, name: str) -> Self:
        return self._with_path(f"{self._path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self._with_path(self._path.rpartition("/")[0])

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def resolve(self) -> Self:
        return self

    def refreshed(self) -> Self:
        return replace(self, listed=None)

    def stat(self) -> Status:
        if isinstance(self._status, ClickmillError):
            raise self._status
        return self._status

    def is_file(self) -> bool:
        return isinstance(self._status, Status) and not self._status.is_folder

    def is_dir(self) -> bool:
        return isinstance(self._status, Status) and self._status.is_folder

    @property
    def serves_ranges(self) -> bool:
        return self.stat().serves_ranges

    def open(self, mode: str = "rb", buffering: int = -1) -> io.BufferedReader:
        return io.BufferedReader(RemoteFile(self))

    def scrubbed(self, error: BaseException) -> str:
        """A library's words for a failure, which may quote the address."""
        text = re.sub(r"\w+://\S+", lambda match: without_secrets(match[0]), str(error))
        parts = urlsplit(self.address)
        for secret in filter(None, (parts.password, parts.query)):
            text = text.replace(secret, "...")
        return text.strip().partition("\n")[0] or type(error).__name__

    @cached_property
    def _status(self) -> Status | ClickmillError:
        try:
            return self.listed or Retries(self).ask(self.ask_status)
        except ClickmillError as error:
            return error

    @property
    def _path(self) -> str:
        return _QUERY.sub(r"\1", self.address)

    def _with_path(self, path: str) -> Self:
        return replace(self, address=path + self.address[len(self._path) :], listed=None)


Location = Path | Url


class RemoteFile(io.RawIOBase):
    """Streams from wherever it is positioned, and goes on from there after a failure."""

    _chunks: Generator[bytes, None, None] | None = None

    def __init__(self, url: Url) -> None:
        self._url, self._retries = url, Retries(url)
        self._size = sys.maxsize if url.stat().st_size == UNKNOWN_SIZE else url.stat().st_size
        self._position, self._unread = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = max(0, offset + (0, self._position, self._size)[whence])
        if position != self._position:
            self._hang_up()
            self._position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while not self._unread and self._position < self._size:
            try:
                self._chunks = self._chunks or self._url.chunks(self._position)
                chunk = next(self._chunks, None)
                if chunk is None and self._size == sys.maxsize:
                    return 0
                if chunk is None:
                    raise TransientError(f"it ended at byte {self._position:,} of {self._size:,}")
                self._unread = memoryview(chunk)[: self._size - self._position]
            except TransientError as error:
                self._hang_up()
                self._retries.pause(error)
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        self._position += count
        self._retries.reset()
        return count

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _hang_up(self) -> None:
        if self._chunks:
            self._chunks.close()
        self._chunks, self._unread = None, memoryview(b"")
