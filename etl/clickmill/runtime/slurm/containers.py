"""This module builds the arguments between srun and clickmill that run a rank in a container."""

import os
from collections.abc import Iterable
from pathlib import Path

from clickmill.errors import UsageError

APPTAINER = "apptainer"
PYXIS = "pyxis"
_UNMOUNTABLE_CHARACTERS = {APPTAINER: ",:\n", PYXIS: ",:\n\t "}
"""The characters that each runtime takes for separators in a list of mounts."""


def runtime_for(image: str) -> str:
    """Returns the default container runtime. Pyxis gets registry names and .sqsh files."""
    if image.endswith(".sif") or "://" in image or os.path.isdir(image):
        return APPTAINER
    return PYXIS


def container_prefix(image: str, runtime: str, folders: Iterable[Path], *, gpus: bool) -> list[str]:
    """Returns the srun arguments that run the command after them in the image.

    The current directory and `folders` are mounted under their own paths. The image's entry point
    is not run.
    """
    mounts = _outermost({Path.cwd(), *folders})
    for path in mounts:
        if set(str(path)) & set(_UNMOUNTABLE_CHARACTERS[runtime]):
            raise UsageError(
                f"{runtime} cannot mount {path}, because of a character in its name.\n"
                "Name a folder above it with --mount, or rename it."
            )
    binds = ",".join(f"{path}:{path}" for path in mounts)
    workdir = str(Path.cwd())
    if os.path.exists(image):
        image = os.path.abspath(image)
    if runtime == PYXIS:
        return [
            f"--container-image={image}",
            f"--container-mounts={binds}",
            f"--container-workdir={workdir}",
        ]
    command = ["apptainer", "exec", "--no-privs"]
    if gpus:
        command.append("--nv")
    return [*command, "--bind", binds, "--pwd", workdir, image]


def _outermost(folders: set[Path]) -> list[Path]:
    """Returns the folders that are not inside another. The root is never mounted."""
    folders = folders - {Path(os.sep)}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
