"""This Dask preload module closes the HTTP port of a scheduler or a worker.

Dask opens that port even without a dashboard, and does not ask its clients for a certificate.
"""

from typing import Any


def dask_setup(server: Any) -> None:
    """Stops the HTTP server. Dask calls this when the scheduler or the worker starts."""
    server.http_server.stop()
