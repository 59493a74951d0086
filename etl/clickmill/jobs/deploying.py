"""`serve`, `publish` and `rollback`. None takes the workspace's lease, so training can go on."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from clickmill.errors import ClickmillError, UsageError, WorkspaceError, require_extra
from clickmill.jobs.results import PublishResult, RollbackResult
from clickmill.models import versions
from clickmill.models.hard_links import replace_hard_links
from clickmill.models.stored import Model
from clickmill.runtime.granted import granted_cores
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


def run_publish(root: Path, options: Mapping[str, Any]) -> PublishResult:
    require_extra("serve", "redis")
    from clickmill.serving.store import Layout, Store

    began, folder, removes = time.monotonic(), root / MODELS, options.get("remove", False)
    names = [options["model"]] if "model" in options else versions.names_in(folder)
    if removes and not versions.VERSION.fullmatch(Path(options.get("model", "")).name):
        raise UsageError("--remove needs the version to remove, as --model NAME/VERSION.")
    if not names:
        raise WorkspaceError(f"There is no model in {folder}.\nRun `clickmill train` first.")
    models = [
        versions.find_model(folder, name).check(with_embeddings=not removes) for name in names
    ]
    progress = Progress(quiet=options.get("quiet", False))
    if removes:
        _refuse_shared_keys(folder, models[0])
    replace_hard_links(folder, progress.warn)
    with closing(Store(options["store"], WRITE_SECONDS)) as store:
        if not removes:
            store.check_eviction()
        for model in models:
            layout = Layout(model)
            if removes:
                store.mark(layout, is_complete=False)
                if _is_in_use(model):
                    progress.warn("That version is the one in use, so servers will answer 503.")
            with progress.stage(f"{model.folder.parent.name}/{model.folder.name}", [1]) as stage:
                for first in range(0, layout.keys, WRITE_KEYS):
                    keys = range(first, min(first + WRITE_KEYS, layout.keys))
                    rows = min(layout.rows, keys.stop * layout.key_rows)
                    if removes:
                        store.delete(layout, keys)
                    else:
                        vectors = model.read_embeddings(first * layout.key_rows, rows)
                        store.write(layout, keys, vectors)
                    stage.update(0, rows, keys.stop / layout.keys)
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
    target, store = options.get("to"), options.get("store")
    if target is None:
        standing = reversed(versions.standing_versions(folder))
        usable = (number for number in standing if not _hindrance(folder / str(number), store))
        _, target = next(usable, None), next(usable, None)
        if target is None:
            raise UsageError(
                f"{name} has no earlier version that can be served.\n"
                "Name one with --to to learn why, or train another."
            )
    elif hindrance := _hindrance(folder / str(target), store):
        raise hindrance
    replace_hard_links(root / MODELS, Progress(quiet=True).warn)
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


def _hindrance(folder: Path, url: str | None) -> WorkspaceError | None:
    """Why a server would skip this version. With a store, it needs no file of embeddings."""
    try:
        model = Model(folder).check(with_embeddings=not url)
    except WorkspaceError as error:
        return error
    if not url:
        return None
    require_extra("serve", "redis")
    from clickmill.serving.store import Layout, Store

    with closing(Store(url, WRITE_SECONDS)) as store:
        remedy = f"Run `clickmill publish --model {folder.parent.name}/{folder.name}` first."
        lack = WorkspaceError(f"The store at {store.name} does not hold that version.\n{remedy}")
        return None if store.holds(Layout(model)) else lack


def _refuse_shared_keys(models: Path, removed: Model) -> None:
    """Copies of a version share their keys in a store, so removing one removes all."""
    for name in versions.names_in(models):
        try:
            in_use = versions.find_model(models, name)
        except ClickmillError:
            continue
        if in_use.identity == removed.identity and not in_use.folder.samefile(removed.folder):
            label = f"{name}/{in_use.folder.name}"
            raise UsageError(
                f"Will not remove {removed.folder} from the store: {label} is a copy of it that is "
                "in use, and the two share their keys.\nRemove it once neither is in use."
            )


def _is_in_use(model: Model) -> bool:
    with suppress(ClickmillError):
        return (
            versions.find_model(model.folder.parent.parent, model.folder.parent.name).identity
            == model.identity
        )
    return False


def _token_in(path: Path) -> str:
    with suppress(OSError, UnicodeDecodeError):
        if len(words := path.read_text().split()) == 1:
            return words[0]
    raise UsageError(f"--token-file {path} must be a readable file with one word in it.")
