"""Files in S3, or in any other store that fsspec has a driver for."""

import glob
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from clickmill.errors import DataError, ResourceError
from clickmill.storage.remote.retries import TransientError
from clickmill.storage.remote.urls import Status, Url

FIRST_CHUNK_BYTES, LARGEST_CHUNK_BYTES = 1 << 16, 1 << 24
"""Each chunk is a request, so they grow while reading goes straight on."""

_VERSION_TAGS = "ETag", "etag", "md5Hash", "sha256", "blob_id", "mtime", "last_modified", "modify"


@dataclass(frozen=True, order=True, repr=False)
class StoreUrl(Url):
    def ask_status(self) -> Status:
        with self._store() as (store, path):
            return _status(store.info(path))

    def chunks(self, start: int) -> Generator[bytes, None, None]:
        size, length = self.stat().st_size, FIRST_CHUNK_BYTES
        with self._store(retry=True) as (store, path):
            while start < size and (
                chunk := store.cat_file(path, start=start, end=min(size, start + length))
            ):
                yield chunk
                start, length = start + len(chunk), min(4 * length, LARGEST_CHUNK_BYTES)

    def iterdir(self) -> list[Self]:
        with self._store() as (store, path):
            return self._found(path, store.ls(path, detail=True))

    def matches(self) -> list[Self]:
        if not glob.has_magic(self.address):
            return []
        with self._store() as (store, path):
            return self._found(path, list(store.glob(path, detail=True).values()))

    def _found(self, path: str, entries: list[dict[str, Any]]) -> list[Self]:
        top = self.address.removesuffix(path)
        return [
            type(self)(top + name, _status(entry))
            for entry in entries
            if (name := entry["name"].rstrip("/")) != path  # S3 consoles make such a marker.
        ]

    @contextmanager
    def _store(self, *, retry: bool = False) -> Iterator[tuple[Any, str]]:
        from fsspec.core import url_to_fs

        try:
            yield url_to_fs(self.address, use_listings_cache=False)
        except ImportError as error:
            is_s3 = self.address.startswith("s3")
            remedy = 'Install clickmill with its extra: pip install ".[s3]"' if is_s3 else error
            raise ResourceError(f"{self} needs a driver that is not installed.\n{remedy}") from None
        except FileNotFoundError:
            raise DataError(f"{self} does not exist.\nCheck the address.") from None
        except Exception as error:  # Each driver has errors of its own.
            if retry and not isinstance(error, PermissionError):
                raise TransientError(self.scrubbed(error)) from None
            raise DataError(
                f"{self} cannot be read ({self.scrubbed(error)}).\nCheck the address, and the "
                "credentials and endpoint in the environment, of the workers too."
            ) from None


def _status(entry: dict[str, Any]) -> Status:
    tag = next((entry[name] for name in _VERSION_TAGS if entry.get(name)), None)
    return Status.tagged(entry.get("size") or 0, tag, is_folder=entry["type"] == "directory")
