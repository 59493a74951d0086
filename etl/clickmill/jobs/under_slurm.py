"""`--slurm`: runs a job with the ranks of the current step as its runtime."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from clickmill.errors import explaining_os_errors
from clickmill.jobs.options import RankOptions, TrainOptions
from clickmill.jobs.session import open_session, runtime_settings
from clickmill.jobs.validation import checked
from clickmill.runtime.progress import Progress
from clickmill.runtime.ranks.coordinator import Nodes
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm.process_group import SlurmNodes
from clickmill.runtime.slurm.roles import Rank, SlurmSettings
from clickmill.workspace.layout import RUNS, Layout
from clickmill.workspace.lease import await_dead_holder

_FOR_EACH_RANK = "workers", "memory_limit", "gpus", "rmm_pool_size", "ucx"


def run_ranked(command: str, job: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    """The job's result on the client's rank, and None on the others."""
    slurm_names = {field.name for field in fields(SlurmSettings)}
    slurm = SlurmSettings(
        **{name: given[name] for name in slurm_names if given.get(name) is not None}
    )
    options = checked(
        {n: given[n] for n in given if n in RankOptions.__optional_keys__}, RankOptions
    )
    layout = Layout.at(given["base_dir"])
    rest = {name: given[name] for name in given.keys() - slurm_names - set(_FOR_EACH_RANK)}
    rest["backend"] = options.get("backend")
    progress = Progress(quiet=bool(given["quiet"]))

    def run(client: Any) -> Any:
        await_dead_holder(layout.state, progress.say)  # A refusal would cost the allocation.
        return job(**rest, client=client)

    def train(nodes: Nodes) -> Any:
        from clickmill.jobs.train.job import Training

        await_dead_holder(layout.state, progress.say)
        asked = {name: given[name] for name in given.keys() - slurm_names - {"base_dir"}}
        with open_session(command, layout.root, None, checked(asked, TrainOptions)) as session:
            return Training(session).run(nodes)

    with explaining_os_errors():
        if command == "train":
            return SlurmNodes(layout.root / RUNS, slurm).run(RuntimeSettings.of(options), train)
        settings = runtime_settings(command, layout, None, options)
        return Rank(layout.root / RUNS, slurm, settings, progress).run(run)
