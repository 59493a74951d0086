"""This package turns Criteo click logs into normalized Parquet, statistics, clusters and models.

Only the names in `__all__` are public. Each is imported when it is first used, so that
`import clickmill` itself loads no other library.
"""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from clickmill.errors import ClickmillError, DataError, ResourceError, UsageError, WorkspaceError

if TYPE_CHECKING:
    from clickmill.api import (
        assign,
        cluster,
        dataset,
        decompress,
        doctor,
        download,
        evaluate,
        export,
        graph_build,
        graph_neighbours,
        graph_train,
        infer_schema,
        list_models,
        plan,
        predict,
        prepare,
        promote,
        publish,
        report,
        rollback,
        run,
        serve,
        stats,
        synth,
        train,
    )
    from clickmill.clustering.estimator import KMeans
    from clickmill.transform.fitted import Transform
    from clickmill.transform.segments.clusters import Clusters

__version__ = "0.1.0"
_IMPORT_TIME = time.time()
"""A source file that changes after this time may differ from the code in memory."""

__all__ = [
    "ClickmillError",
    "Clusters",
    "DataError",
    "KMeans",
    "ResourceError",
    "Transform",
    "UsageError",
    "WorkspaceError",
    "assign",
    "cluster",
    "dataset",
    "decompress",
    "doctor",
    "download",
    "evaluate",
    "export",
    "graph_build",
    "graph_neighbours",
    "graph_train",
    "infer_schema",
    "list_models",
    "plan",
    "predict",
    "prepare",
    "promote",
    "publish",
    "report",
    "rollback",
    "run",
    "serve",
    "stats",
    "synth",
    "train",
]

_CLASS_MODULES = {
    "Clusters": "transform.segments.clusters",
    "KMeans": "clustering.estimator",
    "Transform": "transform.fitted",
}
"""The module of each public class. The public functions are all in `api`."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'clickmill' has no attribute {name!r}")
    return getattr(import_module(f"clickmill.{_CLASS_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
