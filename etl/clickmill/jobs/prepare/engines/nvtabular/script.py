"""Runs NVTabular on Dask, in NVTabular's own environment, which has no clickmill.

This file must work on Python 3.8. Each line of standard input is a message in JSON, and each line
of standard output is a reply:

1. The first message has the keywords of Dask's `Security`.
2. The second has the settings. The reply has NVTabular's version, and whether it uses a GPU.
3. Each later one has a "command", "fit" or "apply", which names a method of `WorkflowRunner`.

After a failure, the reply has "error" and "errno". When standard input closes, this process and its
workers end.

The rows arrive as Parquet files of float64 columns with nulls, because pandas 1.5 has no fast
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
"""The id of the most frequent value. Categorify reserves the ids below it."""
LOOPBACK = "127.0.0.1"


def dask_setup(server: Any) -> None:
    """Closes the HTTP port, which asks for no certificate.

    Dask calls this on the scheduler and on each worker, because they preload this module.
    """
    server.http_server.stop()


def read_part(path: str, on_gpu: bool, add_guard_row: bool) -> Any:
    """Reads one part as a pandas or cuDF DataFrame.

    Categorify fails on a column that has only nulls. The guard row is an extra last row without
    nulls, which prevents that.
    """
    import pandas as pd
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        frame = file.read(use_threads=False).to_pandas()
    if add_guard_row:
        frame = pd.concat([frame, frame[:1].fillna(0)], ignore_index=True)
    if on_gpu:
        import cudf

        return cudf.from_pandas(frame)
    return frame


def write_part(frame: Any, path: str, columns: list[list[str]], metadata: dict[str, str]) -> None:
    """Writes a transformed part atomically. `columns` has the name and dtype of each column."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if hasattr(frame, "to_pandas"):  # This is a cuDF frame.
        frame = frame.to_pandas()
    frame = frame[:-1]  # This drops the guard row.
    fields = [pa.field(name, dtype, nullable=False) for name, dtype in columns]
    arrays = [frame[name].to_numpy().astype(dtype) for name, dtype in columns]
    table = pa.Table.from_arrays(arrays, schema=pa.schema(fields, metadata))
    temporary_path = f"{path}.{os.urandom(8).hex()}.tmp"
    with open(temporary_path, "wb") as file:
        pq.write_table(table, file, row_group_size=len(table), compression="zstd")
    os.replace(temporary_path, path)


def write_categories(vocabulary_path: str, column: str, folder: str) -> str:
    """Converts a vocabulary of hex values in id order to Categorify's format. Returns its path."""
    import numpy as np
    import pandas as pd
    import pyarrow.parquet as pq

    with pq.ParquetFile(vocabulary_path) as file:
        hex_digits = "".join(file.read(["value"])["value"].to_pylist())
    values = np.frombuffer(bytes.fromhex(hex_digits), ">u4").astype("float64")
    path = os.path.join(folder, f"unique.{column}.parquet")
    ids = pd.RangeIndex(FIRST_ID, FIRST_ID + len(values))
    pd.DataFrame({column: values}, ids).to_parquet(path)
    return path


