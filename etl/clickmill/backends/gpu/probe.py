"""Finds out whether a GPU really works. CuPy imports without one, so that proves nothing.

`python -m clickmill.backends.gpu.probe [--compare]` prints the findings as a last line of JSON. A
client that may go on without a GPU looks in this way, so that it outlives a driver that crashes.
"""

import sys
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from clickmill.backends.gpu.devices import device_class, first_line, open_device
from clickmill.backends.gpu.environment import is_simulated, libraries, obstacle, visible_ids
from clickmill.backends.gpu.source import SPAN_BYTES, prepare_source


@dataclass(frozen=True)
class Gpu:
    id: str
    """As CUDA_VISIBLE_DEVICES names it."""
    model: str
    memory_bytes: int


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


def examine(*, with_trial: bool = True) -> Findings:
    """Lists this process's GPUs. The trial runs on the first one, and takes memory there."""
    if problem := obstacle():
        return Findings(problem)
    try:
        kind = device_class()
        cards = kind.cards()
        if with_trial:
            try_out(0)
        ids = visible_ids() or list(map(str, range(len(cards))))
        gpus = tuple(Gpu(id_, *card) for id_, card in zip(ids, cards, strict=False))
        return Findings(None, gpus, kind.driver_version(), libraries(), is_simulated())
    except Exception as error:  # Each library has errors of its own for a missing driver.
        return Findings(_explained(error))


def try_out(index: int) -> None:
    """Runs one of our kernels and a sort. That also starts CUDA and builds the other kernels."""
    device = open_device(index)
    with device.streaming():
        text = device.upload(np.frombuffer(b"\n\n".ljust(2 * SPAN_BYTES - 1) + b"\n", np.uint8))
        counts = device.xp.empty(2, np.int32)
        device.launch(prepare_source(), "count_newlines", 2, text, len(text), counts)
        found = device.download(counts[device.xp.argsort(counts)]).tolist()
    if found != [1, 2]:
        raise ArithmeticError(f"the sorted counts came out as {found}, and not as [1, 2]")


def _explained(error: Exception) -> str:
    if "cudaErrorInsufficientDriver" in str(error):
        return "there is no NVIDIA driver, or it is older than the installed CUDA libraries"
    if "cudaErrorNoDevice" in str(error):
        return "the NVIDIA driver shows no GPU"
    return f"a trial on the GPU failed ({first_line(error)})"


if __name__ == "__main__":
    findings = examine()
    if "--compare" in sys.argv and not findings.problem:
        from clickmill.backends import GPU, BackendSettings, parity

        findings = replace(findings, differences=parity.diagnose(BackendSettings(GPU)))
    print(f"\n{msgspec.json.encode(findings).decode()}")
