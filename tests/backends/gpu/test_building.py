"""The kernels are CUDA code, and sanitizers find no fault in their threaded host build."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

import pytest

from clickmill.backends.gpu.source import kmeans_source, prepare_source
from tests.support.commands import clickmill_command
from tests.support.strict_device import signatures

ROOT = Path(__file__).parents[3]

# This script plants a fault in the kernels' source, and then launches every kernel.
PLANT = """
from clickmill.backends.gpu import source
right = source.kernel_file
source.kernel_file = lambda name: right(name).replace({old!r}, {new!r})
from tests.support.every_kernel import main
main()
"""
FAULTS = {
    "address": ("if (row >= rows) continue;", "if (row > rows) continue;", "heap-buffer-overflow"),
    "thread": ("atomicAdd(&table[slot].tally, tally);", "table[slot].tally += tally;", "data race"),
}


@pytest.fixture(autouse=True)
def _without_a_card(is_real):
    if is_real:
        pytest.skip("the other tests build the kernels for this very GPU")


@pytest.fixture(scope="module")
def nvrtc():
    try:
        found = {file.name: file.locate() for file in files("nvidia-cuda-nvrtc-cu12")}
    except PackageNotFoundError:
        pytest.skip("needs NVRTC, from the dev extra")
    [builtins] = [path for name, path in found.items() if re.match(r"libnvrtc-builtins\.so", name)]
    ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(found["libnvrtc.so.12"]))


def build(nvrtc, source, target):
    """Returns whether NVRTC made machine code of the source, with CuPy's options, and its log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    options = [f"-arch={target}".encode(), b"-ftz=true", b"--ptxas-options=-v"]
    status = nvrtc.nvrtcCompileProgram(program, 3, (ctypes.c_char_p * 3)(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status == 0, log.value.decode()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("columns", [None, 1, 13])
def test_nvrtc_builds_every_kernel_without_spills(nvrtc, target, columns):
    source = kmeans_source(columns) if columns else prepare_source()
    is_built, log = build(nvrtc, source, target)
    assert is_built, log
    assert "warning" not in log
    assert set(re.findall(r"Compiling entry function '(\w+)'", log)) == signatures(source).keys()
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert max(map(int, re.findall(r"Used (\d+) registers", log))) * 256 <= 65_536


def test_nvrtc_would_refuse_host_code(nvrtc):
    is_built, log = build(nvrtc, prepare_source().replace("__popc", "host_popcount"), "sm_90")
    assert not is_built
    assert "cross_products.cu" in log


def test_missing_compiler_is_a_plain_error(synthetic, tmp_path):
    options = "--base-dir", tmp_path, "--backend", "gpu"
    ran = clickmill_command(
        "stats", *synthetic(3000), *options, status=1, env={"CXX": "no-such-c++"}
    )
    assert "no-such-c++ does not start" in ran.stderr
    assert "name one in CXX" in ran.stderr


def under_sanitizer(kind, *arguments):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    runtime = subprocess.check_output(["g++", f"-print-file-name=lib{kind[0]}san.so"], text=True)
    variables = {
        "CXX": "env -u LD_PRELOAD g++",
        "CXXFLAGS": f"-g -O1 -DHOST_THREADS=4 -fsanitize={kind}",
        "LD_PRELOAD": f"{runtime.strip()} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # The sanitizers of older compilers fail now and then where addresses are randomized widely.
    preload = [f"{name}={value}" for name, value in variables.items()]
    command = ["setarch", os.uname().machine, "-R", "env", *preload, sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAULTS)
def test_sanitizer_finds_nothing_in_the_threaded_build_but_a_planted_fault(kind):
    ran = under_sanitizer(kind, "-m", "tests.support.every_kernel")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "kernels agree with the CPU" in ran.stdout
    old, new, words = FAULTS[kind]
    planted = under_sanitizer(kind, "-c", PLANT.format(old=old, new=new))
    assert words in planted.stderr, planted.stdout + planted.stderr
