"""Reads a request's body, within its limits."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from clickmill.serving.protocol import Refusal
from clickmill.units import format_bytes

BODY_SECONDS = 30
ANY_WRAPPER = zlib.MAX_WBITS + 32
"""gzip's or zlib's."""

Receive = Callable[[], Awaitable[dict[str, Any]]]
Headers = Mapping[bytes, bytes]


def length_in(headers: Headers, name: bytes) -> int | None:
    if (value := headers.get(name)) is None:
        return None
    if not value.isdigit() or len(value) > 18:
        raise Refusal(400, f"The header {name.decode()} must be a number of bytes.")
    return int(value)


async def read_body(receive: Receive, headers: Headers, most: int) -> bytes:
    if (length_in(headers, b"content-length") or 0) > most:
        raise _too_large(most)
    chunks, size, has_more = [], 0, True
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while has_more:
                message = await receive()
                if message["type"] != "http.request":
                    raise Refusal(400, "The connection closed before the body was whole.")
                chunks.append(message.get("body", b""))
                size, has_more = size + len(chunks[-1]), message.get("more_body", False)
                if size > most:
                    raise _too_large(most)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    return _inflated(b"".join(chunks), headers.get(b"content-encoding", b"identity").lower(), most)


def _inflated(body: bytes, encoding: bytes, most: int) -> bytes:
    if encoding == b"identity":
        return body
    if encoding not in (b"gzip", b"deflate"):
        raise Refusal(415, "Content-Encoding must be gzip or deflate.")
    try:
        body = (inflater := zlib.decompressobj(ANY_WRAPPER)).decompress(body, most + 1)
    except zlib.error as error:
        raise Refusal(400, f"The body cannot be inflated ({error}).") from None
    if len(body) > most:
        raise _too_large(most)
    if not inflater.eof:
        raise Refusal(400, "The compressed body is cut short.")
    return body


def _too_large(most: int) -> Refusal:
    return Refusal(
        413, f"The body is over the limit of {format_bytes(most)}. Send fewer rows at a time."
    )
