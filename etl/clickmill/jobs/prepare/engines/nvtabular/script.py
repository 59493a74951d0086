"""Runs NVTabular on Dask, in NVTabular's own environment. It needs Python 3.8 and no clickmill.

The first line of standard input has the keywords of Dask's `Security`, in JSON. Each later line is
an order, and each line of standard output an answer. When the input closes, this process and its
workers end. The rows are Parquet files of float64 columns with nulls: pandas 1.5 has no fast
integers that can be missing.
"""

from __future__ import annotations

import json
import os
import queue
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

warnings.filterwarnings("ignore")

FIRST_ID = 3
LOOPBACK = "127.0.0.1"


def dask_setup(server: Any) -> None:
    """Dask calls this on the scheduler and each worker. Their HTTP ports ask for no certificate."""
    server.http_server.stop()


def read_part(path: str, on_gpu: bool, with_guard: bool) -> Any:
    import pandas as pd
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        rows = file.read(use_threads=False).to_pandas()
    if with_guard:  # Categorify fails on a column of nulls, so a full row follows the others.
        rows = pd.concat([rows, rows[:1].fillna(0)], ignore_index=True)
    if on_gpu:
        import cudf

        return cudf.from_pandas(rows)
    return rows


def write_part(rows: Any, path: str, columns: list[list[str]], metadata: dict[str, str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = (rows.to_pandas() if hasattr(rows, "to_pandas") else rows)[:-1]
    fields = [pa.field(name, kind, nullable=False) for name, kind in columns]
    arrays = [rows[name].to_numpy().astype(kind) for name, kind in columns]
    table = pa.Table.from_arrays(arrays, schema=pa.schema(fields, metadata))
    temporary = f"{path}.{os.urandom(8).hex()}.tmp"
    with open(temporary, "wb") as file:
        pq.write_table(table, file, row_group_size=len(table), compression="zstd")
    os.replace(temporary, path)


class Engine:
    def __init__(
        self, answer: Callable[..., None], security: dict[str, Any], order: dict[str, Any]
    ) -> None:
        import nvtabular
        from merlin.core.compat import HAS_GPU, cudf

        self._answer, self._dense = answer, order["dense"]
        self._on_gpu = order["backend"] != "cpu" and bool(HAS_GPU and cudf)
        self._security, self._order = security, order
        self._client: Any = None
        answer(version=nvtabular.__version__, on_gpu=self._on_gpu)

    def fit(self, order: dict[str, Any]) -> None:
        """Leaves Categorify's own files in the folder."""
        from nvtabular import ops

        normalize = ops.Normalize()
        categorify = ops.Categorify(out_path=order["folder"], freq_threshold=order["min_count"])
        # A fit ends by transforming a part, only to learn its types. A column of nulls fails that.
        categorify.transform = lambda _, rows: rows
        workflow = self._workflow(normalize, categorify, order["categorical"])
        workflow.fit(self._dataset(order["parts"], with_guard=False))
        # JSON has no NaN, which is NVTabular's deviation of one row.
        stds = {name: std if std >= 0 else None for name, std in normalize.stds.items()}
        self._answer(means=normalize.means, stds=stds)

    def apply(self, order: dict[str, Any]) -> None:
        """The fit comes as plain values, where NVTabular's own saved form is a pickle."""
        from dask.delayed import delayed
        from distributed import as_completed
        from nvtabular import ops

        normalize, folder = ops.Normalize(), order["folder"]
        normalize.means, normalize.stds = order["means"], order["stds"]
        vocabularies = {
            name: as_categories(path, name, folder) for name, path in order["vocabularies"].items()
        }
        categorify = ops.Categorify(out_path=folder, vocabs=vocabularies, dtype="int32")
        labels = [name for name, _ in order["columns"] if name == order["label"]]
        workflow = self._workflow(normalize, categorify, list(vocabularies), labels)
        parts = workflow.transform(self._dataset(order["parts"], with_guard=True)).to_ddf()
        writes = [
            delayed(write_part)(part, path, order["columns"], order["metadata"])
            for part, path in zip(parts.to_delayed(), order["outputs"])  # noqa: B905
        ]
        futures = {future: index for index, future in enumerate(self._client.compute(writes))}
        for future in as_completed(futures):
            future.result()
            self._answer(written=futures[future])

    def _workflow(
        self, normalize: Any, categorify: Any, categorical: list[str], others: Sequence[str] = ()
    ) -> Any:
        from nvtabular import Workflow, ops

        logarithms = self._dense >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp()
        graph = logarithms >> normalize
        if categorical:
            graph += categorical >> categorify
        return Workflow(graph + list(others) if others else graph)

    def _dataset(self, parts: list[str], with_guard: bool) -> Any:
        """A partition for each part, so that no sum depends on the workers."""
        from dask.dataframe import from_map
        from nvtabular import Dataset

        self._client = self._client or self._start_workers()
        options: dict[str, Any] = {"on_gpu": self._on_gpu, "with_guard": with_guard}
        blank = read_part(parts[0], **options)[:0]
        return Dataset(from_map(read_part, parts, meta=blank, **options), cpu=not self._on_gpu)

    def _start_workers(self) -> Any:
        import dask
        from distributed import Client, LocalCluster, Security

        routes = "distributed.scheduler.http.routes", "distributed.worker.http.routes"
        dask.config.set({name: [] for name in routes})
        # The scheduler imports from a folder in this one. Any user could have made Dask's default.
        dask.config.set({"temporary-directory": os.path.abspath(self._order["scratch"])})
        options: dict[str, Any] = {
            "host": LOOPBACK,
            "protocol": "tls://",
            "security": Security(**self._security),
            "scheduler_port": 0,
            "dashboard_address": None,
            "scheduler_kwargs": {
                "dashboard": False,
                "dashboard_address": f"{LOOPBACK}:0",
                "preload": [__name__],
            },
            "preload": [__name__],
            "local_directory": self._order["scratch"],
        }
        if self._on_gpu:
            import dask_cudf  # noqa: F401  (it teaches Dask about cuDF's frames)
            from dask_cuda import LocalCUDACluster

            return Client(LocalCUDACluster(n_workers=self._order["gpus"], **options))
        workers, limit = self._order["workers"], self._order["memory_limit"]
        sizes = {"n_workers": workers, "threads_per_worker": 1, "memory_limit": limit // workers}
        return Client(LocalCluster(**sizes, **options))


def as_categories(path: str, name: str, folder: str) -> str:
    """A vocabulary of hex values, in the order of their ids, as a file of Categorify's."""
    import numpy as np
    import pandas as pd
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        digits = "".join(file.read(["value"])["value"].to_pylist())
    values = np.frombuffer(bytes.fromhex(digits), ">u4").astype("float64")
    categories = os.path.join(folder, f"unique.{name}.parquet")
    ids = pd.RangeIndex(FIRST_ID, FIRST_ID + len(values))
    pd.DataFrame({name: values}, ids).to_parquet(categories)
    return categories


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
    # Not sys.stdin, whose lock a forked child would wait for.
    lines = os.fdopen(os.dup(sys.stdin.fileno()))

    def listen() -> None:
        for line in lines:
            orders.put(json.loads(line))
        os.killpg(0, signal.SIGKILL)

    def answer(**facts: Any) -> None:
        print(json.dumps(facts), file=answers, flush=True)

    listener = threading.Thread(target=listen)
    listener.start()
    try:
        engine = Engine(answer, security=orders.get(), order=orders.get())
        while True:
            order = orders.get()
            {"fit": engine.fit, "apply": engine.apply}[order["order"]](order)
    except Exception as error:
        traceback.print_exc()
        code = getattr(error, "errno", None)
        answer(error=f"{type(error).__name__}: {error}".splitlines()[0], errno=code)
    listener.join()


if __name__ == "__main__":
    main()
