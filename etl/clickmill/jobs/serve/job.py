"""`serve`, `publish` and `rollback`. None takes the workspace's lease, so training can go on."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from clickmill.errors import UsageError, WorkspaceError, require_extra
from clickmill.models.hard_links import replace_hard_links
from clickmill.runtime.allocation import granted_cores
from clickmill.runtime.progress import Progress
from clickmill.serving.settings import ServeSettings
from clickmill.workspace.layout import MODELS

CORES_PER_WORKER = 4
WRITE_KEYS, WRITE_SECONDS = 1 << 14, 30


def run_serve(root: Path, options: Mapping[str, Any]) -> None:
    require_extra(
        "serve",
        "httptools",
        "onnx",
        "onnxruntime",
        "prometheus_client",
        "uvicorn",
        *["redis"] * ("store" in options),
    )
    from clickmill.serving.server import run_server

    if not root.is_dir():
        raise WorkspaceError(
            f"There is no folder {root}.\nGive the workspace with the models as --base-dir."
        )
    given = {
        name: options[name] for name in {f.name for f in fields(ServeSettings)} & options.keys()
    }
    if "token_file" in options:
        given["token"] = _token_in(Path(options["token_file"]))
    if "store" in options:
        from clickmill.serving.store import Store

        Store(options["store"], WRITE_SECONDS)  # A wrong address is told once, and at once.
    replace_hard_links(root / MODELS, Progress(quiet=True).warn)
    workers = given.setdefault("workers", max(1, granted_cores() // CORES_PER_WORKER))
    run_server(
        ServeSettings(str(root / MODELS), threads=max(1, granted_cores() // workers), **given)
    )


def _token_in(path: Path) -> str:
    with suppress(OSError, UnicodeDecodeError):
        if len(words := path.read_text().split()) == 1:
            return words[0]
    raise UsageError(f"--token-file {path} must be a readable file with one word in it.")
