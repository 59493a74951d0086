"""`serve`, `publish` and `rollback`. None takes the workspace's lease, so training can go on."""

from contextlib import suppress
from pathlib import Path

from clickmill.errors import UsageError, WorkspaceError, require_extra, translate_os_errors
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import workspace_root
from clickmill.jobs.serve.options import ServeOptions
from clickmill.models.hard_links import replace_hard_links
from clickmill.runtime.allocation import allocated_cores
from clickmill.runtime.progress import Progress
from clickmill.serving.settings import ServeSettings
from clickmill.workspace.layout import MODELS

CORES_PER_WORKER = 4
WRITE_KEYS, WRITE_SECONDS = 1 << 14, 30


def execute(invocation: Invocation[ServeOptions]) -> None:
    """Serves every model in the workspace, until a signal stops the server."""
    with translate_os_errors():
        run_serve(workspace_root(invocation.base_dir), invocation.options)


def run_serve(root: Path, options: ServeOptions) -> None:
    require_extra("serve", "httptools", "onnx", "onnxruntime", "prometheus_client", "uvicorn")
    if options.store:
        require_extra("serve", "redis")
    from clickmill.serving.server import run_server

    if not root.is_dir():
        raise WorkspaceError(
            f"There is no folder {root}.\nGive the workspace with the models as --base-dir."
        )
    token = _token_in(Path(options.token_file)) if options.token_file else options.token
    if options.store is not None:
        from clickmill.serving.store import Store

        Store(options.store, WRITE_SECONDS)  # A wrong address is told once, and at once.
    replace_hard_links(root / MODELS, Progress(quiet=True).warn)
    workers = options.workers or max(1, allocated_cores() // CORES_PER_WORKER)
    settings = ServeSettings(
        models=str(root / MODELS),
        workers=workers,
        threads=max(1, allocated_cores() // workers),
        token=token,
        host=options.host,
        port=options.port,
        no_auth=options.no_auth,
        tls_cert=options.tls_cert,
        tls_key=options.tls_key,
        store=options.store,
        scratch_dir=options.scratch_dir,
        labelled=options.labelled,
        cache_size=options.cache_size,
        max_body=options.max_body,
        max_rows=options.max_rows,
        max_queue=options.max_queue,
        quiet=options.quiet,
    )
    run_server(settings)


def _token_in(path: Path) -> str:
    with suppress(OSError, UnicodeDecodeError):
        if len(words := path.read_text().split()) == 1:
            return words[0]
    raise UsageError(f"--token-file {path} must be a readable file with one word in it.")
