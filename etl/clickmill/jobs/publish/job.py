"""`publish` loads models' embeddings into Redis, or removes them from it.

It does not take the workspace's lease, so training can go on.
"""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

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
from clickmill.jobs.serve.job import STORE_TIMEOUT_SECONDS
from clickmill.models import versions
from clickmill.models.hard_links import replace_hard_links
from clickmill.models.states import VERSION_NAME, read_states
from clickmill.models.stored import Model
from clickmill.runtime.progress import Progress
from clickmill.workspace.layout import MODELS

if TYPE_CHECKING:  # The store needs the optional redis package, so functions import it.
    from clickmill.serving.store import KeyLayout, Store

WRITE_KEYS = 1 << 14
"""The number of Redis keys that are written or deleted at a time."""


def execute(invocation: Invocation[PublishOptions]) -> PublishResult:
    """Loads the models' embeddings into the store, or with --remove removes one version's."""
    options = invocation.options
    with translate_os_errors():
        models_folder = workspace_root(invocation.base_dir) / MODELS
        require_extra("serve", "redis")
        from clickmill.serving.store import Store

        started_at = time.monotonic()
        progress = Progress(quiet=options.quiet)
        if options.remove:
            models = [_find_version_to_remove(models_folder, options.model)]
        else:
            models = _find_versions_to_load(models_folder, options.model)
        replace_hard_links(models_folder, progress.warn)

        with closing(Store(options.store, STORE_TIMEOUT_SECONDS)) as store:
            if options.remove:
                _remove_embeddings(store, models[0], progress)
            else:
                store.check_eviction()
                for model in models:
                    _load_embeddings(store, model, progress)
            if not store.wait_for_replicas():
                progress.warn(
                    "Some replicas have not caught up, so a failover now would lose embeddings."
                )
        return PublishResult(
            rows=sum(model.shape.matrix_shape[0] for model in models),
            models=tuple(model.folder for model in models),
            store=store.name,
            removed=options.remove,
            reused=False,
            seconds=time.monotonic() - started_at,
        )


def _find_versions_to_load(models_folder: Path, reference: str | None) -> list[Model]:
    """Returns the version that --model names, or else the live version of every model."""
    if reference is not None:
        return [versions.find_model(models_folder, reference).check()]
    names = versions.list_models(models_folder)
    if live_names := [name for name in names if read_states(models_folder / name).live]:
        return [versions.find_model(models_folder, name).check() for name in live_names]
    raise WorkspaceError(
        f"There is no model in {models_folder} with a live version.\n"
        "Run `clickmill train` first, or name a candidate with --model NAME/VERSION."
    )


def _find_version_to_remove(models_folder: Path, reference: str | None) -> Model:
    if reference is None or not VERSION_NAME.fullmatch(Path(reference).name):
        raise UsageError("--remove needs the version to remove, as --model NAME/VERSION.")
    model = versions.find_model(models_folder, reference).check(with_embeddings=False)
    _check_no_copy_is_current(models_folder, model)
    return model


def _check_no_copy_is_current(models_folder: Path, model: Model) -> None:
    """Raises if a copy of the version is being served. Copies share their keys in the store."""
    for name in versions.list_models(models_folder):
        current = _current_version(models_folder, name)
        if current is None or current.identity != model.identity:
            continue
        if not current.folder.samefile(model.folder):
            raise UsageError(
                f"Will not remove {model.folder} from the store: {name}/{current.folder.name} is a "
                "copy of it that is in use, and the two share their keys.\n"
                "Remove it once neither is in use."
            )


def _current_version(models_folder: Path, name: str) -> Model | None:
    """Returns the version of a model that is in use, or None if it cannot be opened."""
    try:
        return versions.find_model(models_folder, name)
    except ClickmillError:
        return None


def _load_embeddings(store: "Store", model: Model, progress: Progress) -> None:
    """Writes all of a version's keys, and only then marks it as published."""
    from clickmill.serving.store import KeyLayout

    layout = KeyLayout(model)

    def write(keys: range) -> None:
        start_row = _rows_before(layout, keys.start)
        stop_row = _rows_before(layout, keys.stop)
        store.write(layout, keys, model.read_embeddings(start_row, stop_row))

    _for_each_key_batch(model, layout, progress, write)
    store.mark(layout, is_complete=True)


def _remove_embeddings(store: "Store", model: Model, progress: Progress) -> None:
    """Marks a version as no longer published, and only then deletes its keys."""
    from clickmill.serving.store import KeyLayout

    layout = KeyLayout(model)
    store.mark(layout, is_complete=False)
    model_folder = model.folder.parent
    current = _current_version(model_folder.parent, model_folder.name)
    if current and current.identity == model.identity:
        progress.warn("That version is the one in use, so servers will answer 503.")
    _for_each_key_batch(model, layout, progress, lambda keys: store.delete(layout, keys))


def _for_each_key_batch(
    model: Model, layout: "KeyLayout", progress: Progress, action: Callable[[range], None]
) -> None:
    """Calls `action` with each batch of the version's key numbers, and shows the progress."""
    with progress.stage(f"{model.folder.parent.name}/{model.folder.name}", [1]) as stage:
        for first_key in range(0, layout.key_count, WRITE_KEYS):
            keys = range(first_key, min(first_key + WRITE_KEYS, layout.key_count))
            action(keys)
            stage.update(0, _rows_before(layout, keys.stop), keys.stop / layout.key_count)


def _rows_before(layout: "KeyLayout", key_number: int) -> int:
    """Returns the number of embedding rows in the keys before this one."""
    return min(layout.row_count, key_number * layout.rows_per_key)
