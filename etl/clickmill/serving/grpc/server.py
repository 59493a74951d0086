"""This module runs a worker's gRPC server, on the event loop that also serves HTTP."""

import asyncio
from pathlib import Path

import grpc

from clickmill.serving.addresses import format_address, port_error
from clickmill.serving.grpc.calls import Router
from clickmill.serving.service import InferenceService
from clickmill.serving.settings import ServeSettings

MAX_OPTION_VALUE = 2**31 - 1
"""gRPC's options are 32-bit integers."""
SETTLE_SECONDS = 0.1
"""This is time for grpcio to hand over the calls that it has, or to announce the shutdown."""


class GrpcServer:
    """The gRPC server of one worker. It closes a connection after `idle_seconds` without calls."""

    def __init__(self, service: InferenceService, idle_seconds: float) -> None:
        self._settings = service.settings
        self._idle_seconds = idle_seconds
        self._router = Router(service, idle_seconds)

    async def start(self) -> None:
        """Opens the port. The settings must hold an IP address and a port other than 0."""
        settings = self._settings
        assert settings.grpc_port
        self._server = grpc.aio.server(handlers=[self._router], options=self._options())
        address = format_address(settings.host, settings.grpc_port)
        try:
            if settings.tls_cert:
                self._server.add_secure_port(address, _credentials(settings))
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:  # grpcio logs the reason, and does not put it in the exception.
            reason = "gRPC's message above says why"
            raise port_error(settings.host, settings.grpc_port, "--grpc-port", reason) from None
        await self._server.start()

    async def drain(self, grace_seconds: float) -> None:
        """Closes the port, and cancels the calls that have not finished after `grace_seconds`.

        Once it stops, grpcio cancels every call that it has not handed over. Replies are held back
        meanwhile, so that a client hears of the shutdown before a reply prompts its next call.
        """
        self._router.streams.close()
        self._router.may_reply.clear()
        await asyncio.sleep(SETTLE_SECONDS)
        asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._router.may_reply.set)
        await self._server.stop(grace_seconds)

    async def stop(self) -> None:
        """Closes the port, and cancels all calls at once."""
        await self._server.stop(None)

    def _options(self) -> list[tuple[str, int]]:
        idle_milliseconds = int(1000 * self._idle_seconds)
        return [
            # By default, any other server of the same user could open the port too.
            ("grpc.so_reuseport", int(self._settings.workers > 1)),
            ("grpc.max_receive_message_length", min(self._settings.max_body, MAX_OPTION_VALUE)),
            # Some releases, such as 1.67, decompress a whole message before they check its size.
            # `parse_message` decompresses it instead, and stops at the limit.
            ("grpc.per_message_decompression", 0),
            ("grpc.server_handshake_timeout_ms", idle_milliseconds),
            ("grpc.max_connection_idle_ms", idle_milliseconds),
            # A ping finds a client that vanished during a call.
            ("grpc.keepalive_time_ms", idle_milliseconds),
        ]


def _credentials(settings: ServeSettings) -> grpc.ServerCredentials:
    assert settings.tls_cert
    certificate = Path(settings.tls_cert).read_bytes()
    key = Path(settings.tls_key).read_bytes() if settings.tls_key else certificate
    return grpc.ssl_server_credentials([(key, certificate)])
