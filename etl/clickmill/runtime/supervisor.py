"""Runs a node's Dask workers: `python -m clickmill.runtime.supervisor WORKERS MODULE...`.

It loads the libraries and kernels once, while the scheduler is still starting, and then forks. So
workers start in milliseconds and share that memory, and a dead one is replaced as fast. Dask's
Nanny would import everything once for each worker, and would run the user's script again.

The scheduler's address arrives on standard input. When that closes, because the client ended or
was killed, every process here exits.
"""

import gc
import importlib
import os
import select
import signal
import sys
import threading
import time
import traceback
from typing import NoReturn

RESTART_PAUSE_SECONDS = 0.1
ADDRESS_BYTES = 1024


def main(workers: int, modules: list[str]) -> NoReturn:
    gc.disable()  # Importing makes no garbage, and collections would unshare its pages.
    for module in "distributed", *modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    address = os.read(sys.stdin.fileno(), ADDRESS_BYTES).decode().strip()
    children: set[int] = set()

    def stop(*_: object) -> NoReturn:
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    while address and not _client_is_gone():
        while len(children) < workers:
            children.add(os.fork() or _work(address))
        children.discard(os.wait()[0])
        time.sleep(RESTART_PAUSE_SECONDS)
    stop()


def _client_is_gone() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


def _work(address: str) -> NoReturn:
    import asyncio

    from distributed import Worker

    async def serve() -> None:
        worker = await Worker(  # type: ignore[no-untyped-call]
            address,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            nthreads=1,
            # Dask would count mapped files as memory. clickmill budgets its own.
            memory_limit=0,
            data={},
        )
        await worker.finished()

    def exit_with_client() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=exit_with_client, daemon=True).start()
        asyncio.run(serve())
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
