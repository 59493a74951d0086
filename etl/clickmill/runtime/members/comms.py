"""This module gives threads blocking access to Dask's comms, for typed messages with arrays.

Both ends of a connection must present the job's certificate. Nothing is ever unpickled.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import msgspec
import numpy as np

from clickmill.errors import ResourceError
from clickmill.runtime.tls import Credentials

CONNECT_SECONDS = 30
Result = TypeVar("Result")


class ConnectionLostError(ResourceError):
    """The process at the other end of a connection has ended, or cannot be reached."""


class Connection:
    """A connection that keeps the order of its messages. Any thread may use it."""

    def __init__(self, endpoint: "Endpoint", comm: Any) -> None:
        """This must run on the endpoint's event loop."""
        self._endpoint = endpoint
        self._comm = comm
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._inbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.finished = asyncio.gather(self._read(), self._write())

    def send(self, message: msgspec.Struct) -> None:
        """Queues a message, and returns at once. A lost connection shows in `receive`."""
        self._post(msgspec.msgpack.encode(message, enc_hook=_encode_array))

    def receive(self) -> Any:
        """Waits for the next message, whose arrays are read-only. Raises `ConnectionLostError`."""
        data = self._inbox.get()
        if data is None:
            self._inbox.put(None)
            raise ConnectionLostError(f"The connection to {self._comm.peer_address} was lost.")
        return self._endpoint.decoder.decode(data)

    def close(self) -> None:
        """Closes the connection once the queued messages are sent."""
        self._post(None)

    def _post(self, data: bytes | None) -> None:
        with suppress(RuntimeError):  # The endpoint is closed.
            self._endpoint.loop.call_soon_threadsafe(self._outbox.put_nowait, data)

    async def _read(self) -> None:
        try:
            with suppress(OSError):
                while True:
                    self._inbox.put(await self._comm.read(deserializers=["dask"]))
        finally:
            self._inbox.put(None)
            self._outbox.put_nowait(None)

    async def _write(self) -> None:
        from distributed.protocol.serialize import to_serialize

        try:
            with suppress(OSError):
                while (data := await self._outbox.get()) is not None:
                    await self._comm.write(to_serialize(data), serializers=["dask"])
        finally:
            self._comm.abort()


class Endpoint:
    """One process's end of its connections, whose event loop runs on a thread of its own."""

    def __init__(self, credentials: Credentials, message_type: Any) -> None:
        """`message_type` is the union of the tagged structs that may arrive."""
        from distributed import Security

        self._security = Security(**credentials.security_options())
        self.decoder = msgspec.msgpack.Decoder(message_type, dec_hook=_decode_array)
        self.loop = asyncio.new_event_loop()
        self._listeners: list[Any] = []
        self._thread = threading.Thread(target=self.loop.run_forever, name="comms", daemon=True)
        self._thread.start()

    def listen(self, host: str, serve: Callable[[Connection], None]) -> str:
        """Opens a free port, and returns its address. `serve` gets a thread for each connection."""
        from distributed.comm.addressing import unparse_host_port
        from distributed.comm.core import listen

        def serve_until_lost(connection: Connection) -> None:
            with suppress(ConnectionLostError):
                serve(connection)

        async def accept(comm: Any) -> None:
            connection = Connection(self, comm)
            threading.Thread(target=serve_until_lost, args=[connection], daemon=True).start()
            with suppress(asyncio.CancelledError):
                await connection.finished

        async def start() -> str:
            arguments = self._security.get_listen_args("worker")
            listener = await listen(f"tls://{unparse_host_port(host, 0)}", accept, **arguments)
            self._listeners.append(listener)
            return str(listener.contact_address)

        return self._run(start())

    def connect(self, address: str) -> Connection:
        """Returns a connection to another endpoint, or raises `ConnectionLostError`."""
        from distributed.comm.core import connect

        async def start() -> Connection:
            arguments = self._security.get_connection_args("worker")
            return Connection(self, await connect(address, CONNECT_SECONDS, **arguments))

        try:
            return self._run(start())
        except OSError as error:
            raise ConnectionLostError(f"Nothing answers at {address} ({error}).") from None

    def close(self) -> None:
        """Closes the ports and all connections."""

        async def stop() -> None:
            for listener in self._listeners:
                listener.stop()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._run(stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def _run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()


def _encode_array(array: Any) -> tuple[str, tuple[int, ...], memoryview]:
    return array.dtype.str, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _decode_array(_: Any, fields: tuple[str, list[int], bytes]) -> Any:
    dtype, shape, data = fields
    return np.frombuffer(data, dtype).reshape(shape)
