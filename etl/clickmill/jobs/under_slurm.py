"""Runs a command with `--slurm`, on the ranks of the current srun step."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from clickmill.errors import translate_os_errors
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import runtime_settings
from clickmill.jobs.options import RuntimeOptions, SlurmClusterOptions
from clickmill.runtime.progress import Progress
from clickmill.runtime.ranks.coordinator import Nodes
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm.process_group import SlurmNodes
from clickmill.runtime.slurm.roles import DaskRank, SlurmSettings
from clickmill.workspace.layout import RUNS, Layout
from clickmill.workspace.lease import wait_for_free_lease

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")

_WORKER_OPTIONS = "workers", "memory_limit", "gpus", "rmm_pool_size", "ucx"
"""Each rank applies these to the workers that it starts, so the job itself must not see them."""


def run_as_rank(
    job: Callable[[Invocation[Any]], Result],
    invocation: Invocation[Any],
    slurm_options: SlurmClusterOptions,
) -> Result | None:
    """Takes this process's role in the step.

    Returns the job's result on the one rank that runs the job, and None on all other ranks.
    """
    layout = Layout.from_base_dir(invocation.base_dir)
    invocation.options.check_workspace(str(layout.root))
    slurm = SlurmSettings(
        interface=slurm_options.interface,
        dedicated_head=slurm_options.dedicated_head,
        dedicated_client=slurm_options.dedicated_client,
        join_timeout=slurm_options.join_timeout or SlurmSettings.join_timeout,
    )
    runtime_options: RuntimeOptions = invocation.options.select(RuntimeOptions)
    progress = Progress(quiet=runtime_options.quiet)

    def run_job(connected: Invocation[Any]) -> Result:
        # Failing on the lease of a job that has just died would waste the whole allocation.
        wait_for_free_lease(layout.state, progress.info)
        return job(connected)

    def run_on_nodes(nodes: Nodes) -> Result:
        return run_job(replace(invocation, nodes=nodes))

    def run_on_cluster(client: "Client") -> Result:
        options = invocation.options.without(*_WORKER_OPTIONS)
        return run_job(replace(invocation, options=options, client=client))

    def run_beside_cluster(client: "Client") -> Result:
        return run_job(replace(invocation, client=client))

    with translate_os_errors():
        if invocation.options.needs_dask_cluster:
            # Each task's one worker only starts the processes that the job asks it for.
            launcher = DaskRank(layout.root / RUNS, slurm, RuntimeSettings(workers=1), progress)
            return launcher.run(run_beside_cluster)
        if invocation.command.uses_process_group:
            settings = runtime_options.runtime_settings()
            return SlurmNodes(layout.root / RUNS, slurm).run(settings, run_on_nodes)
        settings = runtime_settings(invocation, layout)
        return DaskRank(layout.root / RUNS, slurm, settings, progress).run(run_on_cluster)
