"""Reads files from S3, or from any other store that fsspec has a driver for."""

import glob
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from clickmill.errors import DataError, ResourceError
from clickmill.storage.remote.base import Url, UrlStatus
from clickmill.storage.remote.retries import TransientError

# Each chunk costs one request, so chunks grow for as long as the file is read sequentially.
FIRST_CHUNK_BYTES = 1 << 16
MAX_CHUNK_BYTES = 1 << 24
CHUNK_GROWTH_FACTOR = 4

_VERSION_TAGS = "ETag", "etag", "md5Hash", "sha256", "blob_id", "mtime", "last_modified", "modify"
"""The keys under which fsspec's drivers report a file's version, in order of preference."""


@dataclass(frozen=True, order=True, repr=False)
class StoreUrl(Url):
    """A file or folder that is read through fsspec."""

    def fetch_status(self) -> UrlStatus:
        with self._filesystem() as (filesystem, path):
            return _status_from_info(filesystem.info(path))

    def iter_chunks(self, start: int) -> Generator[bytes, None, None]:
        size = self.stat().st_size
        chunk_bytes = FIRST_CHUNK_BYTES
        with self._filesystem(retry=True) as (filesystem, path):
            while start < size:
                chunk = filesystem.cat_file(path, start=start, end=min(size, start + chunk_bytes))
                if not chunk:
                    return
                yield chunk
                start += len(chunk)
                chunk_bytes = min(CHUNK_GROWTH_FACTOR * chunk_bytes, MAX_CHUNK_BYTES)

    def iterdir(self) -> list[Self]:
        with self._filesystem() as (filesystem, path):
            return self._listed_urls(path, filesystem.ls(path, detail=True))

    def expand_glob(self) -> list[Self]:
        if not glob.has_magic(self.address):
            return []
        with self._filesystem() as (filesystem, path):
            return self._listed_urls(path, list(filesystem.glob(path, detail=True).values()))

    def _listed_urls(self, path: str, entries: list[dict[str, Any]]) -> list[Self]:
        """Turns the entries that fsspec has listed for `path` into URLs with their statuses."""
        prefix = self.address.removesuffix(path)
        urls = []
        for entry in entries:
            name = entry["name"].rstrip("/")
            if name != path:  # S3 consoles create an empty object with the folder's own name.
                urls.append(type(self)(prefix + name, _status_from_info(entry)))
        return urls

    @contextmanager
    def _filesystem(self, *, retry: bool = False) -> Iterator[tuple[Any, str]]:
        """Yields the fsspec filesystem and this URL's path in it, and translates their errors.

        With `retry`, an error is transient unless it is about a missing file or permissions.
        """
        from fsspec.core import url_to_fs

        try:
            yield url_to_fs(self.address, use_listings_cache=False)
        except ImportError as error:
            is_s3 = self.address.startswith("s3")
            remedy = 'Install clickmill with its extra: pip install ".[s3]"' if is_s3 else error
            raise ResourceError(f"{self} needs a driver that is not installed.\n{remedy}") from None
        except FileNotFoundError:
            raise DataError(f"{self} does not exist.\nCheck the address.") from None
        except Exception as error:  # Each driver has its own exception classes.
            if retry and not isinstance(error, PermissionError):
                raise TransientError(self.redact_error(error)) from None
            raise DataError(
                f"{self} cannot be read ({self.redact_error(error)}).\nCheck the address. Also "
                "check the credentials and the endpoint in the environment, on the workers too."
            ) from None


def _status_from_info(info: dict[str, Any]) -> UrlStatus:
    tag = next((info[key] for key in _VERSION_TAGS if info.get(key)), None)
    return UrlStatus.from_tag(info.get("size") or 0, tag, is_folder=info["type"] == "directory")
