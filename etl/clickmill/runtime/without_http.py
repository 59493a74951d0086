"""A Dask preload module that closes the HTTP port of a scheduler or a worker.

Dask opens that port even without a dashboard, and it asks clients for no certificate.
"""

from typing import Any


def dask_setup(server: Any) -> None:
    server.http_server.stop()
