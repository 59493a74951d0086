"""Files on a web server, which may drop connections, ignore Range, or answer with a page."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from urllib.parse import unquote

import httpx2

from clickmill import __version__
from clickmill.errors import DataError
from clickmill.storage.remote.retries import TransientError
from clickmill.storage.remote.urls import UNKNOWN_SIZE, Status, Url

TIMEOUT_SECONDS = 30
UNTIMED_WAIT_SECONDS = 5
"""After a 429 that does not say for how long."""
WAYS_OUT = (
    "Check the address, name a mirror with `download --source`, or put the files in crit_orig/."
)


class _RangeRefusedError(TransientError):
    pass


@cache
def _shared_client() -> httpx2.Client:
    return httpx2.Client(headers={"User-Agent": f"clickmill/{__version__}"})


@dataclass(frozen=True, order=True, repr=False)
class HttpUrl(Url):
    @property
    def name(self) -> str:
        return unquote(super().name)

    def ask_status(self) -> Status:
        # A signed URL may be good for GET alone, and some servers know no HEAD.
        with suppress(DataError, TransientError), self.request("HEAD") as response:
            if (status := self._status_in(response)).st_size > 0:
                return status
        with self.request("GET") as response:
            return self._status_in(response)

    def chunks(self, start: int) -> Generator[bytes, None, None]:
        # Without a size, `start` may lie past the end.
        if start and self.stat().st_size != UNKNOWN_SIZE:
            with suppress(_RangeRefusedError):
                yield from self._chunks(start, {"Range": f"bytes={start}-"})
                return
        yield from self._chunks(start, {})

    def _chunks(self, start: int, headers: dict[str, str]) -> Iterator[bytes]:
        with self.request("GET", headers) as response:
            sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            # A server that ignores Range sends all of the file.
            known = start - (int(sent[1]) if sent and response.status_code == 206 else 0)
            if known < 0:
                raise TransientError("the server sent another range than was asked for")
            for chunk in response.iter_raw():
                if known < len(chunk):
                    yield chunk[known:]
                known = max(0, known - len(chunk))

    def client(self) -> httpx2.Client:
        return _shared_client()

    def headers(self) -> dict[str, str]:
        return {}

    @contextmanager
    def request(self, method: str, more: dict[str, str] | None = None) -> Iterator[httpx2.Response]:
        """httpx2 drops Authorization when a redirect leaves the host."""
        headers = {**self.headers(), **(more or {}), "Accept-Encoding": "identity"}
        options = {"follow_redirects": True, "timeout": TIMEOUT_SECONDS}
        try:
            with self.client().stream(method, self.address, headers=headers, **options) as response:  # type: ignore[arg-type]
                self.check(response)
                yield response
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.TooManyRedirects) as error:
            raise DataError(
                f"{self} cannot be read ({self.scrubbed(error)}).\n{WAYS_OUT}"
            ) from None
        except httpx2.RequestError as error:
            raise TransientError(self.scrubbed(error)) from None

    def check(self, response: httpx2.Response) -> None:
        code, headers = response.status_code, response.headers
        answer = f"{code} {httpx2.codes.get_reason_phrase(code)}"
        if code == 429:
            window = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
            wait = window[1] if window else headers.get("Retry-After", "")
            raise TransientError(answer, int(wait) if wait.isdigit() else UNTIMED_WAIT_SECONDS)
        if code == 503 and headers.get("Retry-After", "").isdigit():
            raise TransientError(answer, int(headers["Retry-After"]))
        if code == 416:
            raise _RangeRefusedError(answer)
        if code == 408 or (code >= 500 and code != 501):
            raise TransientError(answer)
        if not response.is_success:
            access = "It may need a token, or yours may have expired. " * (code in (401, 403))
            raise DataError(f"{self} answered {answer}.\n{access}{WAYS_OUT}")
        if headers.get("Content-Type", "").startswith("text/html"):
            raise DataError(f"{self} answered with a web page, not with data.\n{WAYS_OUT}")

    def _status_in(self, response: httpx2.Response) -> Status:
        headers = response.headers
        length = headers.get("Content-Length", "")
        return Status.tagged(
            int(length) if length.isdigit() else UNKNOWN_SIZE,
            headers.get("ETag") or headers.get("Last-Modified"),
            serves_ranges=headers.get("Accept-Ranges") == "bytes",
        )
