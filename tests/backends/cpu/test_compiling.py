"""Compiled kernels are cached safely outside the install, and stay within their arrays."""

import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import clickmill
from clickmill.backends.cpu.jit import background, cache
from clickmill.backends.cpu.jit.kernels import Kernel

# This program calls a small kernel, and prints how often it was told of a compilation.
CALL_KERNEL = """
import sys, numpy as np
from clickmill.backends import host
from clickmill.backends.notices import announcing_compilation
messages = []
with announcing_compilation(messages.append):
    assert bytes(host().format_hashes(np.array([171], np.uint32))) == b"000000ab"
assert ("numba" in sys.modules) == bool(messages)
print(len(messages))
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"


def run(program, **variables):
    environment = {
        k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.check_output([sys.executable, "-Bc", program], env=environment, text=True)


def compilations(**variables):
    return int(run(CALL_KERNEL, **variables))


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
def test_only_a_change_that_a_kernel_can_depend_on_costs_a_compilation(install, tmp_path):
    where = {"PYTHONPATH": install, "HOME": tmp_path}
    assert compilations(**where) == 1
    changes = {"backends/cpu/embeddings.py": 0, "backends/cpu/intrinsics.py": 1, "schema.py": 1}
    for name, expected in changes.items():
        with (install / "clickmill" / name).open("a") as source:
            source.write("# changed\n")
        assert compilations(**where) == expected, name
    assert compilations(**where, NUMBA_CPU_NAME="generic") == 1
    (tmp_path / ".numba_config.yaml").write_text("opt: 1")
    assert int(run(f"import os; os.chdir('{tmp_path}')" + CALL_KERNEL, **where)) == 1


@pytest.mark.slow
def test_full_disk_loses_the_cache_but_not_the_result(tmp_path):
    assert int(run(FULL_DISK + CALL_KERNEL, HOME=tmp_path)) == 1
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".lock"}


@pytest.mark.slow
def test_kernels_run_where_no_folder_is_writable():
    program = FULL_DISK.replace("100", "0") + CALL_KERNEL
    assert int(run(program, HOME=os.devnull)) == 1


@pytest.mark.slow
def test_code_from_before_an_upgrade_is_not_stored_for_later_processes(install, tmp_path):
    upgrade = """
import clickmill.schema
with open(clickmill.schema.__file__, "a") as source:
    source.write("# changed")
"""
    where = {"PYTHONPATH": install, "HOME": tmp_path}
    one_core = "import os; os.sched_getaffinity = lambda _: {0}"  # No other process compiles.
    assert int(run(one_core + upgrade + CALL_KERNEL, **where)) == 1
    assert [compilations(**where), compilations(**where)] == [1, 0]


@pytest.mark.slow
def test_child_that_is_forked_during_a_compilation_can_call_kernels(tmp_path):
    program = """
import multiprocessing, threading, numpy as np
from clickmill.backends import host
from clickmill.backends.cpu.jit import kernels
call = lambda: host().format_hashes(np.array([171], np.uint32))
thread = threading.Thread(target=call)
thread.start()
while thread.is_alive() and not kernels._loading_lock.locked():
    thread.join(0.001)
child = multiprocessing.get_context("fork").Process(target=call, daemon=True)
child.start()
child.join(60)
print(child.exitcode)
"""
    assert run(program, HOME=tmp_path) == "0\n"


def test_damaged_or_misnamed_entry_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    cache.write("entry", b"machine code")
    assert cache.read("entry") == b"machine code"
    content = (tmp_path / "entry").read_bytes()
    (tmp_path / "other").write_bytes(content)
    assert cache.read("other") is None
    for damaged in b"", content[:-1], content[:-1] + b"!":
        (tmp_path / "entry").write_bytes(damaged)
        assert cache.read("entry") is None


@pytest.mark.slow
def test_other_processes_fill_the_cache_and_skip_what_is_locked(tmp_path):
    program = """
import os, sys
from clickmill.backends.cpu.jit import background, cache
from clickmill.backends.cpu.text import formatting
os.sched_getaffinity = lambda _: {0, 1}
names = [k.variants[0].name for k in (formatting._format_lines, formatting._format_hashes)]
with cache.try_lock(names[0]):
    background.start(names)
    background._reapers[0].join()
print([cache.read(name) is not None for name in names], "numba" in sys.modules)
"""
    assert run(program, HOME=tmp_path) == "[False, True] False\n"


@pytest.mark.slow
def test_bounds_check_raises_and_the_programs_own_numba_still_works(tmp_path):
    program = """
import numba, numpy as np, pytest
from clickmill.backends.cpu.counting.bit_packing import _find_first_rows
with pytest.raises(RuntimeError, match="_find_first_rows raised an exception"):
    _find_first_rows(np.array([1], np.uint32), np.zeros(1, np.int64))
print(numba.njit(lambda count: max(np.arange(count)[-1], 1))(4))
"""
    assert run(program, HOME=tmp_path, NUMBA_BOUNDSCHECK=1) == "3\n"


@pytest.mark.parametrize(
    "name", [*background.READER_MODULES, *background.LATER_MODULES, *background.LOG_MODULES]
)
def test_modules_that_are_compiled_ahead_have_kernels(name):
    module = import_module(f"clickmill.backends.cpu.{name}")
    kernels = [value for value in vars(module).values() if isinstance(value, Kernel)]
    assert module.__name__ in {kernel.function.__module__ for kernel in kernels}


@pytest.mark.extended
def test_kernels_stay_within_their_arrays():
    names = "test_kernels.py", "test_kmeans_kernels.py", "test_fuzzing.py", "test_parquet_pages.py"
    tests = [Path(__file__).with_name(name) for name in names]
    tests.append(Path(__file__).with_name("test_text_kernels.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["-m", "not fuzz", *tests]
    found = subprocess.run(
        command, env=os.environ | {"NUMBA_BOUNDSCHECK": "1"}, capture_output=True
    )
    assert found.returncode == 0, found.stdout.decode()
