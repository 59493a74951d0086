"""`serve` runs the model server. It does not take the workspace's lease, so training can go on."""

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
"""Without --workers, the server starts one worker process for each group of this many cores."""
STORE_TIMEOUT_SECONDS = 30
"""How long the commands `publish` and `rollback` wait for Redis. The server has its own limit."""


def execute(invocation: Invocation[ServeOptions]) -> None:
    """Serves every model in the workspace, until a signal stops the server."""
    options = invocation.options
    with translate_os_errors():
        root = workspace_root(invocation.base_dir)
        _require_libraries(options)
        from clickmill.serving.server import run_server

        if not root.is_dir():
            raise WorkspaceError(
                f"There is no folder {root}.\nGive the workspace with the models as --base-dir."
            )
        settings = _server_settings(root / MODELS, options)
        if options.store is not None:
            _check_store_address(options.store)
        replace_hard_links(root / MODELS, Progress(quiet=True).warn)
        run_server(settings)


def _require_libraries(options: ServeOptions) -> None:
    require_extra("serve", "httptools", "onnx", "onnxruntime", "prometheus_client", "uvicorn")
    if options.grpc_port is not None:
        require_extra("serve", "grpc")
    if options.store:
        require_extra("serve", "redis")


def _server_settings(models_folder: Path, options: ServeOptions) -> ServeSettings:
    core_count = allocated_cores()
    worker_count = options.workers or max(1, core_count // CORES_PER_WORKER)
    token = _read_token(Path(options.token_file)) if options.token_file else options.token
    return ServeSettings(
        models=str(models_folder),
        workers=worker_count,
        threads=max(1, core_count // worker_count),
        token=token,
        host=options.host,
        port=options.port,
        grpc_port=options.grpc_port,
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


def _read_token(path: Path) -> str:
    with suppress(OSError, UnicodeDecodeError):
        words = path.read_text().split()
        if len(words) == 1:
            return words[0]
    raise UsageError(f"--token-file {path} must be a readable file with one word in it.")


def _check_store_address(address: str) -> None:
    """Raises if the address is malformed, so that the workers do not each report that later."""
    from clickmill.serving.store import Store

    Store(address, STORE_TIMEOUT_SECONDS)  # This validates the address, and does not connect.
