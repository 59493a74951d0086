"""Compiled kernels are cached safely outside the install, and stay within their arrays."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import clickmill

# One small module of kernels, loaded without the rest of its package, keeps these tests short.
LOAD_KERNEL = """
import sys, types, clickmill.backends
name = "clickmill.backends.cpu"
package = sys.modules[name] = types.ModuleType(name)
package.__path__ = [clickmill.backends.__path__[0] + "/cpu"]
from clickmill.backends.cpu.counting import bit_packing as bits
bits._unpack._load()
print(sum(bits._unpack.stats.cache_misses.values()))
"""


def compilations(**variables):
    environment = {
        k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    environment |= {name: str(value) for name, value in variables.items()}
    return int(subprocess.check_output([sys.executable, "-Bc", LOAD_KERNEL], env=environment))


@pytest.fixture
def install(tmp_path):
    source = Path(clickmill.__file__).parent
    shutil.copytree(
        source, tmp_path / "site/clickmill", ignore=shutil.ignore_patterns("__pycache__")
    )
    return tmp_path / "site"


@pytest.mark.slow
def test_kernels_are_cached_outside_the_install_even_without_a_home(install, tmp_path):
    before = sorted(install.rglob("*"))
    where = {"PYTHONPATH": install, "HOME": os.devnull, "TMPDIR": tmp_path}
    assert [compilations(**where), compilations(**where)] == [1, 0]
    assert sorted(install.rglob("*")) == before


@pytest.mark.extended
def test_damaged_cache_and_changed_helper_each_cost_one_compilation(install, tmp_path):
    where = {"PYTHONPATH": install, "HOME": tmp_path}
    assert compilations(**where) == 1
    for entry in tmp_path.rglob("*.nb?"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert [compilations(**where), compilations(**where)] == [1, 0]
    with (install / "clickmill/backends/cpu/intrinsics.py").open("a") as source:
        source.write("# changed\n")
    assert compilations(**where) == 1


@pytest.mark.slow
def test_kernels_stay_within_their_arrays():
    names = "test_kernels.py", "test_fuzzing.py", "test_parquet_pages.py"
    tests = [Path(__file__).with_name(name) for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["-m", "not fuzz", *tests]
    found = subprocess.run(
        command, env=os.environ | {"NUMBA_BOUNDSCHECK": "1"}, capture_output=True
    )
    assert found.returncode == 0, found.stdout.decode()
