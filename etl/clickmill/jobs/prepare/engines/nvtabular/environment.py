"""Builds NVTabular's environment, once. It cannot share ours: it needs pandas 1.5 and Dask 2023."""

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
PYTHONS = "3.11", "3.10"

_OR_NAME_ONE = "or name an interpreter that has NVTabular with --nvtabular-python."


def own_variables() -> dict[str, str]:
    """Without those that would lead an interpreter to another one's packages."""
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}


def built_python(log: Path, say: Callable[[str], None]) -> Path:
    folder = cache_folder(f"nvtabular-{hashlib.sha256(PINS.read_bytes()).hexdigest()[:16]}")
    if folder is None:
        raise ResourceError(
            f"No cache folder can hold NVTabular's environment.\nSet XDG_CACHE_HOME, {_OR_NAME_ONE}"
        )
    environment = folder / "venv"
    if not (environment / "bin/python").exists():
        base = _base_python()
        say(f"Building NVTabular's environment in {environment}. That is needed only once.")
        # Under another name until it is whole: a stop or a second job must not find half of it.
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            python, install = Path(draft, "venv/bin/python"), "install --no-deps --requirement"
            _run([base, "-m", "venv", python.parent.parent], log)
            _run([python, "-m", "pip", *install.split(), PINS], log)
            if not (environment / "bin/python").exists():
                shutil.rmtree(environment, ignore_errors=True)  # Its Python was removed.
                python.parent.parent.rename(environment)
    return environment / "bin/python"


def _base_python() -> str:
    names = [sys.executable, *(f"python{version}" for version in PYTHONS)]
    for path in filter(None, map(shutil.which, names)):
        asking = [path, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
        if subprocess.run(asking, capture_output=True, text=True).stdout.strip() in PYTHONS:
            return path
    raise ResourceError(
        "NVTabular needs Python 3.10 or 3.11, and neither is on the PATH.\n"
        f"Install one, {_OR_NAME_ONE}"
    )


def _run(command: list[str | Path], log: Path) -> None:
    with log.open("ab") as file:
        if subprocess.call(command, stdout=file, stderr=file, env=own_variables()):
            raise ResourceError(
                f"NVTabular's environment could not be built: see {log}.\n"
                f"Check that pip reaches a package index, {_OR_NAME_ONE}"
            )
