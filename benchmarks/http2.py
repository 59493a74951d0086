"""This is the least of an HTTP/2 client that can put load on a gRPC server, one call at a time.

grpcio's own client takes more CPU time than the server, with which it would share the cores.
"""

import asyncio
import struct

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SETTING, MAX_FRAME_SETTING = 4, 5
FRAME_HEADER = struct.Struct(">IBI")
"""These are a frame's length and type in one word, its flags, and its stream."""
MESSAGE_HEADER = struct.Struct(">BI")
"""These say whether a gRPC message is compressed, and how long it is."""
DEFAULT_WINDOW, DEFAULT_FRAME_BYTES = 65_535, 16_384
RECEIVE_WINDOW = 1 << 30
"""No load test receives this many bytes on one connection, so the window is never refilled."""
LITERAL_TO_INDEX, INDEXED, FIRST_DYNAMIC_INDEX = 0x40, 0x80, 62


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


class GrpcConnection:
    """A connection for one method. With `streaming`, all its requests go through one call."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, path: str, streaming: bool
    ) -> None:
        self._reader, self._writer, self._streaming = reader, writer, streaming
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "127.0.0.1"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        # As real clients do, this spells the headers out once, and then refers to them by number.
        self._headers = "".join(
            f"{LITERAL_TO_INDEX:c}{len(name):c}{name}{len(value):c}{value}"
            for name, value in fields.items()
        ).encode()
        indexes = reversed(range(FIRST_DYNAMIC_INDEX, FIRST_DYNAMIC_INDEX + len(fields)))
        self._indexed_headers = bytes(INDEXED | index for index in indexes)
        self._stream = -1
        self._connection_window = self._stream_window = self._initial_window = DEFAULT_WINDOW
        self._max_frame_bytes = DEFAULT_FRAME_BYTES
        writer.write(
            PREFACE
            + _frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SETTING, RECEIVE_WINDOW))
            + _frame(WINDOW_UPDATE, 0, 0, RECEIVE_WINDOW.to_bytes(4))
        )

    async def call(self, message: bytes) -> bytes | None:
        """Sends a message, and returns the reply, or None if the call ended without one."""
        frames = []
        if not self._streaming or self._stream < 0:
            self._stream += 2
            self._stream_window = self._initial_window
            frames.append(_frame(HEADERS, END_HEADERS, self._stream, self._headers))
            self._headers = self._indexed_headers
        unsent = memoryview(MESSAGE_HEADER.pack(0, len(message)) + message)
        reply = b""
        while True:
            while (size := min(len(unsent), self._sendable_bytes())) > 0:
                flags = END_STREAM if size == len(unsent) and not self._streaming else 0
                frames.append(_frame(DATA, flags, self._stream, unsent[:size]))
                unsent = unsent[size:]
                self._connection_window -= size
                self._stream_window -= size
            if frames:
                self._writer.writelines(frames)
                frames = []
            kind, flags, payload = await self._read_frame()
            if kind == DATA:
                reply += payload
                body = reply[MESSAGE_HEADER.size :]
                if self._streaming and body and len(body) == MESSAGE_HEADER.unpack_from(reply)[1]:
                    return body
            elif kind == RST_STREAM or (kind == HEADERS and flags & END_STREAM):
                return reply[MESSAGE_HEADER.size :] if reply else None

    def _sendable_bytes(self) -> int:
        return min(self._connection_window, self._stream_window, self._max_frame_bytes)

    async def _read_frame(self) -> tuple[int, int, bytes]:
        """Returns the type, flags and payload of the next frame that may concern this call."""
        while True:
            header = await self._reader.readexactly(FRAME_HEADER.size)
            length_and_kind, flags, stream = FRAME_HEADER.unpack(header)
            length, kind = divmod(length_and_kind, 256)
            payload = await self._reader.readexactly(length)
            if stream not in (0, self._stream):
                continue
            if kind == WINDOW_UPDATE and stream:
                self._stream_window += int.from_bytes(payload)
            elif kind == WINDOW_UPDATE:
                self._connection_window += int.from_bytes(payload)
            elif kind == PING and not flags & ACK:
                self._writer.write(_frame(PING, ACK, 0, payload))
            elif kind == SETTINGS and not flags & ACK:
                self._apply_settings(dict(struct.iter_unpack(">HI", payload)))
            elif kind == GOAWAY:
                raise ConnectionError(f"The server closed the connection: {payload!r}")
            return kind, flags, payload

    def _apply_settings(self, settings: dict[int, int]) -> None:
        initial_window = settings.get(INITIAL_WINDOW_SETTING, self._initial_window)
        self._stream_window += initial_window - self._initial_window
        self._initial_window = initial_window
        self._max_frame_bytes = settings.get(MAX_FRAME_SETTING, self._max_frame_bytes)
        self._writer.write(_frame(SETTINGS, ACK, 0))
