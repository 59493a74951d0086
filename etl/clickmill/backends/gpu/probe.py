"""Finds out whether a GPU really works. RAPIDS imports without one, so that proves nothing.

`python -m clickmill.backends.gpu.probe [--compare]` prints the findings as a last line of JSON. A
client looks in this way, so that it takes no GPU memory, and outlives a driver that crashes.
"""

import os
import sys
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import msgspec

VISIBLE = "CUDA_VISIBLE_DEVICES"
INSTALL = "Install clickmill's extra gpu-cu12 or gpu-cu13, to suit the driver."

MOST_THREADS = 8
"""Tasks that share a GPU. While some read, inflate or write, the others keep it busy."""
BYTES_PER_THREAD = 2_000_000_000
"""Of device memory: twice what a task needs for a full part, as held rows may take half."""

_NEEDED = {"cupy": "CuPy", "numba_cuda": "numba-cuda"}
_OPTIONAL = {
    "cuDF": ["pylibcudf"],
    "cuML": ["cuml", "raft_dask"],
    "Dask-CUDA": ["dask_cuda"],
    "RMM": ["rmm"],
    "UCX": ["dask_cuda", "distributed_ucxx"],
}


@dataclass(frozen=True)
class Gpu:
    id: str
    """As CUDA_VISIBLE_DEVICES names it."""
    model: str
    memory_bytes: int

    @property
    def threads(self) -> int:
        return max(1, min(MOST_THREADS, self.memory_bytes // BYTES_PER_THREAD))


@dataclass(frozen=True)
class Findings:
    problem: str | None = None
    """Why no GPU can be used."""
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    libraries: tuple[str, ...] = ()
    """The optional ones that are there."""
    simulated: bool = False
    differences: dict[str, str | None] = field(default_factory=dict)
    """By step, where the backends were compared."""


def is_simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def visible_ids() -> list[str] | None:
    """None where every GPU is granted."""
    listed = os.environ.get(VISIBLE)
    return None if listed is None else [each.strip() for each in listed.split(",") if each.strip()]


def libraries() -> tuple[str, ...]:
    if is_simulated():  # These need a real device.
        return ()
    return tuple(name for name, modules in _OPTIONAL.items() if all(map(find_spec, modules)))


def obstacle() -> str | None:
    """What rules a GPU out at a glance, with nothing imported."""
    needed = {"numba_cuda": _NEEDED["numba_cuda"]} if is_simulated() else _NEEDED
    if lacking := [name for module, name in needed.items() if not find_spec(module)]:
        return f"{' and '.join(lacking)} {'is' if len(lacking) == 1 else 'are'} not installed"
    if visible_ids() == []:
        return f"{VISIBLE} is empty"
    return None


def glance() -> tuple[str | None, str]:
    """The obstacle, and a name for the GPU that this process would take."""
    return obstacle(), f"{os.uname().nodename} {(visible_ids() or ['0'])[0]}"


def examine() -> Findings:
    """Run array code and a kernel on this process's first GPU."""
    if problem := obstacle():
        return Findings(problem)
    try:
        from clickmill.backends.gpu import device

        cards = device.cards()
        device.try_out()
        ids = visible_ids() or list(map(str, range(len(cards))))
        gpus = tuple(Gpu(id_, *card) for id_, card in zip(ids, cards, strict=False))
        return Findings(None, gpus, device.driver_version(), libraries(), is_simulated())
    except Exception as error:  # Each library has errors of its own for a missing driver.
        return Findings(_explained(error))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".rstrip(".: ")


def _explained(error: Exception) -> str:
    if "cudaErrorInsufficientDriver" in str(error):
        return "there is no NVIDIA driver, or it is older than the installed CUDA libraries"
    if "cudaErrorNoDevice" in str(error):
        return "the NVIDIA driver shows no GPU"
    return f"a trial on the GPU failed ({first_line(error)})"


if __name__ == "__main__":
    findings = examine()
    if "--compare" in sys.argv and not findings.problem:
        from clickmill.backends.parity import compare

        findings = replace(findings, differences=compare())
    print(f"\n{msgspec.json.encode(findings).decode()}")
