"""Reads files from a web server.

The server may drop connections, ignore the Range header, or answer with a web page instead of data.
"""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from urllib.parse import unquote

import httpx2

from clickmill import __version__
from clickmill.errors import DataError
from clickmill.storage.remote.base import UNKNOWN_SIZE, Url, UrlStatus
from clickmill.storage.remote.retries import TransientError

TIMEOUT_SECONDS = 30
DEFAULT_RATE_LIMIT_SECONDS = 5
"""The time to wait after a 429 response that does not say how long to wait."""

_REMEDY = (
    "Check the address, name a mirror with `download --source`, or put the files in crit_orig/."
)


class _RangeRefusedError(TransientError):
    """The server answered 416, Range Not Satisfiable."""


@cache
def _shared_client() -> httpx2.Client:
    return httpx2.Client(headers={"User-Agent": f"clickmill/{__version__}"})


@dataclass(frozen=True, order=True, repr=False)
class HttpUrl(Url):
    """A file that is read over HTTP or HTTPS."""

    @property
    def name(self) -> str:
        return unquote(super().name)

    def fetch_status(self) -> UrlStatus:
        # GET is the fallback, because a signed URL may be valid only for GET, and some servers do
        # not support HEAD.
        with suppress(DataError, TransientError), self.request("HEAD") as response:
            status = _status_from_headers(response.headers)
            if status.st_size > 0:
                return status
        with self.request("GET") as response:
            return _status_from_headers(response.headers)

    def iter_chunks(self, start: int) -> Generator[bytes, None, None]:
        # If the size is unknown, `start` may be past the end, so no range is requested.
        if start and self.stat().st_size != UNKNOWN_SIZE:
            with suppress(_RangeRefusedError):
                yield from self._stream_from(start, {"Range": f"bytes={start}-"})
                return
        yield from self._stream_from(start, {})

    def client(self) -> httpx2.Client:
        """Returns the client that sends this URL's requests. Subclasses may override it."""
        return _shared_client()

    def headers(self) -> dict[str, str]:
        """Returns the headers to add to each request. Subclasses may override it."""
        return {}

    @contextmanager
    def request(
        self, method: str, extra_headers: dict[str, str] | None = None
    ) -> Iterator[httpx2.Response]:
        """Sends one request, and yields its streaming response if it was successful.

        Following redirects is safe, because httpx2 drops Authorization when one leaves the host.
        """
        headers = {**self.headers(), **(extra_headers or {}), "Accept-Encoding": "identity"}
        try:
            with self.client().stream(
                method,
                self.address,
                headers=headers,
                follow_redirects=True,
                timeout=TIMEOUT_SECONDS,
            ) as response:
                self.check_response(response)
                yield response
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.TooManyRedirects) as error:
            reason = self.redact_error(error)
            raise DataError(f"{self} cannot be read ({reason}).\n{_REMEDY}") from None
        except httpx2.RequestError as error:
            raise TransientError(self.redact_error(error)) from None

    def check_response(self, response: httpx2.Response) -> None:
        """Raises for a response without data: a TransientError if a retry may help."""
        code = response.status_code
        status_line = f"{code} {httpx2.codes.get_reason_phrase(code)}"
        retry_after = response.headers.get("Retry-After", "")
        if code == HTTPStatus.TOO_MANY_REQUESTS:
            # In a RateLimit header, "t" is the number of seconds until the quota is reset.
            if reset := re.search(r"\bt=(\d+)", response.headers.get("RateLimit", "")):
                retry_after = reset[1]
            seconds = int(retry_after) if retry_after.isdigit() else DEFAULT_RATE_LIMIT_SECONDS
            raise TransientError(status_line, seconds)
        if code == HTTPStatus.SERVICE_UNAVAILABLE and retry_after.isdigit():
            raise TransientError(status_line, int(retry_after))
        if code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise _RangeRefusedError(status_line)
        if code == HTTPStatus.REQUEST_TIMEOUT:
            raise TransientError(status_line)
        if code >= HTTPStatus.INTERNAL_SERVER_ERROR and code != HTTPStatus.NOT_IMPLEMENTED:
            raise TransientError(status_line)
        if code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise DataError(
                f"{self} answered {status_line}.\n"
                f"It may need a token, or yours may have expired. {_REMEDY}"
            )
        if not response.is_success:
            raise DataError(f"{self} answered {status_line}.\n{_REMEDY}")
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise DataError(f"{self} answered with a web page, not with data.\n{_REMEDY}")

    def _stream_from(self, start: int, headers: dict[str, str]) -> Iterator[bytes]:
        """Yields the bytes from `start` on, and discards any earlier ones that the server sends."""
        with self.request("GET", headers) as response:
            sent_range = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            first_byte = 0  # A server that ignores Range sends the whole file.
            if sent_range and response.status_code == HTTPStatus.PARTIAL_CONTENT:
                first_byte = int(sent_range[1])
            bytes_to_skip = start - first_byte
            if bytes_to_skip < 0:
                raise TransientError("the server sent a different range from the one requested")
            for chunk in response.iter_raw():
                if bytes_to_skip < len(chunk):
                    yield chunk[bytes_to_skip:]
                bytes_to_skip = max(0, bytes_to_skip - len(chunk))


def _status_from_headers(headers: httpx2.Headers) -> UrlStatus:
    length = headers.get("Content-Length", "")
    return UrlStatus.from_tag(
        int(length) if length.isdigit() else UNKNOWN_SIZE,
        headers.get("ETag") or headers.get("Last-Modified"),
        serves_ranges=headers.get("Accept-Ranges") == "bytes",
    )
