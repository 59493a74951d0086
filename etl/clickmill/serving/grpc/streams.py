"""This module answers ModelStreamInfer, in which one call carries any number of requests.

A stream's requests are scored at the same time, so that they can share a batch, and are answered in
the order of their arrival. As with Triton, a bad request gets an error, and the stream goes on.
"""

import asyncio
from collections.abc import Awaitable, Callable

import grpc

from clickmill.serving.grpc.arrivals import Arrivals
from clickmill.serving.grpc.messages import MESSAGES, Message
from clickmill.serving.grpc.statuses import Context, abort
from clickmill.serving.grpc.tensors import parse_message
from clickmill.serving.protocol import HttpError
from clickmill.serving.settings import ServeSettings

MAX_UNANSWERED = 32
"""A stream with this many unanswered requests is not read, which makes its client wait."""

Replies = asyncio.Queue[asyncio.Task[bytes] | None]
"""These tasks compute a stream's replies, in order. None follows the last of them."""


class Streams:
    """The open streams of one worker. `infer` returns the reply to a ModelInferRequest."""

    def __init__(
        self,
        infer: Callable[[Message], Awaitable[Message]],
        arrivals: Arrivals,
        settings: ServeSettings,
        idle_seconds: float,
    ) -> None:
        self._infer = infer
        self._arrivals = arrivals
        self._settings = settings
        self._idle_seconds = idle_seconds
        self._readers: set[asyncio.Task[None]] = set()
        self._is_closing = False

    def close(self) -> None:
        """Makes each stream end once it has answered the requests that it has read."""
        self._is_closing = True
        for reader in self._readers:
            reader.cancel()

    async def answer(self, _: object, context: Context) -> None:
        """Answers the requests of one stream, until it ends."""
        try:
            await self._run(context)
        except HttpError as error:
            await abort(context, error)
        except TimeoutError:
            message = f"The stream made no progress for {self._idle_seconds} s. Open another."
            await abort(context, HttpError(408, message))

    async def _run(self, context: Context) -> None:
        max_queue = self._settings.max_queue
        if self._is_closing:
            raise _closing_error()
        if len(self._readers) >= max_queue:  # Each stream can hold a message that is in transit.
            raise HttpError(429, f"The limit of {max_queue:,} open streams is reached. Try again.")
        replies: Replies = asyncio.Queue()
        places = asyncio.Semaphore(min(MAX_UNANSWERED, max_queue))
        reader = asyncio.create_task(self._read_requests(context, replies, places))
        reader.add_done_callback(lambda _: replies.put_nowait(None))
        self._readers.add(reader)
        try:
            while scoring := await replies.get():
                reply = await scoring
                async with asyncio.timeout(self._idle_seconds):
                    await context.write(reply)
                places.release()
        finally:
            self._readers.remove(reader)
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # Otherwise asyncio would log an error that nobody retrieved.
            while not replies.empty():
                if scoring := replies.get_nowait():
                    scoring.cancel()
        if reader.cancelled():
            raise _closing_error()
        reader.result()

    async def _read_requests(
        self, context: Context, replies: Replies, places: asyncio.Semaphore
    ) -> None:
        while True:
            await places.acquire()
            async with asyncio.timeout(self._idle_seconds):
                data = await context.read()
            if data is grpc.aio.EOF:
                return
            replies.put_nowait(asyncio.create_task(self._reply_to(data)))

    async def _reply_to(self, data: bytes) -> bytes:
        await self._arrivals.wait_for_others(len(data))
        request_id = ""
        reply_class = MESSAGES["ModelStreamInferResponse"]
        try:
            request = parse_message("ModelInferRequest", data, self._settings.max_body)
            request_id = request.id
            reply = reply_class(infer_response=await self._infer(request))
        except HttpError as error:
            reply = reply_class(error_message=error.message, infer_response={"id": request_id})
        serialized: bytes = reply.SerializeToString()
        return serialized


def _closing_error() -> HttpError:
    return HttpError(503, "The server is stopping. Send the unanswered requests on another stream.")
