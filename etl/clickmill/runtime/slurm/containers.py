"""What to put between srun and clickmill, so that a rank runs in a container."""

import os
from collections.abc import Iterable
from pathlib import Path

from clickmill.errors import UsageError

APPTAINER, PYXIS = "apptainer", "pyxis"


def runtime_for(image: str) -> str:
    """Pyxis takes a registry's names and .sqsh files."""
    return APPTAINER if image.endswith(".sif") or "://" in image or os.path.isdir(image) else PYXIS


def container_prefix(image: str, runtime: str, folders: Iterable[Path], *, gpus: bool) -> list[str]:
    """Each folder keeps its path inside. The image's entry point is not run."""
    mounts = _outermost({Path.cwd(), *folders})
    for path in mounts:
        if set(str(path)) & set(",:\n" if runtime == APPTAINER else ",:\n\t "):
            raise UsageError(
                f"{runtime} cannot mount {path}, for a character in its name.\n"
                "Name a folder above it with --mount, or rename it."
            )
    binds, here = ",".join(f"{path}:{path}" for path in mounts), str(Path.cwd())
    image = os.path.abspath(image) if os.path.exists(image) else image
    if runtime == PYXIS:
        options = {"image": image, "mounts": binds, "workdir": here}
        return [f"--container-{name}={value}" for name, value in options.items()]
    return [
        "apptainer",
        "exec",
        "--no-privs",
        *["--nv"] * gpus,
        "--bind",
        binds,
        "--pwd",
        here,
        image,
    ]


def _outermost(folders: set[Path]) -> list[Path]:
    folders = folders - {Path(os.sep)}
    return sorted(folder for folder in folders if not folders & set(folder.parents))
