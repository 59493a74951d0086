"""`publish` loads a model's embeddings into Redis."""

import time
from contextlib import closing, suppress
from pathlib import Path

from clickmill.errors import (
    ClickmillError,
    UsageError,
    WorkspaceError,
    require_extra,
    translate_os_errors,
)
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import workspace_root
from clickmill.jobs.publish.options import PublishOptions
from clickmill.jobs.publish.result import PublishResult
from clickmill.jobs.serve.job import WRITE_KEYS, WRITE_SECONDS
from clickmill.models import versions
from clickmill.models.hard_links import replace_hard_links
from clickmill.models.stored import Model
from clickmill.runtime.progress import Progress
from clickmill.workspace.layout import MODELS


def execute(invocation: Invocation[PublishOptions]) -> PublishResult:
    """Loads the models' embeddings into the store, or removes them from it."""
    with translate_os_errors():
        return run_publish(workspace_root(invocation.base_dir), invocation.options)


def run_publish(root: Path, options: PublishOptions) -> PublishResult:
    require_extra("serve", "redis")
    from clickmill.serving.store import KeyLayout, Store

    began, folder, removes = time.monotonic(), root / MODELS, options.remove
    names = [options.model] if options.model is not None else versions.list_models(folder)
    if removes and not versions.VERSION_NAME.fullmatch(Path(options.model or "").name):
        raise UsageError("--remove needs the version to remove, as --model NAME/VERSION.")
    if not names:
        raise WorkspaceError(f"There is no model in {folder}.\nRun `clickmill train` first.")
    models = [
        versions.find_model(folder, name).check(with_embeddings=not removes) for name in names
    ]
    progress = Progress(quiet=options.quiet)
    if removes:
        _refuse_shared_keys(folder, models[0])
    replace_hard_links(folder, progress.warn)
    with closing(Store(options.store, WRITE_SECONDS)) as store:
        if not removes:
            store.check_eviction()
        for model in models:
            layout = KeyLayout(model)
            if removes:
                store.mark(layout, is_complete=False)
                if _is_in_use(model):
                    progress.warn("That version is the one in use, so servers will answer 503.")
            with progress.stage(f"{model.folder.parent.name}/{model.folder.name}", [1]) as stage:
                for first in range(0, layout.key_count, WRITE_KEYS):
                    keys = range(first, min(first + WRITE_KEYS, layout.key_count))
                    rows = min(layout.row_count, keys.stop * layout.rows_per_key)
                    if removes:
                        store.delete(layout, keys)
                    else:
                        vectors = model.read_embeddings(first * layout.rows_per_key, rows)
                        store.write(layout, keys, vectors)
                    stage.update(0, rows, keys.stop / layout.key_count)
            if not removes:
                store.mark(layout, is_complete=True)
        if not store.wait_for_replicas():
            progress.warn(
                "Some replicas have not caught up, so a failover now would lose embeddings."
            )
    return PublishResult(
        rows=sum(model.shape.matrix_shape[0] for model in models),
        models=tuple(model.folder for model in models),
        store=store.name,
        removed=removes,
        reused=False,
        seconds=time.monotonic() - began,
    )


def _refuse_shared_keys(models: Path, removed: Model) -> None:
    """Copies of a version share their keys in a store, so removing one removes all."""
    for name in versions.list_models(models):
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
