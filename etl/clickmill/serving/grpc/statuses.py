"""This module translates the server's errors, which have HTTP statuses, into gRPC's."""

from typing import Any

from grpc import StatusCode

from clickmill.serving.protocol import HttpError

STATUS_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
}
MAX_DETAILS_BYTES = 2000
"""Clients accept 8 KB of trailers, in which each byte of the text can take three."""

Context = Any
"""This stands for `grpc.aio.ServicerContext`, through which a handler reads and writes."""


async def abort(context: Context, error: HttpError) -> None:
    """Ends a call with the error's status and message. grpcio then raises, to end its handler."""
    details = error.message.encode()[:MAX_DETAILS_BYTES].decode(errors="ignore")
    await context.abort(STATUS_CODES[error.status], details)
