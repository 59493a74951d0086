"""This module finds out whether a GPU really works. Importing CuPy succeeds even without one.

`python -m clickmill.backends.gpu.probe` prints the result as JSON, on the last line of its output.
A client that could fall back to the CPU probes in such a child process, so that it survives a
driver that crashes. With `--compare`, the GPU backend is also checked against the CPU backend.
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
    """A GPU that the probe has found."""

    id: str
    """The GPU's index or UUID, as CUDA_VISIBLE_DEVICES would name it."""
    model: str
    memory_bytes: int


@dataclass(frozen=True)
class ProbeResult:
    """The result of probing the GPUs that one process can see."""

    problem: str | None = None
    """The reason why no GPU can be used, or None if one can."""
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    """The newest CUDA version that the driver supports."""
    libraries: tuple[str, ...] = ()
    """The optional RAPIDS libraries that are installed."""
    simulated: bool = False
    """This is true if the GPUs are those of the host build."""
    differences: dict[str, str | None] = field(default_factory=dict)
    """For each step that `--compare` ran, how the backends differ, or None if they agree."""


def examine(*, with_trial: bool = True) -> ProbeResult:
    """Returns the GPUs that this process can see, or the reason why it can use none.

    If `with_trial` is set, a smoke test runs on the first GPU, which allocates memory there.
    """
    if problem := obstacle():
        return ProbeResult(problem)
    try:
        device_type = device_class()
        listed = device_type.list_gpus()
        if with_trial:
            smoke_test(0)
        ids = visible_ids()
        if not ids:
            ids = [str(index) for index in range(len(listed))]
        gpus = tuple(
            Gpu(gpu_id, model, memory_bytes)
            for gpu_id, (model, memory_bytes) in zip(ids, listed, strict=False)
        )
        return ProbeResult(
            gpus=gpus,
            driver=device_type.driver_version(),
            libraries=libraries(),
            simulated=is_simulated(),
        )
    except Exception as error:  # Each library has errors of its own for a missing driver.
        return ProbeResult(_describe_failure(error))


def smoke_test(index: int) -> None:
    """Runs a kernel and a sort on a GPU, and raises an error if the result is wrong.

    This also serves as a warm-up, since it initializes CUDA and compiles the kernels of `prepare`.
    """
    device = open_device(index)
    with device.streaming():
        # The text is two spans long. The first span has two newlines, and the second has one.
        text = device.upload(np.frombuffer(b"\n\n".ljust(2 * SPAN_BYTES - 1) + b"\n", np.uint8))
        counts = device.xp.empty(2, np.int32)
        device.launch(prepare_source(), "count_newlines", 2, text, len(text), counts)
        result = device.download(counts[device.xp.argsort(counts)]).tolist()
    if result != [1, 2]:
        raise ArithmeticError(f"the sorted counts are {result}, but should be [1, 2]")


def _describe_failure(error: Exception) -> str:
    """Returns the reason for a failed probe, as a clause for a longer message."""
    if "cudaErrorInsufficientDriver" in str(error):
        return "there is no NVIDIA driver, or it is older than the installed CUDA libraries"
    if "cudaErrorNoDevice" in str(error):
        return "the NVIDIA driver reports no GPU"
    return f"a trial on the GPU failed ({first_line(error)})"


if __name__ == "__main__":
    findings = examine()
    if "--compare" in sys.argv and not findings.problem:
        from clickmill.backends import GPU, BackendSettings, parity

        findings = replace(findings, differences=parity.diagnose(BackendSettings(GPU)))
    print(f"\n{msgspec.json.encode(findings).decode()}")
