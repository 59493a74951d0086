"""This module reads and decompresses a request's body, within limits on its size and time."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from clickmill.serving.protocol import HttpError
from clickmill.units import format_bytes

BODY_TIMEOUT_SECONDS = 30
MAX_LENGTH_DIGITS = 18
GZIP_OR_ZLIB = zlib.MAX_WBITS + 32
"""With this `wbits` value, zlib accepts both gzip and zlib headers."""

Receive = Callable[[], Awaitable[dict[str, Any]]]
"""ASGI passes this function to an application, which calls it for each chunk of the body."""
Headers = Mapping[bytes, bytes]


def read_length_header(headers: Headers, name: bytes) -> int | None:
    """Returns the value of a header that holds a number of bytes, or None if it is absent."""
    value = headers.get(name)
    if value is None:
        return None
    if not value.isdigit() or len(value) > MAX_LENGTH_DIGITS:
        raise HttpError(400, f"The header {name.decode()} must be a number of bytes.")
    return int(value)


async def read_body(receive: Receive, headers: Headers, max_bytes: int) -> bytes:
    """Returns the decompressed body. `max_bytes` applies both before and after decompression."""
    declared_size = read_length_header(headers, b"content-length")
    if declared_size is not None and declared_size > max_bytes:
        raise _too_large_error(max_bytes)
    chunks = []
    size = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    raise HttpError(400, "The connection closed before the body was complete.")
                chunk = message.get("body", b"")
                chunks.append(chunk)
                size += len(chunk)
                if size > max_bytes:
                    raise _too_large_error(max_bytes)
                if not message.get("more_body"):
                    break
    except TimeoutError:
        raise timeout_error() from None
    encoding = headers.get(b"content-encoding", b"identity").lower()
    body = b"".join(chunks)
    if encoding == b"identity":
        return body
    if encoding not in (b"gzip", b"deflate"):
        raise HttpError(415, "Content-Encoding must be gzip or deflate.")
    return decompress(body, max_bytes)


def decompress(body: bytes, max_bytes: int) -> bytes:
    """Undoes gzip or deflate, and stops as soon as the result exceeds `max_bytes`."""
    decompressor = zlib.decompressobj(GZIP_OR_ZLIB)
    try:
        body = decompressor.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise HttpError(400, f"The body cannot be decompressed ({error}).") from None
    if len(body) > max_bytes:
        raise _too_large_error(max_bytes)
    if not decompressor.eof:
        raise HttpError(400, "The compressed body is truncated.")
    return body


def timeout_error() -> HttpError:
    """Returns the error for a body that is still incomplete after BODY_TIMEOUT_SECONDS."""
    return HttpError(408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} s.")


def _too_large_error(max_bytes: int) -> HttpError:
    return HttpError(
        413, f"The body is over the limit of {format_bytes(max_bytes)}. Send fewer rows at a time."
    )
