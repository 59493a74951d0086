"""Builds NVTabular's Python environment in the cache folder, the first time that it is needed.

NVTabular cannot share clickmill's environment, because it needs pandas 1.5 and Dask 2023.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from clickmill.caches import cache_folder
from clickmill.errors import ResourceError

PINS = Path(__file__).with_name("pins.txt")
"""The packages to install.

The cache folder's name includes this file's hash, so any edit leads to a new environment.
"""
PYTHONS = "3.11", "3.10"
"""The Python versions that the environment can be built on, in the order of the PATH search."""

_INTERPRETER = "bin/python"
_PYTHON_HINT = "or name an interpreter that has NVTabular with --nvtabular-python."


def isolated_variables() -> dict[str, str]:
    """Returns the environment variables, without those that lead to another Python's packages."""
    excluded = "PYTHONPATH", "PYTHONHOME"
    return {name: value for name, value in os.environ.items() if name not in excluded}


def built_python(log_path: Path, log_info: Callable[[str], None]) -> Path:
    """Returns the environment's interpreter, after building the environment if it is missing.

    The output of venv and pip is appended to `log_path`.
    """
    pins_hash = hashlib.sha256(PINS.read_bytes()).hexdigest()[:16]
    folder = cache_folder(f"nvtabular-{pins_hash}")
    if folder is None:
        raise ResourceError(
            f"No cache folder can hold NVTabular's environment.\nSet XDG_CACHE_HOME, {_PYTHON_HINT}"
        )
    venv = folder / "venv"
    if not (venv / _INTERPRETER).exists():
        base_python = _find_base_python()
        log_info(f"Building NVTabular's environment in {venv}. That is needed only once.")
        _build(base_python, venv, log_path)
    return venv / _INTERPRETER


def _build(base_python: str, venv: Path, log_path: Path) -> None:
    """Builds the environment under a temporary name, so that no job ever finds half of it."""
    with tempfile.TemporaryDirectory(dir=venv.parent) as temporary_folder:
        new_venv = Path(temporary_folder, "venv")
        _run_build_step([base_python, "-m", "venv", new_venv], log_path)
        _run_build_step(
            [new_venv / _INTERPRETER, "-m", "pip", "install", "--no-deps", "--requirement", PINS],
            log_path,
        )
        if not (venv / _INTERPRETER).exists():  # Otherwise another job has finished first.
            # An old environment may still be there, if its base interpreter was uninstalled.
            shutil.rmtree(venv, ignore_errors=True)
            new_venv.rename(venv)


def _find_base_python() -> str:
    """Returns this interpreter if its version is in PYTHONS, or else such a one on the PATH."""
    for name in sys.executable, *(f"python{version}" for version in PYTHONS):
        path = shutil.which(name)
        if path is None:
            continue
        command = [path, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
        if subprocess.run(command, capture_output=True, text=True).stdout.strip() in PYTHONS:
            return path
    raise ResourceError(
        "NVTabular needs Python 3.10 or 3.11, and neither is on the PATH.\n"
        f"Install one, {_PYTHON_HINT}"
    )


def _run_build_step(command: list[str | Path], log_path: Path) -> None:
    with log_path.open("ab") as log:
        status = subprocess.call(command, stdout=log, stderr=log, env=isolated_variables())
    if status != 0:
        raise ResourceError(
            f"NVTabular's environment could not be built: see {log_path}.\n"
            f"Check that pip reaches a package index, {_PYTHON_HINT}"
        )
