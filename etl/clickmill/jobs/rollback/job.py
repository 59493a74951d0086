"""`rollback` makes an earlier version of a model the live one."""

import time
from contextlib import closing
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError, require_extra, translate_os_errors
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import workspace_root
from clickmill.jobs.rollback.options import RollbackOptions
from clickmill.jobs.rollback.result import RollbackResult
from clickmill.jobs.serve.job import WRITE_SECONDS
from clickmill.models import versions
from clickmill.models.hard_links import replace_hard_links
from clickmill.models.stored import Model
from clickmill.runtime.progress import Progress
from clickmill.workspace.layout import MODELS


def execute(invocation: Invocation[RollbackOptions]) -> RollbackResult:
    """Makes an earlier version of the model the one in use."""
    with translate_os_errors():
        return run_rollback(workspace_root(invocation.base_dir), invocation.options)


def run_rollback(root: Path, options: RollbackOptions) -> RollbackResult:
    began, name = time.monotonic(), options.model
    if name not in versions.list_models(root / MODELS):
        raise versions.unknown_model_error(root / MODELS, name)
    folder = root / MODELS / name
    target, store = options.to, options.store
    if target is None:
        standing = reversed(versions.active_versions(folder))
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
    newer = [number for number in versions.list_versions(folder) if number > target]
    versions.set_rolled_back(folder, {*versions.rolled_back_versions(folder), *newer} - {target})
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
    from clickmill.serving.store import KeyLayout, Store

    with closing(Store(url, WRITE_SECONDS)) as store:
        remedy = f"Run `clickmill publish --model {folder.parent.name}/{folder.name}` first."
        lack = WorkspaceError(f"The store at {store.name} does not hold that version.\n{remedy}")
        return None if store.is_published(KeyLayout(model)) else lack
