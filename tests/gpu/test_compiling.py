"""The simulator takes any Python. This proves that the kernels are CUDA code."""

import os
import re
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import pytest

import clickmill

# Numba asks the driver for the card's capability as soon as a kernel calls a device function.
COMPILE = """
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from numba import cuda
from clickmill.backends.gpu import kernels
for capability in (8, 0), (9, 0):
    card = SimpleNamespace(compute_capability=capability)
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: card):
        for name, kernel in vars(kernels).items():
            if isinstance(kernel, kernels.Kernel):
                ptx, _ = cuda.compile_ptx(kernel.function, kernel.signature, cc=capability)
                Path(sys.argv[1], f"{name}.sm_{capability[0]}0.ptx").write_text(ptx)
"""
FLOAT_KERNELS = "nearest", "assign_and_sum"


def test_every_kernel_assembles_for_a100_and_h100(tmp_path, is_real):
    if is_real:
        pytest.skip("the other tests compile them for this very GPU")
    variables = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    subprocess.check_call([sys.executable, "-c", COMPILE, tmp_path], env=variables)
    source = Path(clickmill.__file__).with_name("backends") / "gpu/kernels.py"
    made = list(tmp_path.glob("*.ptx"))
    assert len(made) == 2 * source.read_text().count("\n@_kernel(") > 0
    [ptxas] = [file.locate() for file in files("nvidia-cuda-nvcc-cu12") if file.name == "ptxas"]
    for path in made:
        name, target, _ = path.name.split(".")
        command = [ptxas, "-v", f"-arch={target}", path, "-o", tmp_path / "kernel.cubin"]
        report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        assert "Compiling entry function" in report
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        # Mixing signed and unsigned integers makes Numba use floats, which would lose bits.
        assert (name in FLOAT_KERNELS) == bool(re.search(r"\.f(32|64)\b", path.read_text())), name
