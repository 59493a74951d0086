"""Maps the value of --engine to the class that implements it."""

from clickmill.jobs.prepare.engines.base import Engine
from clickmill.jobs.prepare.engines.native import NativeEngine
from clickmill.jobs.prepare.engines.nvtabular.engine import NvtabularEngine
from clickmill.jobs.prepare.options import NATIVE, NVTABULAR

_ENGINES: dict[str, type[Engine]] = {NATIVE: NativeEngine, NVTABULAR: NvtabularEngine}


def select_engine(name: str) -> type[Engine]:
    """Returns the engine with this name, which must be one of the choices of --engine."""
    return _ENGINES[name]