class WorkflowRunner:
    """Fits and applies the NVTabular workflow that corresponds to the default recipe."""

    def __init__(
        self, reply: Callable[..., None], security: dict[str, Any], settings: dict[str, Any]
    ) -> None:
        import nvtabular
        from merlin.core.compat import HAS_GPU, cudf

        self._reply = reply
        self._security = security
        self._settings = settings
        self._on_gpu = settings["backend"] != "cpu" and bool(HAS_GPU and cudf)
        self._client: Any = None
        reply(version=nvtabular.__version__, on_gpu=self._on_gpu)

    def fit(self, message: dict[str, Any]) -> None:
        """Leaves Categorify's files in the folder, and replies with Normalize's statistics."""
        from nvtabular import ops

        normalize = ops.Normalize()
        categorify = ops.Categorify(out_path=message["folder"], freq_threshold=message["min_count"])
        # A fit ends by transforming a part, only to learn its types. A column of nulls fails that.
        categorify.transform = lambda _, frame: frame
        workflow = self._workflow(normalize, categorify, message["categorical"])
        workflow.fit(self._dataset(message["parts"], add_guard_row=False))
        # NVTabular's deviation of a single row is NaN, which fails the test and which JSON lacks.
        stds = {name: std if std >= 0 else None for name, std in normalize.stds.items()}
        self._reply(means=normalize.means, stds=stds)

    def apply(self, message: dict[str, Any]) -> None:
        """Transforms and writes the parts, and replies with the index of each as it is finished.

        The fit arrives as plain values and files, because NVTabular saves a workflow as a pickle.
        """
        from dask.delayed import delayed
        from distributed import as_completed
        from nvtabular import ops

        folder = message["folder"]
        normalize = ops.Normalize()
        normalize.means = message["means"]
        normalize.stds = message["stds"]
        vocabularies = {
            column: write_categories(path, column, folder)
            for column, path in message["vocabularies"].items()
        }
        categorify = ops.Categorify(out_path=folder, vocabs=vocabularies, dtype="int32")
        labels = [name for name, _ in message["columns"] if name == message["label"]]
        workflow = self._workflow(normalize, categorify, list(vocabularies), labels)
        parts = workflow.transform(self._dataset(message["parts"], add_guard_row=True)).to_ddf()
        writes = [
            delayed(write_part)(part, path, message["columns"], message["metadata"])
            for part, path in zip(parts.to_delayed(), message["outputs"])  # noqa: B905
        ]
        index_of = {future: index for index, future in enumerate(self._client.compute(writes))}
        for future in as_completed(index_of):
            future.result()  # This raises the task's error, if it had one.
            self._reply(written=index_of[future])

    def _workflow(
        self, normalize: Any, categorify: Any, categorical: list[str], labels: Sequence[str] = ()
    ) -> Any:
        from nvtabular import Workflow, ops

        dense = self._settings["dense"]
        graph = dense >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> normalize
        if categorical:
            graph += categorical >> categorify
        if labels:
            graph = graph + list(labels)
        return Workflow(graph)

    def _dataset(self, paths: list[str], add_guard_row: bool) -> Any:
        """Returns a Dataset with one partition for each part, so no sum depends on the workers."""
        from dask.dataframe import from_map
        from nvtabular import Dataset

        if self._client is None:
            self._client = self._start_workers()
        options: dict[str, Any] = {"on_gpu": self._on_gpu, "add_guard_row": add_guard_row}
        empty_frame = read_part(paths[0], **options)[:0]
        frame = from_map(read_part, paths, meta=empty_frame, **options)
        return Dataset(frame, cpu=not self._on_gpu)

    def _start_workers(self) -> Any:
        """Starts a Dask cluster that listens only on loopback with TLS, and returns its client."""
        import dask
        from distributed import Client, LocalCluster, Security

        settings = self._settings
        routes = "distributed.scheduler.http.routes", "distributed.worker.http.routes"
        dask.config.set({name: [] for name in routes})
        # The scheduler imports from a folder in this one. Any user could have made Dask's default.
        dask.config.set({"temporary-directory": os.path.abspath(settings["scratch"])})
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
            "local_directory": settings["scratch"],
        }
        if self._on_gpu:
            import dask_cudf  # noqa: F401  (it teaches Dask about cuDF's frames)
            from dask_cuda import LocalCUDACluster

            return Client(LocalCUDACluster(n_workers=settings["gpus"], **options))
        options["n_workers"] = settings["workers"]
        options["threads_per_worker"] = 1
        options["memory_limit"] = settings["memory_limit"] // settings["workers"]
        return Client(LocalCluster(**options))


def main() -> None:
    """Serves the parent's messages until standard input closes."""
    # Only replies may reach the parent, so whatever a library prints goes to the log instead.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # Reading sys.stdin itself would hold its lock, which a forked child would then wait for.
    input_lines = os.fdopen(os.dup(sys.stdin.fileno()))
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        for line in input_lines:
            messages.put(json.loads(line))
        os.killpg(0, signal.SIGKILL)  # The parent is gone. This ends the workers too.

    def reply(**fields: Any) -> None:
        print(json.dumps(fields), file=replies, flush=True)

    listener = threading.Thread(target=listen)
    listener.start()
    try:
        security = messages.get()
        settings = messages.get()
        runner = WorkflowRunner(reply, security, settings)
        commands = {"fit": runner.fit, "apply": runner.apply}
        while True:
            message = messages.get()
            commands[message["command"]](message)
    except Exception as error:
        traceback.print_exc()
        first_line = f"{type(error).__name__}: {error}".splitlines()[0]
        reply(error=first_line, errno=getattr(error, "errno", None))
    listener.join()


if __name__ == "__main__":
    main()
