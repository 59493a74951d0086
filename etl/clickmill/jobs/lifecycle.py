"""Opens the workspace and the runtime for a command, and closes them when it ends."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from clickmill.backends import GPU
from clickmill.backends.notices import announcing_compilation
from clickmill.errors import ClickmillError, ResourceError, UsageError, translate_os_errors
from clickmill.jobs.command import BackendUse, CommandOptions, Invocation
from clickmill.jobs.options import AUTO, PathLike, QuietOptions, RuntimeOptions, ScratchOptions
from clickmill.jobs.run_record import recording_run
from clickmill.jobs.session import Session
from clickmill.jobs.validation import is_utf8
from clickmill.models.hard_links import replace_hard_links
from clickmill.runtime.backend_choice import choose_locally
from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings
from clickmill.workspace.layout import MODELS, Layout
from clickmill.workspace.store import Workspace


@contextlib.contextmanager
def open_session(
    invocation: Invocation[CommandOptions], *, dry_run: bool = False
) -> Iterator[Session[CommandOptions]]:
    """Yields the session in which a command's jobs run.

    Unless the command is read-only or this is a dry run, the session holds the workspace's lease,
    and leaves a record in runs/.
    """
    options = invocation.options
    read_only = dry_run or invocation.command.read_only
    _check_client(invocation)
    layout = Layout(workspace_root(invocation.base_dir))
    progress = Progress(quiet=options.select(QuietOptions).quiet)
    with translate_os_errors(), contextlib.ExitStack() as stack:
        options.check_workspace(str(layout.root))
        settings = runtime_settings(invocation, layout)
        _check_requested_gpu(invocation, layout, settings)
        workspace = stack.enter_context(contextlib.closing(Workspace(layout, read_only=read_only)))
        runtime = stack.enter_context(contextlib.closing(Runtime(settings, progress)))
        stack.enter_context(announcing_compilation(progress.info))
        session = Session(workspace, runtime, progress, options)
        if not read_only:
            replace_hard_links(layout.root / MODELS, progress.warn)
            _move_scratch(workspace, options.select(ScratchOptions).scratch_dir)
            shared_folders = [layout.state]
            if workspace.manifest.scratch_dir:
                shared_folders.append(Path(workspace.manifest.scratch_dir))
            runtime.shared_folders = shared_folders
            stack.enter_context(recording_run(invocation.command.name, session))
        try:
            with translate_os_errors():
                yield session
        except ResourceError:  # The request was sound, and the next command may finish it.
            raise
        except ClickmillError:
            session.forget_request()
            raise


def workspace_root(base_dir: PathLike) -> Path:
    """Returns the absolute path of the workspace, and refuses one that pyarrow could not open."""
    if not isinstance(base_dir, str | os.PathLike):
        raise UsageError(f"base_dir must be a path, not {base_dir!r}.")
    root = Layout.from_base_dir(base_dir).root
    if not is_utf8(str(root)):
        raise UsageError(
            f"The workspace's path, {root}, is not UTF-8 text.\nUse another --base-dir or rename "
            "the folder. If only the locale has another encoding, set PYTHONUTF8=1."
        )
    return root


def runtime_settings(invocation: Invocation[Any], layout: Layout) -> RuntimeSettings:
    """Returns the settings of the runtime that runs the command's own tasks."""
    command = invocation.command
    options = invocation.options
    if not isinstance(options, RuntimeOptions):
        options = options.select(RuntimeOptions)
    settings: RuntimeSettings = options.runtime_settings(invocation.client)
    settings = replace(
        settings, preload=command.task_modules, needs_processes=command.needs_processes
    )
    if _backend_use(invocation, layout) is BackendUse.CHOSEN:
        return replace(settings, backend=settings.backend or AUTO)
    return replace(settings, backend=None)


def _backend_use(invocation: Invocation[Any], layout: Layout) -> BackendUse:
    use = invocation.command.backend_use
    return use if isinstance(use, BackendUse) else use(invocation.options, layout)


def _check_client(invocation: Invocation[Any]) -> None:
    client = invocation.client
    if client is None:
        return
    if not hasattr(client, "scheduler_info"):
        raise UsageError(f"client must be a distributed.Client, not {client!r}.")
    if invocation.options.select(RuntimeOptions).scheduler:
        raise UsageError("Give either a client or a scheduler, not both.")


def _check_requested_gpu(
    invocation: Invocation[Any], layout: Layout, settings: RuntimeSettings
) -> None:
    """Fails at once if --backend gpu finds no usable GPU here, even if there is nothing to do."""
    if not settings.is_local or not invocation.options.select(RuntimeOptions).requires_gpu:
        return
    use = _backend_use(invocation, layout)
    if use is not BackendUse.DELEGATED:
        choose_locally(replace(settings, backend=GPU), allow_in_process=use is BackendUse.CHOSEN)


def _move_scratch(workspace: Workspace, scratch_dir: str | None) -> None:
    """Records the scratch folder in the manifest, and deletes scratch files that nothing will use.

    Without --scratch-dir, a run continues wherever the last one left its work.
    """
    manifest = workspace.manifest
    old_scratch = workspace.layout.scratch(manifest.scratch_dir)
    owner = Layout(Path(manifest.scratch_owner))
    if manifest.scratch_dir and not owner.state.exists():  # The workspace was moved, not copied.
        shutil.rmtree(owner.scratch(manifest.scratch_dir), ignore_errors=True)
    if scratch_dir or manifest.scratch_dir:
        manifest.scratch_owner = str(workspace.root.resolve())
    else:
        manifest.scratch_owner = ""
    if scratch_dir is None and old_scratch.exists():
        return
    if scratch_dir != manifest.scratch_dir:
        shutil.rmtree(old_scratch, ignore_errors=True)
        manifest.scratch_dir = scratch_dir
