"""This module writes the addresses that a server listens on, for grpcio and for messages."""

from clickmill.errors import ResourceError


def format_address(host: str, port: int) -> str:
    """Returns HOST:PORT, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def port_error(host: str, port: int, flag: str, reason: object) -> ResourceError:
    """Returns the error for a port that cannot be opened. `flag` is the option that chose it."""
    return ResourceError(
        f"Cannot open port {port} on {host} ({reason}).\nGive another {flag} or --host."
    )
