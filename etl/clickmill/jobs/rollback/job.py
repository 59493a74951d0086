"""`rollback` makes an earlier version of a model the live one, and deletes nothing.

It does not take the workspace's lease, so training can go on.
"""

import time
from contextlib import closing
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError, require_extra, translate_os_errors
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import workspace_root
from clickmill.jobs.rollback.options import RollbackOptions
from clickmill.jobs.rollback.result import RollbackResult
from clickmill.jobs.serve.job import STORE_TIMEOUT_SECONDS
from clickmill.models import versions
from clickmill.models.hard_links import replace_hard_links
from clickmill.models.states import (
    ROLLED_BACK,
    VersionStates,
    locked,
    read_states,
    require_version,
    write_states,
)
from clickmill.models.stored import Model
from clickmill.runtime.progress import Progress
from clickmill.workspace.layout import MODELS


def execute(invocation: Invocation[RollbackOptions]) -> RollbackResult:
    """Chooses the version to go back to, and marks those that followed it as rolled back."""
    options = invocation.options
    with translate_os_errors():
        models_folder = workspace_root(invocation.base_dir) / MODELS
        started_at = time.monotonic()
        if options.model not in versions.list_models(models_folder):
            raise versions.unknown_model_error(models_folder, options.model)
        model_folder = models_folder / options.model

        target = options.to
        if target is None:
            target = _previous_servable_version(
                model_folder, read_states(model_folder), options.store
            )
        elif error := _why_not_servable(model_folder / str(target), options.store):
            raise error

        replace_hard_links(models_folder, Progress(quiet=True).warn)
        with locked(model_folder) as before:
            require_version(model_folder, before, target)
            states = before.rolled_back_to(target)
            write_states(model_folder, states)
        withdrawn = [
            number
            for number in states.existing
            if states.state_of(number) == ROLLED_BACK
            and (number > target or number in before.active)
        ]
        return RollbackResult(
            name=options.model,
            version=target,
            path=model_folder / str(target),
            withdrawn=tuple(withdrawn),
            reused=False,
            seconds=time.monotonic() - started_at,
        )


def _previous_servable_version(
    model_folder: Path, states: VersionStates, store_address: str | None
) -> int:
    """Returns the second last active version that can be served. Servers use the last such one."""
    has_passed_current = False
    for number in reversed(states.active):
        if _why_not_servable(model_folder / str(number), store_address):
            continue
        if has_passed_current:
            return number
        has_passed_current = True
    raise UsageError(
        f"{model_folder.name} has no earlier version that can be served.\n"
        "Name one with --to to learn why, or train another."
    )


def _why_not_servable(version_folder: Path, store_address: str | None) -> WorkspaceError | None:
    """Returns the reason why a server would skip this version, or None if it would serve it.

    With a store, the version's embeddings must be in the store, and their file is not needed.
    """
    try:
        model = Model(version_folder).check(with_embeddings=not store_address)
    except WorkspaceError as error:
        return error
    if not store_address:
        return None
    require_extra("serve", "redis")
    from clickmill.serving.store import KeyLayout, Store

    with closing(Store(store_address, STORE_TIMEOUT_SECONDS)) as store:
        if store.is_published(KeyLayout(model)):
            return None
    return WorkspaceError(
        f"The store at {store.name} does not hold that version.\n"
        f"Run `clickmill publish --model {version_folder.parent.name}/{version_folder.name}` first."
    )
