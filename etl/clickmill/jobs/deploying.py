"""`serve`, `publish` and `rollback`. None takes the workspace's lease, so training can go on."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from clickmill.errors import UsageError, WorkspaceError, require_extra
from clickmill.jobs.results import PublishResult, RollbackResult
from clickmill.models import versions
from clickmill.models.stored import EMBEDDINGS, Model
from clickmill.runtime.granted import granted_cores
from clickmill.runtime.progress import Progress
from clickmill.serving.settings import ServeSettings
from clickmill.workspace.layout import MODELS

CORES_PER_WORKER = 4
WRITE_KEYS, WRITE_SECONDS = 1 << 14, 30


def run_serve(root: Path, options: Mapping[str, Any]) -> None:
    require_extra(
        "serve",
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
    workers = given.setdefault("workers", max(1, granted_cores() // CORES_PER_WORKER))
    run_server(
        ServeSettings(str(root / MODELS), threads=max(1, granted_cores() // workers), **given)
    )


def run_publish(root: Path, options: Mapping[str, Any]) -> PublishResult:
    require_extra("serve", "redis")
    from clickmill.serving.store import Layout, Store

    began, folder, removes = time.monotonic(), root / MODELS, options.get("remove", False)
    names = [options["model"]] if "model" in options else versions.names_in(folder)
    if removes and "model" not in options:
        raise UsageError("--remove needs the version to remove, as --model NAME/VERSION.")
    if not names:
        raise WorkspaceError(f"There is no model in {folder}.\nRun `clickmill train` first.")
    models = [
        versions.find_model(folder, name).check(with_embeddings=not removes) for name in names
    ]
    progress = Progress(quiet=options.get("quiet", False))
    with closing(Store(options["store"], WRITE_SECONDS)) as store:
        for model in models:
            layout = Layout(model)
            if removes:
                store.mark(layout, is_complete=False)
            with progress.stage(f"{model.folder.parent.name}/{model.folder.name}", [1]) as stage:
                for first in range(0, layout.keys, WRITE_KEYS):
                    keys = range(first, min(first + WRITE_KEYS, layout.keys))
                    store.delete(layout, keys) if removes else store.write(
                        layout, keys, model.embeddings
                    )
                    stage.update(
                        0, min(layout.rows, keys.stop * layout.key_rows), keys.stop / layout.keys
                    )
            if not removes:
                store.mark(layout, is_complete=True)
        if not store.await_replicas():
            progress.warn(
                "Some replicas have not caught up, so a failover now would lose embeddings."
            )
    return PublishResult(
        rows=sum(model.shape.matrix[0] for model in models),
        models=tuple(model.folder for model in models),
        store=store.name,
        removed=removes,
        reused=False,
        seconds=time.monotonic() - began,
    )


def run_rollback(root: Path, options: Mapping[str, Any]) -> RollbackResult:
    began, name = time.monotonic(), options["model"]
    if name not in versions.names_in(root / MODELS):
        raise versions.unknown_model(root / MODELS, name)
    folder = root / MODELS / name
    if (target := options.get("to")) is None:
        sound = (
            n for n in reversed(versions.standing_versions(folder)) if _is_sound(folder / str(n))
        )
        _, target = next(sound, None), next(sound, None)
        if target is None:
            raise UsageError(
                f"{name} has no earlier version to go back to.\n"
                "Name one with --to, or train another."
            )
    Model(folder / str(target)).check(with_embeddings=False)
    newer = [number for number in versions.versions_of(folder) if number > target]
    versions.set_withdrawn(folder, {*versions.withdrawn_versions(folder), *newer} - {target})
    return RollbackResult(
        name=name,
        version=target,
        path=folder / str(target),
        withdrawn=tuple(newer),
        reused=False,
        seconds=time.monotonic() - began,
    )


def _is_sound(folder: Path) -> bool:
    """Where a store holds the embeddings, their file may be left out."""
    with suppress(WorkspaceError):
        return bool(Model(folder).check(with_embeddings=(folder / EMBEDDINGS).exists()))
    return False


def _token_in(path: Path) -> str:
    with suppress(OSError, UnicodeDecodeError):
        if len(words := path.read_text().split()) == 1:
            return words[0]
    raise UsageError(f"--token-file {path} must be a readable file with one word in it.")
