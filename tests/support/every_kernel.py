"""This program launches every kernel on small inputs, and compares the results with the CPU's.

The sanitizers run it as `python -m tests.support.every_kernel [--no-pool]`. With
`--no-pool`, CuPy allocates each array by itself, so that an overrun does not land in its pool.
"""

import sys

import numpy as np

from clickmill.backends import GPU, BackendSettings, host, parity
from clickmill.backends.gpu.environment import is_simulated
from clickmill.backends.gpu.source import kmeans_source, prepare_source
from clickmill.criteo import CRITEO
from tests.support.strict_device import signatures

MANY_CENTERS = 300
"""A number of centers that is too large to fit in the GPU's shared memory."""


def sums_of_many_centers(backend):
    """Returns the per-cluster sums of one Lloyd pass over fixed random rows."""
    random, columns = np.random.default_rng(0), len(CRITEO.dense)
    rows = random.integers(-9, 9, (columns, 1001)).astype(np.float32)
    centers = random.integers(-3, 3, (MANY_CENTERS, columns)).astype(float)
    with backend.task_context():
        lloyd = backend.lloyd_pass(centers, np.array([[0.0] * columns, [2.0**30] * columns]))
        lloyd.add(backend.load_matrix(host().matrix(host().tile(rows))))
        return lloyd.sums()


def main():
    """Exits with status 1 if a kernel disagrees with the CPU or was never launched."""
    if "--no-pool" in sys.argv and not is_simulated():
        import cupy

        cupy.cuda.set_allocator(None)
    settings, launched = BackendSettings(GPU), set()
    device = settings.load().device
    launch = device.launch

    def noting(source, name, *arguments):
        launched.add(name)
        launch(source, name, *arguments)

    device.launch = noting
    differences = parity.compare(settings, parity.CUPY_STEPS)
    faults = [f"{step}: {difference}" for step, difference in differences.items() if difference]
    if not np.array_equal(sums_of_many_centers(settings.load()), sums_of_many_centers(host())):
        faults.append(f"The sums of {MANY_CENTERS} clusters differ.")
    kernels = signatures(prepare_source()) | signatures(kmeans_source(1))
    faults += [f"{name} was not launched." for name in kernels.keys() - launched]
    print("\n".join(faults) or f"All {len(kernels)} kernels agree with the CPU.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
